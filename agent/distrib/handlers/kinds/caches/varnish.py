"""`varnish`: bans objects by URL, by tag or all, through config/examples/varnish.vcl."""

from http import HTTPStatus

from msgspec.structs import replace

from distrib.common.text import counted
from distrib.config.settings import Duration
from distrib.errors import UsageError
from distrib.fleet.model.scopes import EVERYTHING
from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.kinds.caches.repeating import Repeater
from distrib.handlers.kinds.caches.varnish_bans import BAN_EVERYTHING, scoped_bans
from distrib.handlers.kinds.http_request import RequestTemplate
from distrib.handlers.runtime.deadline import Deadline

#: Each cached object is tested against each ban, so past this many one for everything is cheaper.
_MOST_BANS = 64
_CONFIRMATION = "distrib: ok"
_OLD_VCL = "has an older varnish.vcl, so each purge bans everything: load the current one"


class Varnish(Action, dict=True):
    varnish: str
    #: Later than an nginx step's, or Varnish could refill from what nginx still holds.
    again_after: Duration = 4

    stops_itself = True

    def __post_init__(self) -> None:
        try:
            self._request = RequestTemplate(self.varnish, "DISTRIB").fill({}, {})
        except (ValueError, KeyError, UsageError):
            raise ValueError('varnish must be a URL, such as "http://127.0.0.1:6091"') from None
        name = f"Varnish at {self._request.address}"
        self._repeater = Repeater(lambda job: self._ban(job).error, self.again_after, name)

    def start(self, context: Context) -> None:
        self._repeater.start(context)

    def stop(self, context: Context) -> None:
        self._repeater.stop(context)

    @property
    def works_after_result(self) -> bool:
        return self.again_after > 0

    def run(self, job: Job) -> Outcome:
        outcome = self._ban(job)
        if outcome.status == "ok":
            self._repeater.add(job)
        return outcome

    def check(self, context: Context) -> list[str]:
        """Without a ban, the VCL only confirms that it is there."""
        outcome = self._send({}, Job.for_check(context).deadline)
        problem = outcome.error or outcome.output
        return [problem] if problem else []

    def _ban(self, job: Job) -> Outcome:
        scope = job.scope or EVERYTHING
        bans, output = [BAN_EVERYTHING], "banned everything"
        if not scope.is_everything:
            if len(scoped := list(scoped_bans(scope))) <= _MOST_BANS:
                bans = scoped
                names = counted(len(scope.tags), "tag"), counted(len(scope.urls), "URL")
                output = f"banned {' and '.join(it for it in names if not it.startswith('0'))}"
            else:
                output += ": the purge is too large to ban piece by piece"
        for ban in bans:
            if (outcome := self._send({"Distrib-Ban": ban}, job.deadline)).status != "ok":
                return outcome
            if outcome.output:  # an older VCL may have stored too few of an object's tags and URLs
                whole = self._send({"Distrib-Ban": BAN_EVERYTHING}, job.deadline)
                if whole.status != "ok":
                    return whole
                return Outcome(output=f"banned everything; {outcome.output}")
        return Outcome(output=output)

    def _send(self, headers: dict[str, str], deadline: Deadline) -> Outcome:
        """It has output only if an older VCL confirmed, which does so with a 200."""
        from distrib.handlers.kinds.http_exchange import Exchange

        request = self._request._replace(headers=self._request.headers | headers)
        exchange = Exchange(request, None, deadline)
        outcome, place = exchange.run(), f"Varnish at {request.address}"
        if outcome.status in ("timeout", "cancelled"):
            return replace(outcome, output="")
        if exchange.status is None:
            error = f"{outcome.error}: start Varnish, or correct varnish"
        elif outcome.output == _CONFIRMATION:
            is_current = exchange.status == HTTPStatus.ACCEPTED
            return Outcome(output="" if is_current else f"{place} {_OLD_VCL}")
        elif outcome.output.startswith("distrib: "):
            error = f"{place} refused: {outcome.output.removeprefix('distrib: ')}"
        else:  # even a 200 is no proof: Varnish passes a method that it does not know to the site
            error = (
                f"{place} did not confirm (status {exchange.status}): "
                "put distrib's varnish.vcl at the top of its VCL, and reload it"
            )
        return Outcome("failed", error=error)
