import pytest

from distrib import Registry
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.migrate import migrate
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wakeups
from support.modx import create_tables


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


@pytest.fixture(params=["sqlite", "postgresql", "mysql", "modx+file", "modx+mysql"])
def store_url(request, tmp_path):
    """An empty store of each kind, which `Registry` can use at once."""
    if request.param == "modx+file":
        return f"modx+file://{tmp_path}/registry"
    url = request.getfixturevalue(f"{request.param.removeprefix('modx+')}_url")
    if request.param == "modx+mysql":
        return create_tables(request.getfixturevalue("mariadb"), url)
    migrate(url)
    return url


@pytest.fixture
def registry(store_url):
    with Registry(store_url) as registry:
        yield registry


@pytest.fixture
def open_store(store_url):
    """Each call is another client, with connections of its own."""
    registries = []

    def open_store(name="test"):
        registries.append(Registry(store_url))
        return registries[-1].register(name).store

    yield open_store
    for registry in registries:
        registry.close()
