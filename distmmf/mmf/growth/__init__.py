"""Taking new rows into a finished factorization."""
