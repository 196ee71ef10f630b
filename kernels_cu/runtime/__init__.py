"""Compiles kernels, and validates and makes their launches."""
