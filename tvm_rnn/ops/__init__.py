"""What each operator computes, as tensor expressions. Nothing here knows any hardware."""
