"""Models as graphs, and the one builder of operators that every frontend calls."""
