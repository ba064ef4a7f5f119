"""A SQLAlchemy session hands out the objects that it already holds, and runs no query for them."""

from typing import Any

from sqlalchemy.orm import Session

from distrib.cache.snapshots.libraries import before
from distrib.tracking.queries.reading import TrackedRun, current_reading


def _earlier_objects(reading: TrackedRun, session: Session) -> set[object]:
    if session not in reading.earlier_objects:
        keys = reading.earlier_objects[session] = set()
        for state in session.identity_map.all_states():
            if not state.manager.keys().isdisjoint(state.dict):
                keys.add(state.key)
            if any(it.key in state.dict for it in state.mapper.relationships):
                reading.preloaded.update(it.name for it in state.mapper.tables)
    return reading.earlier_objects[session]


def _note_query(session: Session, *_: object, **__: object) -> None:
    if reading := current_reading():
        _earlier_objects(reading, session)


def _note_lookup(
    session: Session, mapper: Any, primary_key_identity: Any, identity_token: Any = None, **_: Any
) -> None:
    """For `get`, and for a relationship to one object."""
    if reading := current_reading():
        key = mapper.identity_key_from_primary_key(primary_key_identity, identity_token)
        if key in _earlier_objects(reading, session):
            reading.doubt(f"it used a {mapper.class_.__name__} that its session had loaded before")


before(Session, "_execute_internal", _note_query)
before(Session, "_identity_lookup", _note_lookup)
