"""The SQL that watches a table, or stops watching it."""

from collections.abc import Container
from hashlib import sha256
from itertools import count

from distrib.tracking.tables.definitions import (
    EVENTS,
    FUNCTION_PREFIX,
    VERSION,
    Destination,
    KeyKind,
    TableDefinition,
)
from distrib.tracking.tags import ANY_WRITE, MOST_ROWS, UUID_DIGITS, WATCHED

_TRANSITIONS = {
    "INSERT": "REFERENCING NEW TABLE AS new_rows ",
    "DELETE": "REFERENCING OLD TABLE AS old_rows ",
    "UPDATE": "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows ",
    "TRUNCATE": "",
}
_TYPES = {"int": "int2,int4,int8", "uuid": "uuid"}


def quoted(*names: str) -> str:
    return ".".join('"' + it.replace('"', '""') + '"' for it in names)


def _literal(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "''")
    return f"E'{escaped}'" if "\\" in text else f"'{escaped}'"


def _digest(*parts: str) -> str:
    return sha256("\0".join(parts).encode()).hexdigest()[:12]


def _code(text: str) -> str:
    quote = f"$_{_digest(text)}$"
    return f"{quote}{text}{quote}"


def _row_tag(column: str, kind: KeyKind) -> str:
    # Not a cast, for which the table's owner could supply code that would run with our rights.
    field = f"r.{quoted(column)}"
    value = f"nullif(concat({field}), '')"
    if kind == "uuid":
        value = f"left(encode(sha256(convert_to({value}, 'UTF8')), 'hex'), {UUID_DIGITS})"
    # After a migration it may hold a secret, or text that is no tag and would clear every cache.
    has_type = f"pg_typeof({field}) = ANY ('{{{_TYPES[kind]}}}'::regtype[])"
    return f"CASE WHEN {has_type} THEN TG_TABLE_NAME || '.{column}=' || {value} END"


def _body(table: TableDefinition, destination: Destination) -> str:
    """It adds one purge row for each changed row, with all its tags, which is quickest."""
    tags = ", ".join(["TG_TABLE_NAME", *(_row_tag(*it) for it in table.possible_keys.items())])
    purges = quoted(destination.schema, "distrib_purges")
    old, new = (
        f"ARRAY(SELECT concat_ws(' ', {tags}) FROM {it} r LIMIT {MOST_ROWS + 1})"
        for it in ("old_rows", "new_rows")
    )
    return f"""
DECLARE
  may_purge boolean;
  lines text[];
  most int := {MOST_ROWS};
BEGIN
  BEGIN
    may_purge := has_table_privilege(to_regclass({_literal(purges)}), 'INSERT');
    IF TG_OP = 'UPDATE' THEN
      lines := {old}
        || {new};
      most := 2 * most;
    ELSIF TG_OP = 'INSERT' THEN
      lines := {new};
    ELSIF TG_OP = 'DELETE' THEN
      lines := {old};
    END IF;
  EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
    lines := NULL;  -- a migration has dropped or renamed a column
  END;
  IF may_purge IS NOT TRUE THEN
    RETURN NULL;  -- the write goes on, and nothing that reads this table is cached
  ELSIF lines IS NULL OR cardinality(lines) > most THEN
    lines := ARRAY[concat(TG_TABLE_NAME, ' ', TG_TABLE_NAME, '.*')];
  END IF;
  FOR place IN 1 .. cardinality(lines) LOOP
    CONTINUE WHEN array_position(lines, lines[place]) < place;
    -- A random negative id: the table's sequence would change what lastval() tells the writer.
    INSERT INTO {purges} (id, tag, register) VALUES (
      uuid_hash_extended(gen_random_uuid(), 0) | (1::bigint << 63),
      '{ANY_WRITE} ' || lines[place], TG_ARGV[1]);
  END LOOP;
  RETURN NULL;
END
"""


def _stem(table: TableDefinition, destination: Destination) -> str:
    """A function is named for its text, so that the name tells whether a trigger is up to date."""
    return f"{FUNCTION_PREFIX}{_digest(_body(table, destination))}_"


def is_current(table: TableDefinition, destination: Destination) -> bool:
    stem, triggers = _stem(table, destination), table.triggers_for(destination)
    return not table.fault(destination) and all(it.function.startswith(stem) for it in triggers)


def watching(table: TableDefinition, destination: Destination, taken: Container[str]) -> list[str]:
    """For one transaction. No trigger names a column, so none stands in a migration's way.

    The function gets a name that is not `taken`, since one that exists may be another login's.
    """
    body, target = _body(table, destination), quoted(table.schema, table.name)
    stem = _stem(table, destination)
    choices = (stem + _digest(table.full_name, destination.register, str(it)) for it in count())
    function = quoted(destination.schema, next(it for it in choices if it not in taken))
    keys = (f"{name}:{kind}" for name, kind in table.possible_keys.items())
    given = VERSION, destination.register, destination.schema, *keys
    arguments, names = ", ".join(map(_literal, given)), _trigger_names(destination)
    return [
        *_dropping(table, destination),
        f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql\n"
        f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {_code(body)}",
        f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC",
        *(
            f"CREATE TRIGGER {name} AFTER {event} ON {target}\n"
            f"{_TRANSITIONS[event]}FOR EACH STATEMENT EXECUTE FUNCTION {function}({arguments})"
            for event, name in names.items()
        ),
        f"ALTER TABLE {target} "
        + ", ".join(f"ENABLE ALWAYS TRIGGER {it}" for it in names.values()),
        _purging(destination),
    ]


def unwatching(table: TableDefinition, destination: Destination) -> list[str]:
    return [*_dropping(table, destination), _purging(destination)]


def _trigger_names(destination: Destination) -> dict[str, str]:
    fleet = _digest(destination.schema, destination.register)[:6]
    return {it: f"{FUNCTION_PREFIX}{it.lower()}_{fleet}" for it in EVENTS}


def _dropping(table: TableDefinition, destination: Destination) -> list[str]:
    """It may run twice, even at once, as when each node's deployment runs `distrib watch`."""
    target, found = quoted(table.schema, table.name), table.triggers_for(destination)
    names = sorted({*_trigger_names(destination).values(), *(it.name for it in found)})
    return [
        f"LOCK TABLE {target} IN {'ACCESS' if found else 'SHARE ROW'} EXCLUSIVE MODE",
        "SET LOCAL client_min_messages = warning",
        *(f"DROP TRIGGER IF EXISTS {quoted(it)} ON {target}" for it in names),
    ]


def _purging(destination: Destination) -> str:
    """It also proves that the triggers' owner may insert there."""
    return (
        f"INSERT INTO {quoted(destination.schema, 'distrib_purges')} (tag, register) "
        f"VALUES ('{WATCHED}', {_literal(destination.register)})"
    )


def tidying(destination: Destination) -> str:
    """Drops this login's functions that no trigger uses any more, as after a DROP TABLE."""
    return "DO " + _code(f"""
DECLARE unused text;
BEGIN
  FOR unused IN SELECT format('%I.%I()', n.nspname, p.proname)
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
    WHERE p.proname ~ '^{FUNCTION_PREFIX}[0-9a-f_]+$' AND n.nspname = {_literal(destination.schema)}
    AND pg_has_role(p.proowner, 'USAGE') AND p.oid NOT IN (SELECT tgfoid FROM pg_catalog.pg_trigger)
    ORDER BY 1
  LOOP
    EXECUTE 'DROP FUNCTION IF EXISTS ' || unused;
  END LOOP;
END
""")
