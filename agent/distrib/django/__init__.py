"""For Django: a cache backend that the fleet keeps fresh, and purges in Django's transactions."""

from importlib import import_module
from typing import Any

from distrib.cache.snapshots.libraries import watch_libraries
from distrib.django import checks  # noqa: F401  (it registers them)
from distrib.django.backend import CacheBackend
from distrib.django.purging import purge

__all__ = ["CacheBackend", "purge"]

watch_libraries()  # now, since Django makes a backend only when it is first used


def __getattr__(name: str) -> Any:
    if name != "PageCacheMiddleware":
        raise AttributeError(f"module 'distrib.django' has no attribute {name!r}")
    return import_module("distrib.tracking.pages.middleware").PageCacheMiddleware
