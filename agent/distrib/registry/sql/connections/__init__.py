"""Reaching a database: its URL, one connection to it, and the pool."""
