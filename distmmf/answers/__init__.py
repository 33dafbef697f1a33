"""Answers about the true matrix, not about its approximation."""
