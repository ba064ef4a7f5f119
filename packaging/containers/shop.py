"""The Compose file's application: GET shows a cached price, and POST /NUMBER changes it."""

import os
from wsgiref.simple_server import make_server

import psycopg

from distrib import Cache, Fleet

fleet, prices = Fleet.from_config(), Cache("prices")
database = psycopg.connect(os.environ["DISTRIB_URL"], autocommit=True)


@prices.memoize(tags=["price"])
def price():
    return database.execute("SELECT amount FROM price").fetchone()[0]


def application(request, respond):
    if request["REQUEST_METHOD"] == "POST":
        with database.transaction():
            database.execute("UPDATE price SET amount = %s", [int(request["PATH_INFO"][1:])])
            fleet.purge(tags=["price"], within=database)
    respond("200 OK", [("Content-Type", "text/plain")])
    return [f"{price()} ({prices.stats().hits} hits)\n".encode()]


with database.transaction():
    database.execute("SELECT pg_advisory_xact_lock(1)")  # the replicas start together
    database.execute("CREATE TABLE IF NOT EXISTS price AS SELECT 10 AS amount")
make_server("", int(os.environ.get("PORT", 8000)), application).serve_forever()
