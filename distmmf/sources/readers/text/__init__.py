"""Readers of delimited text, edge lists and workbooks."""
