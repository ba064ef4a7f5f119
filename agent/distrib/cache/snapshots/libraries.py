"""Starts to watch SQLAlchemy, Django and Starlette once the application has loaded them."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

#: By module of theirs, the one of ours that starts to watch it when it is imported.
_WATCHERS = {
    "sqlalchemy": "sqlalchemy_connections",
    "sqlalchemy.orm": "sqlalchemy_sessions",
    "starlette.applications": "starlette_requests",
    "django.core.signals": "django_requests",
    "django.db.backends.base.base": "django_connections",
}


_followers: dict[str, list[str]] = {}


@cache
def watch_libraries() -> None:
    sys.meta_path.insert(0, _AfterImport())
    for theirs, ours in _WATCHERS.items():
        import_after(theirs, f"{__package__}.{ours}")


def import_after(theirs: str, ours: str) -> None:
    """Now if their module is loaded, or else when it is. Call `watch_libraries` first."""
    _followers.setdefault(theirs, []).append(ours)
    if sys.modules.get(theirs):
        import_module(ours)


class _AfterImport:
    """Leaves the finding and loading to the others, and only adds a call at the end."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _followers or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_watch(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:  # an archive has one loader for all its modules
                    for ours in _followers[name]:
                        import_module(ours)

            spec.loader.exec_module = load_and_watch  # type: ignore[method-assign]
        return spec


def before(owner: type, method: str, action: Callable[..., object]) -> None:
    """Calls `action` with the arguments of each call of the method, for want of an event."""
    original = getattr(owner, method)

    @wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def after(owner: type, method: str, action: Callable[[Any, bool], object]) -> None:
    """Calls `action` with the instance, and with whether the method has returned or raised."""
    original = getattr(owner, method)

    @wraps(original)
    def watched(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(self, *args, **kwargs)
        except BaseException:
            action(self, False)
            raise
        action(self, True)
        return result

    setattr(owner, method, watched)


def existing(kind: type) -> list[Any]:
    """The instances from before the watch began. Nothing is known of what they have done."""
    kinds = [kind]
    for it in kinds:
        kinds += it.__subclasses__()
    return [it for it in gc.get_referrers(*kinds) if issubclass(type(it), kind)]


def process_start() -> float:
    """No later than the start of anything in this process."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0
    return ticks / os.sysconf("SC_CLK_TCK")
