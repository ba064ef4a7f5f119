"""`nginx`: removes responses from a `proxy_cache` or `fastcgi_cache`, by URL, by tag or all."""

import time
from functools import lru_cache
from pathlib import Path

from msgspec import field

from distrib.common.grammar import words
from distrib.common.text import counted
from distrib.config.settings import Duration
from distrib.fleet.model.scopes import EVERYTHING
from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.folders.protocol import HelperReply, Request
from distrib.handlers.kinds.caches.repeating import Repeater
from distrib.handlers.runtime.helper import Helper, ask_once, route_to

from .config import CacheConfig, read_config
from .held_errors import HeldError
from .keys import Verdict, follows_rewrites, judge

#: nginx's config is read at most this often, in seconds.
_CONFIG_AGE = 5
_REMOVES = {
    "loose": "removes all that starts with its path from",
    "buried": "removes all that has its path in the key from",
    "opaque": "clears all of",
}


class Nginx(Action, dict=True):
    folders: list[Path] = field(name="nginx")
    config: Path = Path("/etc/nginx/nginx.conf")
    key: str | None = None
    again_after: Duration = 3
    missing_ok: bool = False
    held_errors_ok: bool = False

    stops_itself = True

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError('nginx is empty: write nginx = "/var/cache/nginx/pages"')
        if self.key is not None and "$" not in self.key:
            raise ValueError('key must be that of nginx\'s config, such as "$host$request_uri"')
        self._caches = list(map(self._new_cache, self.folders))

    def start(self, context: Context) -> None:
        for folder, helper, repeater in self._caches:
            helper.begin(self._request("index_pages", folder), route_to(folder, context.account))
            repeater.start(context)  # last, since a repeat that is due asks the helper at once

    def stop(self, context: Context) -> None:
        # New ones, since a queued command may start it again while the old still have repeats.
        old, self._caches = self._caches, list(map(self._new_cache, self.folders))
        for _, helper, repeater in old:
            repeater.stop(context, then=helper.close)

    @property
    def works_after_result(self) -> bool:
        return self.again_after > 0

    def run(self, job: Job) -> Outcome:
        problems, notes, removed = list[str](), list[str](), 0
        for folder, helper, repeater in self._caches:
            reply = self._purge(folder, helper, job)
            if reply.problems and job.stopped:
                return job.deadline.verdict()
            repeater.add(job, had_pages=reply.removed > 0)
            problems += reply.problems
            notes += reply.notes
            removed += reply.removed
            for error in self._config(folder).held_errors:
                # A node must be able to join, and trying the clear again would not help.
                is_failure = not (error.is_brief_outage or job.is_join)
                (problems if is_failure else notes).append(_why_stale(folder, error))
        output = "; ".join([f"removed {counted(removed, 'response')}", *dict.fromkeys(notes)])
        return Outcome("failed" if problems else "ok", output, error="; ".join(problems) or None)

    def check(self, context: Context) -> list[str]:
        job, problems = Job.for_check(context), list[str]()
        for folder in self.folders:
            request, route = self._request("check_pages", folder), route_to(folder, context.account)
            reply = ask_once(request, route, f"purge {folder}", job.deadline.has_passed)
            problems += reply.problems
            config = self._config(folder)
            if config.key.form in ("buried", "opaque"):
                problems.append(_why_wider(folder, config.key))
            if computed := sorted(it for it in config.added_tags if "$" in it):
                problems.append(_why_all(folder, computed[0]))
            problems += [_why_stale(folder, it) for it in config.held_errors]
        return problems

    def _new_cache(self, folder: Path) -> tuple[Path, Helper, Repeater]:
        """The helper is a process even for the agent's own folder, since it keeps the index."""
        helper = Helper(f"purge {folder}")

        def purge_again(job: Job) -> str | None:
            return "; ".join(self._purge(folder, helper, job).problems)

        return folder, helper, Repeater(purge_again, self.again_after, str(folder))

    def _purge(self, folder: Path, helper: Helper, job: Job) -> HelperReply:
        scope, notes = job.scope or EVERYTHING, []
        key, added_tags, _ = self._config(folder)
        purged = words(" ".join(scope.tags))
        if unseen := sorted(it for it in added_tags if purged and ("$" in it or it in purged)):
            scope, notes = EVERYTHING, [_why_all(folder, unseen[0])]
        elif scope.urls and key.form != "exact":
            notes = [_why_wider(folder, key)]
        request = self._request(
            "purge_pages", folder, tags=scope.tags, urls=scope.urls, form=key.form
        )
        reply = helper.ask(request, route_to(folder, job.context.account), job.deadline.has_passed)
        return reply._replace(notes=[*notes, *reply.notes])

    def _request(self, verb: str, folder: Path, **more: object) -> Request:
        return {"verb": verb, "folder": str(folder), "missing_ok": self.missing_ok, **more}

    def _config(self, folder: Path) -> CacheConfig:
        config = _recent_config(self.config, folder, time.monotonic() // _CONFIG_AGE)
        if config is None:
            why = f"{self.config} is unreadable or does not use it: set config or key"
            config = CacheConfig(Verdict("opaque", why))
        if self.key and not follows_rewrites(self.key):
            config = config._replace(key=judge(self.key))
        return config._replace(held_errors=()) if self.held_errors_ok else config


def _why_wider(folder: Path, key: Verdict) -> str:
    exact = "the key $scheme$host$request_uri is exact"
    return f"a URL {_REMOVES[key.form]} {folder}, since {key.why} ({exact})"


def _why_all(folder: Path, tag: str) -> str:
    return f"a tag clears all of {folder}, since nginx adds {tag} itself: let the site send it"


def _why_stale(folder: Path, error: HeldError) -> str:
    held = f"nginx can keep a {error.status} for {folder} in memory, where no purge reaches it"
    return f"{held}: {error.fix} (or accept that with held_errors_ok = true)"


@lru_cache(maxsize=64)
def _recent_config(config: Path, folder: Path, period: float) -> CacheConfig | None:
    return read_config(config, folder)
