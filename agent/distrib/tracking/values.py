"""Keeps ORM objects out of a shared value. One would load more rows, and keep them untracked."""

import io
import pickle
import re
import sys
from typing import Any, NamedTuple

from distrib.cache.inputs import PLAIN, reusable
from distrib.tracking.queries.reading import TrackedRun


class _Pickled(NamedTuple):
    data: bytes


class _OrmFinder(pickle.Pickler):
    has_found = False

    def reducer_override(self, it: Any) -> Any:
        self.has_found = self.has_found or _is_orm_object(it)
        return NotImplemented


def holds_orm_object(*values: Any) -> bool:
    """At any depth of plain containers."""
    found, seen = list(values), set[int]()
    for it in found:
        if type(it) in (tuple, frozenset, list, set, dict) and id(it) not in seen:
            seen.add(id(it))
            found += [*it, *it.values()] if type(it) is dict else it
    return any(map(_is_orm_object, found))


def _is_orm_object(it: Any) -> bool:
    kind, models = it.__class__, sys.modules.get("django.db.models")
    is_djangos = models and issubclass(kind, models.Model | models.QuerySet)
    return bool(is_djangos) or hasattr(kind, "_sa_class_manager")


def packed(value: Any, reading: TrackedRun) -> Any:
    """Even if it will not be cached, or a lazy load would pass the tests and fail with an agent."""
    if type(value := reusable(value)) in PLAIN:
        return value
    finder = _OrmFinder(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    try:
        finder.dump(value)  # which also runs the querysets in it
        if finder.has_found:
            pickle.loads(file.getvalue())  # or each hit would fail
    except Exception as error:  # a class may raise anything for it
        cause = re.sub(" at 0x[0-9a-f]+", "", str(error))  # or each call would log a new line
        kind = type(value).__name__
        reading.doubt(f"the {kind} it returned cannot be pickled, and may hide a query: {cause}")
        return value
    return _Pickled(file.getvalue()) if finder.has_found else value


def unpacked(value: Any) -> Any:
    return pickle.loads(value.data) if type(value) is _Pickled else value
