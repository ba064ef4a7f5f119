"""Caches that purge themselves. The rest of distrib loads this package only by its name.

Triggers on a watched table purge the tags of the rows that change (`tables`). Each query of a
tracked computation adds the tags of the rows that it may read (`queries`). `tags` is all that the
two sides share.
"""

from distrib.tracking.explaining import Explanation, explain

__all__ = ["Explanation", "explain"]
