"""Kernels that apply rotations."""
