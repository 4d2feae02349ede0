"""Writes the C around a program's kernels, and links the library."""
