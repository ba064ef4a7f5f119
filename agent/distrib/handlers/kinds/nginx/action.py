"""`nginx`: removes responses from a `proxy_cache` or `fastcgi_cache`, by URL, by tag or all."""

import time
from functools import lru_cache
from pathlib import Path

from msgspec import field

from distrib.common.text import counted
from distrib.config.settings import Duration
from distrib.fleet.model.scopes import EVERYTHING
from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.folders.protocol import HelperReply, Request
from distrib.handlers.kinds.caches.repeating import Repeater
from distrib.handlers.runtime.helper import Helper, ask_once, route_to

from .config import configured_form
from .keys import KeyForm, follows_rewrites, judge

#: nginx's config is read at most this often, in seconds.
_CONFIG_AGE = 5


class Nginx(Action, dict=True):
    folders: list[Path] = field(name="nginx")
    config: Path = Path("/etc/nginx/nginx.conf")
    key: str | None = None
    again_after: Duration = 3
    missing_ok: bool = False

    stops_itself = True

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError('nginx is empty: write nginx = "/var/cache/nginx/pages"')
        if self.key is not None and "$" not in self.key:
            raise ValueError('key must be that of nginx\'s config, such as "$host$request_uri"')
        self._caches = list(map(self._new_cache, self.folders))

    def start(self, context: Context) -> None:
        for folder, helper, repeater in self._caches:
            repeater.start(context)
            helper.begin(self._request("index_pages", folder), route_to(folder, context.account))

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
        output = "; ".join([f"removed {counted(removed, 'response')}", *dict.fromkeys(notes)])
        return Outcome("failed" if problems else "ok", output, error="; ".join(problems) or None)

    def check(self, context: Context) -> list[str]:
        job, problems = Job.for_check(context), list[str]()
        for folder in self.folders:
            request, route = self._request("check_pages", folder), route_to(folder, context.account)
            reply = ask_once(request, route, f"purge {folder}", job.deadline.has_passed)
            problems += reply.problems
            if why := self._form(folder)[1]:
                problems.append(why)
        return problems

    def _new_cache(self, folder: Path) -> tuple[Path, Helper, Repeater]:
        """The helper is a process even for the agent's own folder, since it keeps the index."""
        helper = Helper(f"purge {folder}")

        def purge_again(job: Job) -> str | None:
            return "; ".join(self._purge(folder, helper, job).problems)

        return folder, helper, Repeater(purge_again, self.again_after, str(folder))

    def _purge(self, folder: Path, helper: Helper, job: Job) -> HelperReply:
        scope = job.scope or EVERYTHING
        form, why = self._form(folder) if scope.urls else ("exact", None)
        request = self._request("purge_pages", folder, tags=scope.tags, urls=scope.urls, form=form)
        reply = helper.ask(request, route_to(folder, job.context.account), job.deadline.has_passed)
        return reply._replace(notes=[why, *reply.notes]) if why else reply

    def _request(self, verb: str, folder: Path, **more: object) -> Request:
        return {"verb": verb, "folder": str(folder), "missing_ok": self.missing_ok, **more}

    def _form(self, folder: Path) -> tuple[KeyForm, str | None]:
        """Also why a URL must clear the whole cache, if it must."""
        if self.key and not follows_rewrites(self.key):
            form: KeyForm | None = judge(self.key)
        else:
            form = _recent_form(self.config, folder, time.monotonic() // _CONFIG_AGE)
        if form in ("exact", "loose"):
            return form, None
        why = "its keys may not hold the URL that was asked for: use $scheme$host$request_uri"
        if form is None:
            why = f"{self.config} is unreadable or does not use it: set config or key"
        return "opaque", f"a URL clears all of {folder}, since {why}"


@lru_cache(maxsize=64)
def _recent_form(config: Path, folder: Path, period: float) -> KeyForm | None:
    return configured_form(config, folder)
