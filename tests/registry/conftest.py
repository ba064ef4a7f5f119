import pytest

from distrib.registry.sql.address import Address
from distrib.registry.sql.database import Database
from distrib.registry.sql.migrate import migrate
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wakeups


@pytest.fixture
def open_sql_store(url):
    migrate(url)
    stores = []

    def open_store(name="test"):
        database = Database(Address(url))
        stores.append(SqlStore(database, Wakeups(database), name))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


@pytest.fixture
def open_store(open_sql_store):
    return open_sql_store
