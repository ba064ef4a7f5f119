"""A table as the catalog describes it, and whether its triggers see every write."""

from base64 import b64decode
from typing import Literal

from msgspec import Struct

from distrib.tracking.tags import is_taggable

KeyKind = Literal["int", "uuid"]

FUNCTION_PREFIX = "distrib_watch_"
#: The first argument of each trigger. It changes with the tags that triggers purge.
VERSION = "1"
#: With pg_trigger.tgtype of a trigger that runs after each such statement.
EVENTS = {"INSERT": 4, "DELETE": 8, "UPDATE": 16, "TRUNCATE": 32}
_OWN = "distrib_messages", "distrib_purges", "distrib_schema"

PURGES_SCHEMA = (
    "(SELECT n.nspname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n"
    " ON n.oid = c.relnamespace WHERE c.oid = to_regclass('distrib_purges'))"
)
IS_USERS_SCHEMA = "n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'"
IS_OURS = f"p.proname ~ '^{FUNCTION_PREFIX}'"
#: Of `t`, a row of pg_trigger. With IS TRUE the list is hashed once, and is no join.
CALLS_OURS = f"(t.tgfoid IN (SELECT p.oid FROM pg_catalog.pg_proc p WHERE {IS_OURS})) IS TRUE"
#: Those with a trigger of any fleet's.
WATCHED_OIDS = f"SELECT t.tgrelid FROM pg_catalog.pg_trigger t WHERE {CALLS_OURS}"


def any_watched(register: str) -> str:
    """A query that gives a row if this fleet has a trigger. It is quick where no fleet has any."""
    argument = f"\0{register}\0".encode().hex()
    return f"""
WITH ours AS MATERIALIZED (
  SELECT p.oid FROM pg_catalog.pg_proc p WHERE {IS_OURS} AND p.pronamespace =
    (SELECT relnamespace FROM pg_catalog.pg_class WHERE oid = to_regclass('distrib_purges')))
SELECT 1 FROM pg_catalog.pg_trigger
WHERE EXISTS (SELECT FROM ours) AND (tgfoid IN (SELECT oid FROM ours)) IS TRUE
  AND position(decode('{argument}', 'hex') IN tgargs) > 0 LIMIT 1"""


def _looked_up(catalog: str, condition: str) -> str:
    """By a unique index. A migration leaves the catalog's statistics stale, and a join that is
    planned on those takes quadratic time."""
    return f"LATERAL (SELECT *, xmin FROM pg_catalog.{catalog} WHERE {condition} OFFSET 0)"


def relations(oids: str) -> str:
    """For FROM: `c` of pg_class and `n` of pg_namespace, for the oids that a query gives.

    The array hides their number from the planner, which would start JIT for many.
    """
    return f"""unnest(ARRAY(SELECT DISTINCT * FROM ({oids}) o)) picked,
  {_looked_up("pg_class", "oid = picked")} c,
  {_looked_up("pg_namespace", "oid = c.relnamespace")} n"""


def tables_query(oids: str) -> str:
    """A JSON list of `TableDefinition`, for the oids that a query gives."""
    return f"""
SELECT coalesce(json_agg(json_build_object(
  'schema', n.nspname, 'name', c.relname, 'kind', c.relkind,
  'is_logged', c.relpersistence = 'p', 'has_row_security', c.relrowsecurity,
  'is_inherited', EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid)
    OR EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = c.oid),
  'is_subscribed', EXISTS (SELECT FROM pg_catalog.pg_subscription_rel WHERE srrelid = c.oid),
  'has_namesake', EXISTS (SELECT FROM pg_catalog.pg_class
    WHERE relname = c.relname AND oid <> c.oid AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S')),
  'indexed', (
    SELECT coalesce(json_object_agg(attname, kind ORDER BY is_unique DESC, attnum), '{{}}')
    FROM (SELECT a.attname, a.attnum, bool_or(i.indisunique AND i.indnkeyatts = 1) AS is_unique,
        CASE a.atttypid WHEN 'uuid'::regtype THEN 'uuid' ELSE 'int' END AS kind
      FROM pg_catalog.pg_index i
      JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0]
      WHERE i.indrelid = c.oid AND a.atttypid = ANY ('{{int2,int4,int8,uuid}}'::regtype[])
      GROUP BY 1, 2, 4) k),
  'triggers', (SELECT coalesce(json_agg(json_build_object(
      'name', t.tgname, 'event', t.tgtype, 'always_fires', t.tgenabled = 'A',
      'packed', encode(t.tgargs, 'base64'), 'function', p.proname, 'schema', pn.nspname,
      'may_purge', has_schema_privilege(p.proowner, pn.oid, 'USAGE')
        AND coalesce(has_table_privilege(p.proowner, purges.oid, 'INSERT'), false),
      'stamp', concat_ws(' ', t.xmin, p.xmin, pn.xmin, purges.xmin)) ORDER BY t.tgname), '[]')
    FROM pg_catalog.pg_trigger t
    CROSS JOIN {_looked_up("pg_proc", "oid = t.tgfoid")} p
    CROSS JOIN {_looked_up("pg_namespace", "oid = p.pronamespace")} pn
    LEFT JOIN {_looked_up("pg_class", "relname = 'distrib_purges' AND relnamespace = pn.oid")}
      purges ON true
    WHERE t.tgrelid = c.oid AND NOT t.tgisinternal AND {IS_OURS}),
  'stamp', concat_ws(' ', c.oid, (SELECT xmin FROM pg_catalog.pg_type WHERE oid = c.reltype),
    (SELECT string_agg(xmin::text, ' ' ORDER BY attnum)
      FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0))
) ORDER BY n.nspname, c.relname), '[]')
FROM {relations(oids)}"""


class Destination(Struct, frozen=True):
    """Where triggers send their purges. One database may serve several fleets."""

    schema: str
    register: str


class Trigger(Struct):
    name: str
    event: int
    always_fires: bool
    #: Its arguments, each followed by a NUL.
    packed: str
    function: str
    schema: str
    may_purge: bool
    #: Changes if it may have missed a write, as when it was disabled or lacked a grant for a while.
    stamp: str

    @property
    def arguments(self) -> list[str]:
        """The version, the destination's register and schema, and COLUMN:KIND for each key."""
        return b64decode(self.packed).decode(errors="replace").split("\0")[:-1]


class TableDefinition(Struct):
    schema: str
    name: str
    kind: str
    is_logged: bool
    has_row_security: bool
    is_inherited: bool
    is_subscribed: bool
    has_namesake: bool
    #: The integer and UUID columns that lead an index, the unique ones first.
    indexed: dict[str, KeyKind]
    triggers: list[Trigger]
    #: Changes whenever a column has been altered, which may change values and fire no trigger,
    #: or the table has been renamed. Its row in pg_class would also change with a TRUNCATE.
    stamp: str

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def refusal(self) -> str | None:
        """Why it cannot be watched."""
        if self.name in _OWN:
            return "is distrib's own"
        if self.kind == "p" or self.is_inherited:
            return "is partitioned or inherited, so a write through a relative fires no trigger"
        if self.kind != "r":
            return "is a view or a foreign table, whose rows change with no statement on it"
        if not self.is_logged:
            return "is unlogged, so a crash empties it and fires no trigger"
        if self.is_subscribed:
            return "is written by logical replication, which fires no statement's trigger"
        if not is_taggable(self.name):
            return "has more than ASCII letters, digits, _ and - in its name"
        return None

    @property
    def ambiguity(self) -> str | None:
        """Why the same query may give two callers different rows."""
        if self.has_row_security:
            return "has row-level security"
        return "has a namesake in another schema" if self.has_namesake else None

    def triggers_for(self, destination: Destination) -> list[Trigger]:
        return [
            it
            for it in self.triggers
            if it.schema == destination.schema and it.arguments[1:2] == [destination.register]
        ]

    def fault(self, destination: Destination) -> str | None:
        """Why a write to it may go unnoticed."""
        if not (triggers := self.triggers_for(destination)):
            return "is not watched"
        if self.refusal:
            return self.refusal
        if {it.event for it in triggers if it.always_fires} != set(EVENTS.values()):
            return "has a trigger that is missing, or is not enabled always"
        if any(it.arguments[0] != VERSION for it in triggers):
            return "has the triggers of another version of distrib"
        if any(it.arguments[2:3] != [it.schema] for it in triggers):
            return "has triggers from before the schema of distrib_purges was renamed"
        if not all(it.may_purge for it in triggers):
            return "has triggers whose owner may not insert into distrib_purges"
        return None

    @property
    def possible_keys(self) -> dict[str, KeyKind]:
        return {name: kind for name, kind in self.indexed.items() if is_taggable(name)}

    def keys(self, destination: Destination) -> dict[str, KeyKind]:
        """The columns by which reads can be narrowed: the triggers must know them as they are."""
        known = [it.arguments[3:] for it in self.triggers_for(destination)]
        keys = self.possible_keys.items()
        return {name: kind for name, kind in keys if all(f"{name}:{kind}" in it for it in known)}
