"""Statements are compiled ahead, so that agents and senders need not load SQLAlchemy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import URL

from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.statements import compiled_file
from distrib.registry.sql.statements.compiler import compiled_text
from distrib.registry.sql.statements.flavours import FLAVOURS
from support.properties import quick
from support.workers import worker

TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=8)


@pytest.mark.parametrize("kind", FLAVOURS)
def test_the_compiled_statements_are_those_of_the_queries(kind):
    assert compiled_file(kind).read_bytes() == compiled_text(kind), "run make statements"


def test_neither_an_agent_nor_a_sender_loads_sqlalchemy(cluster):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    node, logs = worker(cluster, start=False), []
    node.env |= env
    node.start()
    for words in "broadcast clearCache", "purge --tag a", "submit ping --queue jobs", "nodes":
        done = cluster.cli(*words.split(), env=env)
        assert done.returncode == 0, done.stdout
        logs.append(done.stderr)
    for log in *logs, node.log:
        assert "distrib.registry.sql.store" in log and "sqlalchemy" not in log


@quick
@given(TEXT, TEXT, TEXT, st.sampled_from(["db", "::1"]), st.none() | st.integers(1, 65535))
def test_a_url_that_sqlalchemy_writes_is_read_as_it_meant(user, password, database, host, port):
    written = URL.create("postgresql", user, password, host, port, database)
    url = Address(written.render_as_string(hide_password=False) + "?a=b").url
    assert (url.username, url.password, url.host, url.port, url.database) == written[1:6]
