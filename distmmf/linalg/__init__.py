"""Linear algebra on a matrix that is known only by passes over it."""
