"""What a library is built for, and the tools that build it."""
