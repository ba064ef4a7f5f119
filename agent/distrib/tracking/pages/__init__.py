"""Whole Django pages, tracked."""
