"""`http`: one request, repeated for a while if its answer is not the expected one."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from distrib.common.backoff import backoff
from distrib.config.settings import Table
from distrib.errors import ConfigError
from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.kinds.http_request import RequestTemplate

_WRONG_PATH = 'status 404, and the / in {0} was sent as %2F: set args.{0}.type = "path" to keep it'


class Http(Action, dict=True):
    http: Any

    stops_itself = True

    def __post_init__(self) -> None:
        keys = {"url": self.http} if isinstance(self.http, str) else self.http
        if not isinstance(keys, dict):
            raise ValueError('http must be a URL, or a table such as { url = "http://HOST/path" }')
        try:
            self._template = Table(keys, Path(), ("http",)).parse(RequestTemplate)
        except ConfigError as error:
            raise ValueError(error) from None  # the caller adds the file and the handler

    def templates(self) -> Iterable[str]:
        return self._template.templates()

    def vet(self, texts: Mapping[str, str], free: frozenset[str]) -> None:
        self._template.vet(texts, free)

    def run(self, job: Job) -> Outcome:
        from distrib.handlers.kinds.http_exchange import Exchange

        request = self._template.fill(job.texts, job.args, job.notice and job.notice.json)
        suspects = self._template.encoded_slashes(job.texts)
        give_up_at, failures = time.monotonic() + self._template.retry_for, 0
        while True:
            exchange = Exchange(request, self._template.expect_status, job.deadline)
            outcome = exchange.run()
            outcome = replace(outcome, output=request.redact(outcome.output))
            if suspects and exchange.status == 404:  # even if expected: the page may be cached
                outcome = replace(outcome, status="failed", error=_WRONG_PATH.format(suspects[0]))
            left = give_up_at - time.monotonic()
            if outcome.status != "failed" or left <= 0:
                return outcome
            if not job.sleep(min(backoff(failures, first=0.1, longest=1), left)):
                return job.deadline.verdict(outcome, f"; last try: {outcome.error}")
            failures += 1

    def check(self, context: Context) -> list[str]:
        from distrib.handlers.kinds.http_exchange import check_address

        # With retry_for, the server is expected to be down at times.
        if self._template.host_arguments() or self._template.retry_for:
            return []
        return check_address(self._template.address({}))
