"""What makes work resumable: its identity, its checkpoints and its scratch files."""
