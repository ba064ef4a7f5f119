"""Helpers that know nothing of registers, fleets or configs."""
