"""The result of a factorization: its arrays, its operator and its stored form."""
