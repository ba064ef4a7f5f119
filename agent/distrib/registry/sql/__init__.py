"""The SQL store, on SQLite, PostgreSQL and MySQL."""
