"""One reader for each format of raw tracks. `base` says how to add a format."""
