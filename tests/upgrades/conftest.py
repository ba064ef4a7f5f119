import pytest
import sqlalchemy as sa

from distrib.registry.sql.address import Address


@pytest.fixture
def engine(url):
    address = Address(url)
    link = address.link_class()
    if address.file:
        address.file.touch()
    return sa.create_engine(
        link.engine_url, creator=lambda: link.connect(address, 30), poolclass=sa.NullPool
    )
