"""Which rows a model holds, so that adding a table counts none of them twice."""
