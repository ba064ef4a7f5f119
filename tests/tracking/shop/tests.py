"""The site's own tests, for Django's runner. They have no agent."""

import asyncio

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.handlers.wsgi import WSGIHandler
from django.test import TestCase

from distrib.tracking.pages.rules import against_request
from shop.models import Maker, Product


class Pages(TestCase):
    def test_each_request_makes_its_queries_and_no_more(self):
        Product.objects.create(id=1, name="Rye", maker=Maker.objects.create(name="Ada"))
        for _ in range(2):
            with self.assertNumQueries(2), self.assertNoLogs("distrib"):
                self.assertContains(self.client.get("/products/1"), "Rye by Ada")

    def test_wrong_settings_are_named(self):
        ours, *others = settings.MIDDLEWARE
        for name, value, cause in [
            ("MIDDLEWARE", [*others, ours], "first in MIDDLEWARE.*SecurityMiddleware"),
            ("MIDDLEWARE", [ours, *others, ours], "only there"),
            ("DISTRIB_PAGES", {"MAX_SIZE": 1}, "any of MAX_BYTES, TTL"),
            ("DISTRIB_PAGES", None, "is a dict"),
            ("DISTRIB_PAGES", {"MAX_BYTES": "32MB"}, "MAX_BYTES is a number of bytes, not '32MB'"),
            ("DISTRIB_PAGES", {"TTL": "soon"}, "TTL: 'soon' is not a duration"),
            ("DISTRIB_PAGES", {"TTL": None}, "TTL: None is not a duration"),
            ("DISTRIB_PAGES", {"PATH": 1}, "PATH names a memory file"),
        ]:
            with (
                self.settings(**{name: value}),
                self.assertRaisesRegex(ImproperlyConfigured, cause),
            ):
                WSGIHandler()

    async def test_a_body_that_no_header_announces_is_noticed_and_left_whole(self):
        """As over HTTP/2."""
        (received := asyncio.Queue()).put_nowait({"type": "http.request", "body": b"secret"})
        with await ASGIHandler().read_body(received.get) as body:
            request = ASGIRequest({"method": "GET", "path": "/"}, body)
            self.assertEqual(against_request(request), "the request has a body")
            self.assertEqual(request.body, b"secret")
