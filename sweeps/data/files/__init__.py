"""Files: where they come from, how each format is parsed, and the cache on disk."""
