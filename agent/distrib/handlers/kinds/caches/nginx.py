"""`nginx`: removes responses from a `proxy_cache` or `fastcgi_cache`, by URL, by tag or all."""

import time
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from msgspec import field

from distrib.common.text import counted
from distrib.config.settings import Duration
from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.folders.pages.matching import KeyForm
from distrib.handlers.folders.pages.purging import PagePurge
from distrib.handlers.kinds.caches.nginx_config import configured_form
from distrib.handlers.kinds.caches.nginx_helper import Helper
from distrib.handlers.kinds.caches.nginx_keys import follows_rewrites, judge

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
        self._helpers = {folder: Helper(folder) for folder in self.folders}

    def start(self, context: Context) -> None:
        for folder, helper in self._helpers.items():
            helper.begin(PagePurge("index", str(folder), self.missing_ok), context)

    def stop(self, context: Context) -> None:
        for helper in self._helpers.values():
            helper.leave(context.host, self.again_after)

    @property
    def works_after_result(self) -> bool:
        return self.again_after > 0

    def run(self, job: Job) -> Outcome:
        tags, urls = (job.scope.tags, job.scope.urls) if job.scope else ((), ())
        replies, notes = [], []
        for folder, helper in self._helpers.items():
            form, why = self._form(folder) if urls else ("exact", None)
            notes += [why] if why else []
            asked = str(folder), self.missing_ok, form, self.again_after, tags, urls, job.is_join
            replies.append(helper.ask(PagePurge("purge", *asked), job))
        problems = [problem for reply in replies for problem in reply.problems]
        if problems and job.stopped:
            return job.deadline.verdict()
        removed = counted(sum(reply.removed for reply in replies), "response")
        notes += [note for reply in replies for note in reply.notes]
        output = "; ".join([f"removed {removed}", *dict.fromkeys(notes)])
        return Outcome("failed" if problems else "ok", output, error="; ".join(problems) or None)

    def check(self, context: Context) -> list[str]:
        job, problems = Job.for_check(context), list[str]()
        for folder in self.folders:
            with closing(Helper(folder)) as helper:
                problems += helper.ask(
                    PagePurge("check", str(folder), self.missing_ok), job
                ).problems
            if why := self._form(folder)[1]:
                problems.append(why)
        return problems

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
