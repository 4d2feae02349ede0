"""Loads and runs built libraries, with NumPy and tvm_ffi alone."""
