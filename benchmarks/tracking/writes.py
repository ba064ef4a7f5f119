"""Times writes to a watched table beside those to its unwatched twin, with an agent at work."""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.isolation import enter_loopback_namespace
from support.servers import Postgres
from support.watched import WatchedDatabase

TABLES = "plain", "watched"
_FILL = """
CREATE TABLE {0} (id bigint PRIMARY KEY, maker_id int, name text, price int);
INSERT INTO {0} SELECT it, it % 1000, 'Product ' || it, it FROM generate_series(1, {1}) it;
CREATE INDEX ON {0} (maker_id);
"""


def commits_a_second(db, table, rows):
    sql, count, began = f"UPDATE {table} SET price = price + 1 WHERE id = %s", 0, time.monotonic()
    while (spent := time.monotonic() - began) < 1:
        db.run(sql, [1 + (count := count + 1) * 7919 % rows])
    db.settle()
    return count / spent


def update_all(db, table):
    """The seconds that it takes, and how many purge rows it adds."""
    db.run(f"VACUUM {table}")
    with db.outside.transaction():
        began = time.monotonic()
        db.run(f"UPDATE {table} SET price = price + 1")
        spent = time.monotonic() - began
        ((added,),) = db.run("SELECT count(*) FROM distrib_purges")
    db.settle()
    return spent, added


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tracking.writes", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    enter_loopback_namespace()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(WatchedDatabase(stack.enter_context(Postgres()), folder))
        for table in TABLES:
            db.run(_FILL.format(table, options.rows))
            db.run(f"VACUUM ANALYZE {table}")
        db.watch("watched")
        for flushes in "on", "off":
            db.run(f"SET synchronous_commit = {flushes}")
            rates = [
                [commits_a_second(db, it, options.rows) for it in TABLES]
                for _ in range(options.rounds)
            ]
            plain, watched = map(statistics.median, zip(*rates, strict=True))
            print(
                f"one-row commits, synchronous_commit {flushes}: {watched:,.0f} a second beside "
                f"{plain:,.0f}, or {watched / plain:.2f}",
                flush=True,
            )
        runs = [[update_all(db, it) for it in TABLES] for _ in range(options.rounds)]
        plain, watched = (statistics.median(it[at][0] for it in runs) for at in (0, 1))
        print(
            f"an UPDATE of {options.rows:,} rows: {watched:.2f} s beside {plain:.2f} s, or "
            f"{watched / plain:.2f}, with {max(it[1][1] for it in runs)} purge rows"
        )


if __name__ == "__main__":
    main()
