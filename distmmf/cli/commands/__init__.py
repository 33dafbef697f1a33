"""The commands. Each calls the library once."""
