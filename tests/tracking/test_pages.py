"""`PageCacheMiddleware` and Django's ORM, on two nodes: under gunicorn, and under uvicorn."""

import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import psutil
import psycopg
import pytest

from examples.conftest import Site
from examples.manual import ManualPage
from support.nodes import catch_up, reload
from support.processes import environment
from support.servers import database_of, find_program
from support.servers.ports import HOST, Port
from support.servers.web import start_web_server
from support.waiting import wait_for
from support.watched import WatchedDatabase

HERE = Path(__file__).parent
COMMANDS = {
    "gunicorn": "shop.wsgi --no-control-socket --threads 4 --bind fd://{fd}",
    "uvicorn": "django.core.asgi:get_asgi_application --factory --lifespan off --fd {fd}",
}
#: The how-to's site has Django's defaults.
VARIANTS = {
    "gunicorn": {
        "SHOP_PSYCOPG2": 1,
        "SHOP_SETTINGS": '{"DATABASE": {"ATOMIC_REQUESTS": true, "CONN_MAX_AGE": 60}}',
    },
    "uvicorn": {
        "SHOP_SETTINGS": json.dumps(
            {"DATABASE": {"OPTIONS": {"server_side_binding": True}}, "CSRF_USE_SESSIONS": True}
        )
    },
}
ROWS = """
INSERT INTO shop_maker VALUES (1, 'Ada');
INSERT INTO shop_product (id, maker_id, name) SELECT id, 1, 'a' FROM generate_series(1, 400) id;
INSERT INTO shop_visit DEFAULT VALUES;
CREATE SCHEMA a; CREATE TABLE a.settings AS SELECT 'a' AS name;
CREATE SCHEMA b; CREATE TABLE b.settings AS SELECT 'b' AS name;
CREATE TABLE guarded AS SELECT unnest('{a,b}'::text[]) AS name;
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY own ON guarded USING (name = current_setting('shop.tenant'));
"""
READS = "object", "queryset", "iterator", "raw", "cursor", "savepoint", "async"
OUTCOMES = {"hit": "hit", "fwd=miss; stored": "stored", "fwd=bypass": "bypass"}
names = (f"name-{it}" for it in count())


class Answer(NamedTuple):
    text: str
    outcome: str
    status: int
    headers: dict

    @property
    def cookies(self):
        return "; ".join(it.split(";")[0] for it in self.headers.get_all("Set-Cookie"))


def ask(port, path, method="GET", source=HOST, body=None, **headers):
    with closing(HTTPConnection(HOST, port, timeout=60, source_address=(source, 0))) as connection:
        headers = {name.replace("_", "-"): it for name, it in headers.items()}
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        content = response.read()
    if response.getheader("Content-Encoding") == "gzip":
        content = gzip.decompress(content)
    outcome = OUTCOMES.get(response.getheader("Cache-Status", "").removeprefix("distrib; "))
    return Answer(content.decode(), outcome, response.status, response.headers)


class Shop:
    def __init__(self, server, db, node, memory, tenant, cleanup):
        self.db, self.node, self.memory = db, node, memory
        env = {"PYTHONPATH": HERE, "DJANGO_SETTINGS_MODULE": "shop.settings", **VARIANTS[server]}
        env |= {"SHOP_URL": db.url, "SHOP_TENANT": tenant, "DISTRIB_MEMORY": memory}
        self.port = start_web_server(server, COMMANDS[server], node.folder, env, cleanup)

    def ask(self, path, method="GET", **options):
        return ask(self.port, path, method, **options)

    def get(self, path, **options):
        return self.ask(path, **options)[:2]

    def cached(self, path, **options):
        """The text of a page that is a hit at the second request, if not at the first."""
        (text, _), again = (self.get(path, **options) for _ in range(2))
        assert (path, *again) == (path, text, "hit")
        return text

    def uncached(self, path, **options):
        answers = [self.ask(path, **options) for _ in range(2)]
        assert [(path, it.outcome) for it in answers] == [(path, "bypass")] * 2
        assert answers[1].status < 500
        return answers[1].text

    def rename(self, id=1):
        """As an outside writer."""
        self.db.run("UPDATE shop_product SET name = %s WHERE id = %s", [name := next(names), id])
        self.db.settle()
        return name

    def purge(self, **scope):
        assert self.db.cluster.fleet.purge(**scope).wait(30).ok


@pytest.fixture(scope="module")
def shops(postgres, tmp_path_factory):
    with ExitStack() as cleanup:
        cleanup.callback(postgres.drop_database, tenant := postgres.create_database())
        db = cleanup.enter_context(WatchedDatabase(postgres, tmp_path_factory.mktemp("pages")))
        second = db.cluster.node("web-2", {"clearCache": {"memory": "memory"}}, start=False)
        nodes = (db.node, db.memory), (second, second.folder / "memory")
        shops = [
            Shop(server, db, *node, tenant, cleanup)
            for server, node in zip(COMMANDS, nodes, strict=True)
        ]
        second.start(wait=False)
        with psycopg.connect(tenant) as connection:
            connection.execute("CREATE TABLE shop_product AS SELECT 3 AS id, 'b' AS name")
        assert shops[0].ask("/migrate", "POST").status == 200
        db.run(ROWS)
        catch_up(second)
        db.watch("shop_maker", "shop_product", "a.settings", "guarded")
        wait_for(shops[1].memory.with_suffix(".database").exists)
        yield shops
        assert [it.node.events("unexpected error") for it in shops] == [[], []]


@pytest.fixture(params=[0, 1], ids=COMMANDS)
def shop(shops, request):
    return shops[request.param]


def count_purges(shop):
    shop.db.settle()
    return shop.db.run("SELECT count(*) FROM distrib_messages WHERE body ~ 'distrib:written'")[0][0]


def test_a_write_to_a_table_that_is_not_watched_sends_no_purge(shop):
    """It comes first, while the process has made no page and has yet to learn the tables."""

    def sends_one(path):
        before = count_purges(shop)
        assert shop.ask(path, "POST").status == 200
        return count_purges(shop) > before

    wait_for(lambda: not sends_one("/visit"), 10)
    assert not sends_one("/sign_in")
    assert sends_one("/rename?name=a")


def test_pages_and_values_follow_their_rows_and_outlive_writes_to_others(shop):
    pages = [f"/{it}?how={how}" for it in ("read", "tracked") for how in READS]
    pages += ["/async/1", "/read?how=composed"]
    for _ in range(2):
        name = shop.rename()
        assert [shop.get(it) for it in pages] == [(name, "stored")] * len(pages)
    shop.rename(2)
    assert [shop.get(it) for it in pages] == [(name, "hit")] * len(pages)
    # These pages make no query, and have only the tags of the values.
    pages = [f"/tracked?how={how}&again" for how in READS]
    assert {shop.ask(it).headers["Value"] for it in pages} == {"hit"}
    name = shop.rename()
    assert {shop.get(it) for it in pages} == {(name, "stored")}


def test_a_page_follows_the_rows_that_its_objects_load(shop):
    shop.cached("/products/1")
    shop.db.run("UPDATE shop_maker SET name = %s", [name := next(names)]), shop.db.settle()
    assert shop.cached("/products/1").endswith(f" by {name}")


@pytest.mark.parametrize("writer", [0, 1], ids=COMMANDS)
def test_a_visitor_reads_their_own_write_on_each_node(shops, writer):
    for how in "&orm", "&raw", "&orm", "&raw":
        assert all(it.cached("/async/1") for it in shops)
        shops[writer].ask(f"/rename?name={(name := next(names))}{how}", "POST")
        assert [shops[it].get("/async/1")[0] for it in (1 - writer, writer)] == [name] * 2


def test_a_purge_of_its_url_or_its_own_tag_ends_a_page(shop):
    pages = "/clock?Cache-Tag=news", "/clock?Surrogate-Key=a+news", "/home"
    for scope, expected in [
        ({"tags": "news"}, ["stored", "stored", "hit"]),
        ({"urls": "https://shop.example/home"}, ["hit", "hit", "stored"]),
    ]:
        assert all(map(shop.cached, pages))
        shop.purge(**scope)
        assert [shop.get(it)[1] for it in pages] == expected


def test_a_page_lives_no_longer_than_its_headers_say(shops):
    page = "/clock?Cache-Control=max-age=61&Age=60"
    before = [it.cached(page) for it in shops]
    assert int(shops[1].ask(page).headers["Age"]) >= 60
    for shop, time in zip(shops, before, strict=True):
        wait_for(lambda: shop.get(page)[0] != time, 10)  # noqa: B023


def test_a_page_follows_the_rows_in_its_fragments(shop):
    shop.ask("/fragment", Authorization="Basic fills-the-fragment")
    for _ in range(2):
        name = shop.rename()
        assert shop.cached("/fragment") == name


def test_anonymous_visitors_share_a_page(shop):
    text = shop.cached("/products/1")
    cookies = f"_ga=GA1.2.3; csrftoken={'a' * 32}"
    for headers in {"User_Agent": "Other"}, {"Cookie": cookies}, {"Referer": "https://a.example"}:
        assert shop.get("/products/1", **headers) == (text, "hit")
    assert shop.get("/products/1", Range="bytes=0-1", source="127.0.0.2") == (text, "hit")
    assert shop.ask("/products/1").headers["X-Frame-Options"] == "DENY"


def test_a_visitor_who_is_signed_in_gets_no_page_and_leaves_none(shop):
    session = shop.ask("/sign_in", "POST").cookies
    assert shop.cached("/who") == "AnonymousUser"
    for headers in {"Cookie": session}, {"X_Token": "ada"}, {"Cookie": "token=ada"}:
        assert shop.uncached("/who", **headers) == "ada"
    # Under ASGI, Django 5.2 puts another HTTP_ before the header's name.
    assert shop.uncached("/who", X_User="ada", Http_X_User="ada") == "ada"
    shop.uncached("/who", Authorization="Bearer ada")
    shop.uncached("/who", body=b"ada")
    assert shop.uncached("/cart", X_Session="a-long-key") == "a-long-key"
    assert shop.get("/who") == ("AnonymousUser", "hit")


def test_no_csrf_token_or_message_reaches_another_visitor(shop):
    cookies = shop.ask("/form").cookies
    for headers in {}, {"Cookie": cookies}:
        assert "csrfmiddlewaretoken" in shop.uncached("/form", **headers)
        assert (shop.uncached("/secret", **headers) in cookies) == ("csrftoken" in str(headers))
    assert shop.cached("/notes") == "[]"
    assert shop.uncached("/notes", Cookie=shop.ask("/notes", "POST").cookies) == "['saved']"
    assert shop.get("/notes") == ("[]", "hit")


def test_each_language_host_and_scheme_has_its_own_page(shop):
    visits = [
        ("/language", {}, "en"),
        ("/language", {"Accept_Language": "de"}, "de"),
        ("/language", {"Accept_Language": "de", "Cookie": "django_language=fr"}, "fr"),
        ("/de/hello", {}, "de"),
        ("/fr/hello", {}, "fr"),
        ("/home", {"Host": "a"}, "http://a/"),
        ("/home", {"Host": "b"}, "http://b/"),
        ("/home", {"Host": "a", "X_Forwarded_Host": "c"}, "http://c/"),
        ("/home", {"Host": "a", "X_Forwarded_Proto": "https"}, "https://a/"),
    ]
    for path, headers, expected in visits * 2:
        assert shop.cached(path, **headers) == expected
    assert shop.cached("/office") == "welcome"
    assert shop.uncached("/office", source="127.0.0.2") == "go away"


def test_no_tenant_gets_anothers_page_however_the_site_tells_them_apart(shop):
    keyed = "header", "meta", "cookie", "raw-cookie", "template", "normalized"
    unknown = "all-headers", "headers-store", "all-cookies", "server", "schema", "policy"
    for how in *keyed, *unknown, "alias":
        for name in "aba":
            is_kept = how in keyed or (how, name) == ("alias", "a")
            get = shop.cached if is_kept else shop.uncached
            assert get(f"/tenant?how={how}", X_Tenant=name, Cookie=f"tenant={name}") == name, how
    assert len({shop.cached("/clock?Vary=X-Tenant", X_Tenant=it) for it in "aba"}) == 2


def test_requests_that_overlap_keep_their_reads_apart(shop):
    """The pages of odd products read the tenant."""

    def get(id, tenant):
        return shop.get(f"/async/{id}?meet=4", X_Tenant=tenant)

    ids = range(11, 15)
    before = [shop.rename(it) for it in ids]
    with ThreadPoolExecutor(4) as threads:
        assert {it[1] for it in threads.map(get, ids, "aaaa")} == {"stored"}
    name = shop.rename(14)
    assert [get(it, "b") for it in ids] == [
        (f"{before[0]}b", "stored"),
        (before[1], "hit"),
        (f"{before[2]}b", "stored"),
        (name, "stored"),
    ]


def test_compressed_and_conditional_requests_get_their_own_answers(shop):
    page = "/text?times=500"
    for encoding, expected in [("gzip", "gzip"), ("identity", None)] * 2:
        assert shop.cached(page, Accept_Encoding=encoding) == "ab" * 500
        assert shop.ask(page, Accept_Encoding=encoding).headers["Content-Encoding"] == expected
    assert shop.ask(page, If_None_Match=shop.ask(page).headers["ETag"]).status == 304
    assert shop.get(page) == ("ab" * 500, "hit")


def test_a_page_that_may_not_be_shared_or_hides_its_reads_is_not_cached(shop):
    for query in [
        *({"Cache-Control": it} for it in ("private", "no-store", "no-cache", "s-maxage=0")),
        {"Cache-Control": "max-age=60", "Age": 60},
        {"Expires": 0},
        {"Vary": "*"},
        {"Set-Cookie": "a=b"},
        {"Content-Security-Policy": "script-src 'nonce-abc'"},
        {"text": '<script nonce="hqmLz0Xw">', "times": 50},
    ]:
        shop.uncached(f"/text?{urlencode(query)}", Accept_Encoding="gzip")
    for page in "/stream", "/products/999", "/unknown", "/fallback", "/copy", "/copy?debug":
        shop.uncached(page)


def test_a_flood_of_pages_leaves_the_memory_flat_and_a_busy_page_cached(shop):
    process, grown = psutil.Process(int(shop.ask("/pid").text)), []
    for flood in range(3):  # each is four times MAX_BYTES
        for number in range(16):
            assert shop.get(f"/text?times=250000&{flood}-{number}")[1] == "stored"
            assert shop.get("/clock?busy")[1] == ("hit" if flood or number else "stored")
        grown.append(process.memory_info().rss)
    assert grown[2] - grown[0] < 8 * 2**20
    shop.uncached("/text?times=1100000")


def test_an_outside_write_refreshes_the_page_in_nginx(shops):
    shop = shops[1]
    padded = f"/many?rows=90&Padding={'x' * 1000}"
    pages = "/products/1", "/many?rows=400", "/unknown", padded
    with ExitStack() as cleanup:
        site = Site(shop.db.cluster, cleanup)
        site.start_nginx(
            http=f"""proxy_cache_path {site.folder}/pages keys_zone=pages:1m;
            server {{
                listen {HOST}:{site.port}; proxy_cache pages; proxy_cache_valid 200 1h;
                add_header Nginx $upstream_cache_status;
                location / {{ proxy_pass http://{HOST}:{shop.port}; }}
            }}"""
        )
        nginx = {"nginx": site.folder / "pages", "config": site.folder / "main.conf"}
        steps = [{"memory": "memory"}, nginx | {"again_after": 0}]
        shop.node.configure(handlers={"clearCache": {"steps": steps}})
        reload(shop.node)
        catch_up(shop.node)

        def is_in_nginx(page):
            return ask(site.port, page).headers["Nginx"] == "HIT"

        for _ in range(2):
            name = shop.rename()
            assert all(site.page(it[1:]).startswith(name) and is_in_nginx(it) for it in pages)
            assert not is_in_nginx("/many?rows=1&own=900")  # its tags do not fit
        shop.rename(300)
        assert list(map(is_in_nginx, pages[:4])) == [True, False, False, False]


def run(*argv, **env):
    env = {"PYTHONPATH": HERE, "DJANGO_SETTINGS_MODULE": "shop.settings", **env}
    argv = [sys.executable, *argv]
    return subprocess.run(argv, env=environment(env), capture_output=True, text=True, timeout=120)


def test_a_sites_own_tests_need_no_agent(postgresql_url):
    # The login may create no database.
    given = json.dumps({"DATABASE": {"TEST": {"NAME": database_of(postgresql_url)}}})
    argv = "-m", "django", "test", "--keepdb", "shop.tests"
    done = run(*argv, SHOP_URL=postgresql_url, SHOP_SETTINGS=given)
    assert done.returncode == 0 and "Ran 3 tests" in done.stderr, done.stderr


def test_a_missing_sqlglot_is_named():
    script = "import sys; sys.modules['sqlglot'] = None; import shop.wsgi"
    assert (
        "[track] extra"
        in run("-c", script, SHOP_URL="postgresql://shop:unused@/shop").stderr.splitlines()[-1]
    )


def test_the_how_to(postgresql_url, tmp_path):
    find_program("curl", "curl"), find_program("psql", "postgresql-client")
    with psycopg.connect(postgresql_url) as connection:
        connection.execute("""
            CREATE TABLE shop_maker (id int PRIMARY KEY, name text);
            CREATE TABLE shop_product (id int PRIMARY KEY, maker_id int, name text);
            INSERT INTO shop_maker VALUES (1, 'Ada'); INSERT INTO shop_product VALUES (1, 1, 'Oat')
        """)
    with Port() as port:
        replaced = {8001: port.number, "postgresql://shop:secret@db/shop": postgresql_url}
        ManualPage("how-to/django-pages.md").run(tmp_path, {"PYTHONPATH": HERE}, replaced)
