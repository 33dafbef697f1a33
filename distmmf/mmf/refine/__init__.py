"""Refitting the rotations of a finished factorization."""
