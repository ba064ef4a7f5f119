"""Stores in the formats of MODX's own registry."""
