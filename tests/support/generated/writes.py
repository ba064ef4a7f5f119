"""Writes of every kind. Some break a constraint, and then change nothing."""

from random import Random
from typing import NamedTuple
from uuid import UUID

import psycopg

from support.generated.schemas import COLUMNS, literal, values_of

#: In `id` and `v`, of rows that only make a statement large. No query sees them.
_PADDING = 1000
_FULL = 6


class Copy(NamedTuple):
    sql: str
    rows: list


class Writer:
    def __init__(self, seed, tables, connection):
        self.rng = Random(f"writes {seed}")
        self.pick, self.tables, self.connection = self.rng.choice, tables, connection
        self._kinds = []

    def fill(self):
        self.run([f"TRUNCATE {', '.join(it.sql_name for it in self.tables)}"])
        for table in self.tables:
            for _ in range(_FULL + 2):
                self.run(self.insert(table))

    def write(self):
        """Returns a table and the statements that went through. Each kind gets its turn."""
        if not self._kinds:
            self._kinds = [self.update_key] * 5 + [self.update] * 4 + [self.large] * 2
            self._kinds += [self.insert, self.delete, self.upsert, self.merge, self.move]
            self._kinds += [self.copy, self.truncate, self.transaction]
            self.rng.shuffle(self._kinds)
        kind = self._kinds.pop()
        while True:
            table = self.pick(self.tables)
            if self.run(statements := kind(table)):
                return table, statements
            kind = kind if self.rng.random() < 0.9 else self.update

    def run(self, statements):
        try:
            for it in statements:
                if isinstance(it, Copy):
                    with self.connection.cursor().copy(it.sql) as copy:
                        for row in it.rows:
                            copy.write_row(row)
                else:
                    self.connection.execute(it, prepare=False)
        except (psycopg.IntegrityError, psycopg.errors.CardinalityViolation):
            self.connection.rollback()
            return False
        return True

    def column_of(self, table, column):
        """Sorted, so that a seed does not depend on where the rows lie."""
        found = self.connection.execute(f"SELECT {column} FROM {table.sql_name} ORDER BY 1")
        return [it for (it,) in found]

    def where(self, table):
        column = self.pick(COLUMNS)
        value = self.pick(self.column_of(table, column) or [None])
        return f"{column} IS NOT DISTINCT FROM {literal(value)}"

    def values(self, *rows):
        return "VALUES " + ", ".join(f"({', '.join(map(literal, it))})" for it in rows)

    def insert(self, table):
        rows = [table.row(self.rng) for _ in range(self.pick([1, 1, 2]))]
        return [f"INSERT INTO {table.sql_name} {self.values(*rows)} ON CONFLICT DO NOTHING"]

    def update(self, table):
        return [f"UPDATE {table.sql_name} SET v = {self.changed('v')} WHERE {self.where(table)}"]

    def changed(self, column):
        return f"(coalesce({column}, 0) + {self.rng.randrange(1, 100)}) % 100"

    def update_key(self, table):
        column = self.pick(COLUMNS[:-1])
        value = literal(self.pick([*values_of(column), None]))
        where = f"{self.where(table)} AND {column} IS DISTINCT FROM {value}"
        return [f"UPDATE {table.sql_name} SET {column} = {value} WHERE {where}"]

    def delete(self, table):
        return [f"DELETE FROM {table.sql_name} WHERE {self.where(table)}"]

    def upsert(self, table):
        if not table.primary:
            return self.insert(table)
        return [
            f"INSERT INTO {table.sql_name} {self.values(table.row(self.rng))} "
            f"ON CONFLICT ({table.primary}) DO UPDATE SET k = excluded.k, v = excluded.v"
        ]

    def merge(self, table):
        if self.connection.info.server_version < 150000:
            return self.upsert(table)
        first, second = self.rng.sample(values_of("id"), 2)
        return [
            f"MERGE INTO {table.sql_name} t USING (VALUES ({first}), ({second})) s (id) "
            "ON t.id = s.id WHEN MATCHED AND t.v < 30 THEN DELETE "
            f"WHEN MATCHED THEN UPDATE SET k = s.id, v = {self.changed('t.v')} "
            f"WHEN NOT MATCHED THEN INSERT {self.values([first, *table.row(self.rng)[1:]])}"
        ]

    def move(self, table):
        return [
            f"WITH gone AS ({self.delete(table)[0]} RETURNING *) "
            f"INSERT INTO {self.pick(self.tables).sql_name} SELECT * FROM gone"
        ]

    def copy(self, table):
        return [Copy(f"COPY {table.sql_name} FROM STDIN", [table.row(self.rng)])]

    def large(self, table):
        """One statement changes about 100 rows. Their padding comes and goes in smaller ones."""
        size, name = self.pick([99, 100, 101, 101, 102, 150]), table.sql_name
        kind = self.pick(["insert", "copy", "update", "update", "delete"])
        real = 1 if kind in ("insert", "copy") else len(self.column_of(table, "v"))
        numbers = range(_PADDING, _PADDING + size - real)
        rows = [
            [it, None, None, UUID(int=it) if table.primary == "u" else None, it] for it in numbers
        ]
        padding = [f"INSERT INTO {name} {self.values(*rows[half::2])}" for half in (0, 1)]
        rows.append(table.row(self.rng))  # last, where a trigger that stops early would miss it
        statements = {
            "insert": [f"INSERT INTO {name} {self.values(*rows)}"],
            "copy": [Copy(f"COPY {name} FROM STDIN", rows)],
            "update": [*padding, f"UPDATE {name} SET v = {self.changed('v')}"],
            "delete": [*padding, f"DELETE FROM {name}"],
        }[kind]
        removal = (
            f"DELETE FROM {name} WHERE id IN (SELECT generate_series({{}}, {numbers.stop}, 2))"
        )
        statements += [removal.format(_PADDING + half) for half in (0, 1)]
        return ["BEGIN", *statements, "COMMIT", *self.refill(table, kind == "delete")]

    def truncate(self, table):
        return [f"TRUNCATE {table.sql_name} CASCADE", *self.refill(table, True)]

    def refill(self, table, is_emptied):
        """With rows that break no constraint, so that later writes have something to change."""
        if not is_emptied:
            return []
        inserts = [
            f"BEGIN {self.insert(it)[0]}; EXCEPTION WHEN foreign_key_violation THEN END;"
            for it in self.tables[self.tables.index(table) :]
            for _ in range(_FULL // 2)
        ]
        return [f"DO $$ BEGIN {' '.join(inserts)} END $$"]

    def transaction(self, table):
        kinds = [self.insert, self.update, self.update_key, self.delete]
        first, second, third = (self.pick(kinds)(table)[0] for _ in range(3))
        undoing = self.pick(["ROLLBACK TO here", "RELEASE here"])
        ending = self.pick(["COMMIT", "COMMIT", "ROLLBACK"])
        return ["BEGIN", first, "SAVEPOINT here", second, undoing, third, ending]
