"""Turns the statements that an application runs into the tags of what they read or write."""
