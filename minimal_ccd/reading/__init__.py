"""Questions in, readings out: tokenizes, runs an engine, and keeps each reading on disk."""
