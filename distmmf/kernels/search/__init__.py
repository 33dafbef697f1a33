"""Kernels that choose tuples and rotations."""
