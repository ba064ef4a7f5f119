import asyncio
import io
import os
import time
from contextlib import nullcontext
from pathlib import Path

from asgiref.sync import async_to_sync
from django.contrib import auth, messages
from django.contrib.auth.models import User
from django.contrib.sessions.backends.signed_cookies import SessionStore
from django.core.management import call_command
from django.db import connection, transaction
from django.db.backends.postgresql.psycopg_any import is_psycopg3, sql
from django.db.backends.signals import connection_created
from django.db.utils import DataError
from django.dispatch import receiver
from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.template import engines
from django.test.utils import CaptureQueriesContext
from django.utils.translation import get_language
from django.views.decorators.csrf import csrf_exempt

from distrib import Cache
from distrib.cache import depends_on
from distrib.tracking import explain
from shop.models import Product, Visit

PLAIN = {}
values = Cache("shop")


@receiver(connection_created)
def set_up(connection, **_):
    """As django.contrib.postgres does. It must leave no page uncached."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT oid FROM pg_type WHERE typname = 'hstore'")


def view(function):
    """It is served under its name. Parameters that start with a capital become its headers."""

    @csrf_exempt
    def respond(request):
        answer = function(request)
        response = answer if isinstance(answer, HttpResponseBase) else HttpResponse(str(answer))
        for name, value in request.GET.items():
            if name[0].isupper():
                response[name] = value
        return response

    PLAIN[function.__name__] = respond


def render(request, text, **context):
    return engines["django"].from_string(text).render(context, request)


def query(statement, params=None):
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchone()[0] if cursor.description else None


def product(request, id):
    found = get_object_or_404(Product, id=id)
    return HttpResponse(f"{found.name} by {found.maker.name}")


@transaction.non_atomic_requests
async def async_product(request, id):
    """With `meet`, it goes on only when that many requests have begun."""
    tenant = request.headers.get("X-Tenant", "") if id % 2 else ""
    if count := request.GET.get("meet"):
        Path(f"met-{id}").touch()
        while len(list(Path().glob("met-*"))) < int(count):
            await asyncio.sleep(0.01)
    return HttpResponse((await Product.objects.aget(id=id)).name + tenant)


def first():
    return Product.objects.filter(id=1)


async def _iterated():
    return [it async for it in first().aiterator()]


def _composed():
    names = sql.Identifier("name"), sql.Identifier("shop_product")
    return query(sql.SQL("SELECT {} FROM {} WHERE id = %s").format(*names), [1])


def _in_savepoint():
    with transaction.atomic(), transaction.atomic():
        return first().get().name


#: Each gives the name of product 1.
READS = {
    "object": lambda: first().get(),
    "queryset": lambda: first(),
    "iterator": lambda: list(first().iterator(chunk_size=1)),
    "raw": lambda: list(Product.objects.raw("SELECT * FROM shop_product WHERE id = %s", [1])),
    "cursor": lambda: query("SELECT name FROM shop_product WHERE id = %(id)s", {"id": 1}),
    "composed": _composed,
    "savepoint": _in_savepoint,
    "async": lambda: async_to_sync(_iterated)(),
}


def name_in(found):
    found = found[0] if isinstance(found, list | type(first())) else found
    return getattr(found, "name", found)


@view
def read(request):
    return name_in(READS[request.GET["how"]]())


@view
def tracked(request):
    how = request.GET["how"]
    with explain() as found:
        name = name_in(values.get_or_set(how, READS[how], track=True))
    return HttpResponse(name, headers={"Value": found[0].outcome})


@view
def many(request):
    """It has a tag for each of these rows, and `own` more."""
    depends_on(*(f"own:{it}" for it in range(int(request.GET.get("own", 0)))))
    ids = range(1, int(request.GET["rows"]) + 1)
    chunks = [Product.objects.in_bulk(ids[at : at + 100]) for at in range(0, len(ids), 100)]
    return chunks[0][1].name


@view
def fallback(request):
    try:
        return query("SELECT 1 / 0")
    except DataError:
        return "try again later"


@view
def unknown(request):
    return Visit.objects.exists() and first().get().name


@view
def copy(request):
    statement = "COPY (SELECT name FROM shop_product WHERE id = 1) TO STDOUT"
    debug = CaptureQueriesContext(connection) if "debug" in request.GET else nullcontext()
    with debug, connection.cursor() as cursor:
        if not is_psycopg3:
            return cursor.copy_expert(statement, io.StringIO())
        with cursor.copy(statement) as rows:
            return list(rows)


@view
def fragment(request):
    text = "{% load cache %}{% cache 600 name %}{{ it.name }}{% endcache %}"
    return render(request, text, it=first().get)


@view
def rename(request):
    if "raw" in request.GET:
        query("UPDATE shop_product SET name = %s WHERE id = 1", [request.GET["name"]])
    else:
        first().update(name=request.GET["name"])


@view
def visit(request):
    with transaction.atomic():
        Visit.objects.create()


@view
def migrate(request):
    call_command("migrate", run_syncdb=True, verbosity=0)


@view
def sign_in(request):
    auth.login(request, User.objects.get_or_create(username="ada")[0])


@view
def who(request):
    return request.user


@view
def cart(request):
    """Its session is named by a header."""
    request.session = SessionStore(request.headers.get("X-Session"))
    return request.session.session_key


@view
def form(request):
    return render(request, "{% csrf_token %}")


@view
def secret(request):
    return request.META.get("CSRF_COOKIE")


@view
def notes(request):
    if request.method == "POST":
        return messages.info(request, "saved")
    return [str(it) for it in messages.get_messages(request)]


@view
def language(request):
    return get_language()


@view
def home(request):
    return request.build_absolute_uri("/")


@view
def office(request):
    return "welcome"


@view
def text(request):
    return request.GET.get("text", "ab") * int(request.GET.get("times", 1))


@view
def stream(request):
    return StreamingHttpResponse(iter("ab"))


@view
def clock(request):
    return time.time()


@view
def pid(request):
    return os.getpid()


def _normalized(request):
    """As a middleware might: tenant `a` is now called `b`, and `b` is `c`."""
    request.META["HTTP_X_TENANT"] = chr(ord(request.META["HTTP_X_TENANT"]) + 1)
    return chr(ord(request.META["HTTP_X_TENANT"]) - 1)


def _by_setting(request, setting, table):
    with connection.cursor() as cursor:  # the driver's, so that the SET is not seen
        cursor.cursor.execute(f"SET {setting} = {request.headers['X-Tenant']}")
    connection.close_at = 0  # no later request may get this connection
    return query(f"SELECT name FROM {table}")


def _by_alias(request):
    alias = {"a": "default", "b": "tenant"}[request.headers["X-Tenant"]]
    return Product.objects.using(alias).values_list("name", flat=True).get(id=3)


def _from_server(request):
    if hasattr(request, "scope"):
        return dict(request.scope["headers"])[b"x-tenant"].decode()
    return {**request.environ}["HTTP_X_TENANT"]


#: Each gives the tenant, which is in the header X-Tenant and in the cookie `tenant`.
TENANTS = {
    "header": lambda it: it.headers["x_tenant"],
    "meta": lambda it: it.META.get(None) or it.META.pop("HTTP_X_TENANT"),
    "cookie": lambda it: it.COOKIES.get("tenant"),
    "raw-cookie": lambda it: it.META["HTTP_COOKIE"][-1],
    "template": lambda it: render(it, "{{ it.headers.x_tenant }}", it=it),
    "normalized": _normalized,
    "all-headers": lambda it: dict(it.headers)["X-Tenant"],
    "headers-store": lambda it: it.headers._store["x-tenant"][1],
    "all-cookies": lambda it: "{tenant}".format(**it.COOKIES),
    "server": _from_server,
    "schema": lambda it: _by_setting(it, "search_path", "settings"),
    "policy": lambda it: _by_setting(it, "shop.tenant", "guarded"),
    "alias": _by_alias,
}


@view
def tenant(request):
    return TENANTS[request.GET["how"]](request)
