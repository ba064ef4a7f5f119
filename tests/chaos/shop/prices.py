"""The application's table. A price is the time of its writing, so newer ones are higher."""

import fcntl
from contextlib import contextmanager

from distrib.registry.sql.connections.link import Step
from distrib.registry.sql.statements import Statement
from support.purges import engine_for

WRITERS = 2
#: Each product has one writer.
PRODUCTS = range(2 * WRITERS)


def create(url):
    with engine_for(url) as engine, engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE prices (product INT PRIMARY KEY, price BIGINT)")
        for product in PRODUCTS:
            connection.exec_driver_sql(f"INSERT INTO prices VALUES ({product}, 0)")


def read(fleet, product):
    """On distrib's own connection, which has timeouts and follows a failover."""
    step = Step(Statement(f"SELECT price FROM prices WHERE product = {product}"), {})
    return int(fleet.store.sql.database.use(lambda link: link.run([step]))[0].rows[0][0])


@contextmanager
def file_in_place(folder, lock=fcntl.LOCK_SH):
    """A plain SQLite connection could corrupt a file that replaces the one it has open."""
    with (folder / "failover.lock").open("a") as file:
        fcntl.flock(file, lock)
        yield
