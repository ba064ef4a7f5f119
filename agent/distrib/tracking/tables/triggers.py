"""The SQL that watches a table, or stops watching it."""

from hashlib import sha256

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


def quoted(*names: str) -> str:
    return ".".join('"' + it.replace('"', '""') + '"' for it in names)


def _literal(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "''")
    return f"E'{escaped}'" if "\\" in text else f"'{escaped}'"


def _digest(*parts: str) -> str:
    return sha256("\0".join(parts).encode()).hexdigest()[:12]


def _tag_ending(column: str, kind: KeyKind) -> str:
    # Not a cast, for which the table's owner could supply code that would run with our rights.
    value = f"nullif(concat(r.{quoted(column)}), '')"
    if kind == "uuid":
        value = f"left(encode(sha256(convert_to({value}, 'UTF8')), 'hex'), {UUID_DIGITS})"
    return f"'.{column}=' || {value}"


def _body(table: TableDefinition, destination: Destination) -> str:
    endings = ", ".join(_tag_ending(*it) for it in table.possible_keys.items()) or "NULL::text"
    purges = quoted(destination.schema, "distrib_purges")

    def collect(*sources: str) -> str:
        rows = "\n        UNION ALL ".join(
            f"(SELECT ARRAY[{endings}] FROM {it} r LIMIT {MOST_ROWS + 1})" for it in sources
        )
        return (
            f"SELECT count(*) / {len(sources)}, array_agg(k.endings) INTO changed, endings FROM (\n"
            f"        {rows}) k (endings);"
        )

    return f"""
DECLARE
  changed bigint;
  endings text[];
BEGIN
  BEGIN
    IF NOT coalesce(has_table_privilege(to_regclass({_literal(purges)}), 'INSERT'), false) THEN
      RETURN NULL;  -- the write goes on, and nothing that reads this table is cached
    ELSIF TG_OP = 'UPDATE' THEN
      {collect("old_rows", "new_rows")}
    ELSIF TG_OP = 'INSERT' THEN
      {collect("new_rows")}
    ELSIF TG_OP = 'DELETE' THEN
      {collect("old_rows")}
    END IF;
  EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
    changed := NULL;  -- a migration has dropped or renamed a column
  END;
  IF changed = 0 THEN
    RETURN NULL;
  ELSIF changed IS NULL OR changed > {MOST_ROWS} THEN
    endings := '{{.*}}';
  END IF;
  -- Random negative ids: the table's sequence would change what lastval() tells the writer.
  INSERT INTO {purges} (id, tag, register)
  SELECT uuid_hash_extended(gen_random_uuid(), 0) | (1::bigint << 63), t.tag, TG_ARGV[1]
  FROM (
    VALUES ('{ANY_WRITE}'), (TG_TABLE_NAME::text)
    UNION ALL SELECT DISTINCT TG_TABLE_NAME || e FROM unnest(endings) e WHERE e IS NOT NULL
  ) t (tag);
  RETURN NULL;
END
"""


def _function_name(table: TableDefinition, destination: Destination) -> str:
    """Named for its text, so that the name tells whether a trigger is up to date."""
    text = table.full_name, destination.register, _body(table, destination)
    return FUNCTION_PREFIX + _digest(*text)


def is_current(table: TableDefinition, destination: Destination) -> bool:
    functions = {it.function for it in table.triggers_for(destination)}
    return not table.fault(destination) and functions == {_function_name(table, destination)}


def watching(table: TableDefinition, destination: Destination) -> list[str]:
    """For one transaction. No trigger names a column, so none stands in a migration's way."""
    body, target = _body(table, destination), quoted(table.schema, table.name)
    function = quoted(destination.schema, _function_name(table, destination))
    keys = (f"{name}:{kind}" for name, kind in table.possible_keys.items())
    arguments = ", ".join(map(_literal, [VERSION, destination.register, *keys]))
    fleet, quote = _digest(destination.schema, destination.register)[:6], f"$_{_digest(body)}$"
    names = {it: f"{FUNCTION_PREFIX}{it.lower()}_{fleet}" for it in EVENTS}
    return [
        *_dropping(table, destination),
        f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql\n"
        f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {quote}{body}{quote}",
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


def _dropping(table: TableDefinition, destination: Destination) -> list[str]:
    target = quoted(table.schema, table.name)
    return [f"DROP TRIGGER {quoted(it.name)} ON {target}" for it in table.triggers_for(destination)]


def _purging(destination: Destination) -> str:
    """It also proves that the triggers' owner may insert there."""
    return (
        f"INSERT INTO {quoted(destination.schema, 'distrib_purges')} (tag, register) "
        f"VALUES ('{WATCHED}', {_literal(destination.register)})"
    )


#: Drops this login's functions that no trigger uses any more, as after a DROP TABLE.
TIDYING = f"""DO $$
DECLARE unused regprocedure;
BEGIN
  FOR unused IN SELECT p.oid FROM pg_catalog.pg_proc p
    WHERE p.proname ~ '^{FUNCTION_PREFIX}[0-9a-f]{{12}}$' AND pg_has_role(p.proowner, 'USAGE')
    AND NOT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgfoid = p.oid)
  LOOP
    EXECUTE 'DROP FUNCTION ' || unused;
  END LOOP;
END $$"""
