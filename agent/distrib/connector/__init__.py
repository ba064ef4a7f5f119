"""The fleet and the processors over HTTP, for callers who have no database access."""
