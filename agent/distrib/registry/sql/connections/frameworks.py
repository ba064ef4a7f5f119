"""URL options that frameworks keep for their own pools and drivers. They mean nothing to distrib.

None of them is about TLS, or about which server, database or schema is meant.
"""

_OPTIONS = {
    "Prisma": """
        connection_limit pool_timeout socket_timeout pgbouncer statement_cache_size
        max_connection_lifetime max_idle_connection_lifetime""",
    "Rails": """
        pool encoding reconnect timeout checkout_timeout idle_timeout reaping_frequency
        prepared_statements advisory_locks statement_limit min_messages collation strict
        read_timeout write_timeout wait_timeout max_connections min_connections""",
    "Django": """
        conn_max_age conn_health_checks atomic_requests autocommit disable_server_side_cursors
        init_command sql_mode isolation_level""",
    "Symfony and Laravel": "serverVersion charset",
    "SQLAlchemy": """
        pool_size max_overflow pool_recycle pool_pre_ping prepared_statement_cache_size
        prepare_threshold use_unicode binary_prefix local_infile""",
    "JDBC": """
        useUnicode characterEncoding characterSetResults connectionCollation serverTimezone
        connectionTimeZone useTimezone useLegacyDatetimeCode useJDBCCompliantTimezoneShift
        zeroDateTimeBehavior autoReconnect maxReconnects failOverReadOnly allowPublicKeyRetrieval
        allowMultiQueries rewriteBatchedStatements reWriteBatchedInserts cachePrepStmts
        prepStmtCacheSize prepStmtCacheSqlLimit useServerPrepStmts useCursorFetch tinyInt1isBit
        createDatabaseIfNotExist nullCatalogMeansCurrent tcpKeepAlive loginTimeout stringtype
        defaultRowFetchSize preferQueryMode targetServerType loadBalanceHosts hostRecheckSeconds
        assumeMinServerVersion""",
    "Go": """
        parseTime loc multiStatements interpolateParams timezone pool_max_conns pool_min_conns
        pool_max_conn_lifetime pool_max_conn_idle_time default_query_exec_mode""",
    "Node.js": "uselibpqcompat supa waitForConnections queueLimit",
}
FOREIGN_OPTIONS = frozenset(" ".join(_OPTIONS.values()).lower().replace("_", "").split())
