"""Watched tables: their triggers, and what PostgreSQL's catalog says of them."""
