import pytest

from support.wordpress import running_blog


@pytest.fixture(scope="module")
def blog(mariadb):
    # The repeat of an earlier purge would hide one that is missing.
    with running_blog(mariadb, again_after=0) as blog:
        yield blog
