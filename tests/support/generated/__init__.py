"""Seeded schemas, queries and writes for PostgreSQL."""
