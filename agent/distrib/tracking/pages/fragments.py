"""A tracked page renders its `{% cache %}` fragments anew, since a cached one hides its queries."""

from functools import wraps
from typing import Any

from django.templatetags.cache import CacheNode

from distrib.tracking.queries.reading import current_reading

_render = CacheNode.render


@wraps(_render)
def _render_tracked(node: Any, context: Any) -> Any:
    return node.nodelist.render(context) if current_reading() else _render(node, context)


CacheNode.render = _render_tracked
