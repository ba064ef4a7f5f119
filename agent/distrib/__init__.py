"""Run a command on every node of a fleet through the database you already have."""

__version__ = "0.1.0"
