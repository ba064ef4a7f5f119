"""Tracked pages and watched tables. The package is also the Django app of their site."""
