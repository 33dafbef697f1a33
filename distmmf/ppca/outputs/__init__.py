"""What a model says of a table, in memory or written out."""
