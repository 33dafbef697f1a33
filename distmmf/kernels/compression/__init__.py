"""Kernels that find, code and apply couplings."""
