"""Empties folders safely.

Children import this package by itself, so it uses only the standard library and relative imports.
"""

TRASH_PREFIX = ".distrib-trash-"
