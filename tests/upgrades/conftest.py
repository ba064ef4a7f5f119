import pytest
import sqlalchemy as sa

from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import link_class


@pytest.fixture
def engine(url):
    address = Address(url)
    link = link_class(address)
    if address.file:
        address.file.touch()
    return sa.create_engine(
        link.engine_url, creator=lambda: link.connect(address, 30), poolclass=sa.NullPool
    )
