"""One reader for each kind of file. `files.open_file` chooses among them."""
