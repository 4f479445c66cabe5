"""One reader for tables as people type them. Each cell gives its clean value, or an error that names it."""
