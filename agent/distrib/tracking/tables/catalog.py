"""All that tracking must know of a database, from one query."""

from msgspec import Struct

from distrib.tracking.tables.definitions import (
    CALLS_OURS,
    IS_USERS_SCHEMA,
    WATCHED_OIDS,
    TableDefinition,
    relations,
    tables_query,
)

#: PostgreSQL does not call these immutable, but they depend only on their arguments, the time, and
#: settings such as the time zone.
_HARMLESS = """
age array_to_json array_to_string concat concat_ws convert convert_from convert_to date date_part
date_trunc enum_first enum_last enum_range extract format generate_series json_agg json_build_array
json_build_object json_object_agg json_populate_record json_populate_recordset json_to_record
json_to_recordset json_to_tsvector jsonb_agg jsonb_build_array jsonb_build_object jsonb_object_agg
jsonb_populate_record jsonb_populate_recordset jsonb_to_record jsonb_to_recordset jsonb_to_tsvector
length make_timestamptz money now numeric overlaps phraseto_tsquery plainto_tsquery quote_literal
quote_nullable row_to_json statement_timestamp time timestamp timestamptz timetz timezone to_char
to_date to_json to_jsonb to_number to_timestamp to_tsquery to_tsvector transaction_timestamp
ts_headline websearch_to_tsquery
"""
#: Objects from this oid on were made after initdb.
_FIRST_USER_OID = 16384
#: Their stable functions depend only on settings and on files of the server.
_HARMLESS_EXTENSIONS = "'citext', 'hstore', 'pg_trgm', 'unaccent'"
#: A function may claim to be immutable and read a table. An extension's is believed, and so is one
#: in C. An aggregate claims to be both, whatever its steps are.
_IS_OPAQUE = f"""
  CASE WHEN p.oid < {_FIRST_USER_OID}
  THEN p.provolatile <> 'i' AND p.proname <> ALL ('{{{",".join(_HARMLESS.split())}}}')
  WHEN p.oid IN (SELECT objid FROM pg_catalog.pg_depend d
    JOIN pg_catalog.pg_extension e ON e.oid = d.refobjid AND d.deptype = 'e'
    JOIN pg_catalog.pg_proc f ON f.oid = d.objid AND d.classid = 'pg_catalog.pg_proc'::regclass
    WHERE d.refclassid = 'pg_catalog.pg_extension'::regclass
    AND (f.provolatile = 'i' OR f.provolatile = 's' AND e.extname IN ({_HARMLESS_EXTENSIONS})))
  THEN false
  ELSE p.prorettype <> 'trigger'::regtype AND (p.provolatile <> 'i' OR p.prokind = 'a'
    OR p.prolang NOT IN (SELECT oid FROM pg_catalog.pg_language WHERE lanname IN ('c', 'internal')))
  END"""
#: Not a UNION, for which the agent's connection would start parallel workers.
_SPREADING = f"""SELECT unnest(
  ARRAY(SELECT ev_class FROM pg_catalog.pg_rewrite)
  || ARRAY(SELECT confrelid FROM pg_catalog.pg_constraint
    WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
  || ARRAY(SELECT t.tgrelid FROM pg_catalog.pg_trigger t
    WHERE NOT t.tgisinternal AND NOT ({CALLS_OURS})))"""

QUERY = f"""
WITH opaque AS (
  SELECT p.oid, p.proname, p.proargtypes, p.oid >= {_FIRST_USER_OID} AS is_users
  FROM pg_catalog.pg_proc p WHERE {_IS_OPAQUE}
)
SELECT json_build_object(
  'tables', ({tables_query(WATCHED_OIDS)}),
  'functions', ARRAY(SELECT DISTINCT proname FROM opaque ORDER BY 1),
  'user_functions', ARRAY(SELECT DISTINCT proname FROM opaque WHERE is_users ORDER BY 1),
  'row_functions', ARRAY(SELECT DISTINCT proname FROM opaque
    JOIN pg_catalog.pg_type t ON t.oid = proargtypes[0]
    WHERE is_users AND t.typtype IN ('c', 'p') ORDER BY 1),
  'symbols', ARRAY(
    SELECT oprname FROM pg_catalog.pg_operator JOIN opaque p ON p.oid = oprcode AND is_users
    UNION SELECT unnest(CASE WHEN castcontext = 'i' THEN '{{SELECT}}'
        WHEN casttarget < {_FIRST_USER_OID} THEN '{{::,CAST}}' ELSE ARRAY[t.typname] END)
    FROM pg_catalog.pg_cast JOIN opaque p ON p.oid = castfunc AND is_users
    JOIN pg_catalog.pg_type t ON t.oid = casttarget ORDER BY 1),
  'spreading', ARRAY(
    SELECT DISTINCT c.relname FROM {relations(_SPREADING)} WHERE {IS_USERS_SCHEMA} ORDER BY 1),
  'enums', (SELECT concat(sum(xmin::text::bigint)) FROM pg_catalog.pg_enum)
)::text"""
DIGEST = f"SELECT encode(sha256(convert_to(({QUERY}), 'UTF8')), 'hex')"


class DatabaseCatalog(Struct):
    """Any change to it purges all tracked values."""

    #: Those with a trigger of any fleet's.
    tables: list[TableDefinition]
    #: The functions that may read a table, or give another result each time.
    functions: frozenset[str]
    user_functions: frozenset[str]
    #: Of those, the ones that can be written like a column: `row.function`.
    row_functions: frozenset[str]
    #: Text behind which a user's function may stand: an operator, or what a cast is written with.
    #: A built-in type has several names, and an implicit cast may be in any query.
    symbols: list[str]
    #: A write to one of these may change others, by a cascade, a trigger or a rule.
    spreading: frozenset[str]
    #: Renaming a label changes values, and fires no trigger.
    enums: str
