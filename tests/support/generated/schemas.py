"""Tables that differ in their names, types, keys and foreign keys.

All have the same columns and few values, so that any can stand for another, and rows often meet.
"""

from random import Random
from uuid import UUID

NUMBERS = ["id", '"Ref"', "k"]
#: `u` is a UUID, and `v` is never a key.
COLUMNS = [*NUMBERS, "u", "v"]
_INTEGERS = [-2, 0, 2, 30000]
_UUIDS = [UUID(f"{it}0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11") for it in "abcd"]
_ACTIONS = ["CASCADE", "CASCADE", "SET NULL"]


def values_of(column):
    return {"u": _UUIDS, "v": range(100)}.get(column, _INTEGERS)


def literal(value):
    if isinstance(value, list):
        return f"ARRAY[{', '.join(map(literal, value))}]"
    if isinstance(value, UUID):
        return f"'{value}'::uuid"
    return "NULL" if value is None else repr(value)


class Table:
    def __init__(self, rng, name, earlier, has_keys):
        self.name = name
        self.sql_name = name if name.islower() else f'"{name}"'
        self.primary = rng.choice(["id", "id", "u", None]) if has_keys else None
        types = {it: rng.choice(["int2", "int4", "int8"]) for it in NUMBERS}
        types |= {"u": "uuid", "v": "int"}
        if self.primary:
            types[self.primary] += " PRIMARY KEY"
        if has_keys and (parents := [it for it in earlier if it.primary]):
            parent = rng.choice(parents)
            column = "u" if parent.primary == "u" else '"Ref"'
            actions = ["CASCADE"] if column == self.primary else _ACTIONS
            types[column] += (
                f" REFERENCES {parent.sql_name}"
                f" ON DELETE {rng.choice(actions)} ON UPDATE {rng.choice(actions)}"
            )
        self.definition = [
            f"CREATE TABLE {self.sql_name} ({', '.join(map(' '.join, types.items()))})"
        ]
        for column in rng.sample(COLUMNS[:-1], 3 if has_keys else 0):
            second = rng.choice(["", "", ", v", f", {rng.choice(NUMBERS)}"])
            self.definition.append(f"CREATE INDEX ON {self.sql_name} ({column}{second})")

    def row(self, rng):
        return [
            None if it != self.primary and rng.random() < 0.1 else rng.choice(values_of(it))
            for it in COLUMNS
        ]


def schema(seed, prefix):
    """Parents come before their children. Two names differ only in their case."""
    rng, tables = Random(f"schema {seed}"), []
    for name in "items", "Items", "Line-up", "notes":
        has_keys = name != "notes" or seed % 2
        tables.append(Table(rng, f"{prefix}{seed}_{name}", tables, has_keys))
    return tables
