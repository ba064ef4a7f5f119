"""A `{% cache %}` fragment hides its queries, so what is made from it lives no longer than it."""

from contextlib import suppress
from typing import Any

from django.template import VariableDoesNotExist
from django.templatetags.cache import CacheNode

from distrib.cache.basis import Basis
from distrib.cache.layout import now
from distrib.cache.snapshots.libraries import before
from distrib.cache.trails import pass_on
from distrib.tracking.queries.reading import current_reading


def _pass_on_timeout(node: Any, context: Any) -> None:
    with suppress(VariableDoesNotExist, TypeError, ValueError):  # it has none, or Django will raise
        if current_reading() and (timeout := int(node.expire_time_var.resolve(context))) > 0:
            pass_on(Basis(expires=now() + timeout))


before(CacheNode, "render", _pass_on_timeout)
