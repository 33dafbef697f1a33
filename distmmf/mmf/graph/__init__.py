"""The graph of a factorization: its hierarchy, its export, and comparisons."""
