"""What a form would send, and to which nodes, as the fleet is now."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

from distrib.connector.ui.form import WHOLE, Form
from distrib.connector.ui.form_arguments import (
    HandlerSignature,
    check_arguments,
    read_arguments,
    read_signatures,
)
from distrib.connector.ui.form_options import explain_no_match, read_options, read_selector
from distrib.errors import UsageError
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.requests import (
    Audience,
    BroadcastOptions,
    OptionError,
    Request,
    make_request,
    pick_audience,
    purge_request,
)
from distrib.fleet.model.scopes import make_scope
from distrib.fleet.model.selector import Selector
from distrib.fleet.send.release_checks import can_roll_back, check_release
from distrib.fleet.store import FleetStore

#: For each `OptionError`, the form's words.
_UNSUITED = {
    "batch": "this command takes a node out of its load balancer: give a wave size, such as 25%",
    "retain": (
        "this command is retained for a wider group, so new nodes would not run this one. "
        "Untick this to run it on the named nodes alone, or send it to the whole group"
    ),
    "rollback": "these nodes have no earlier release to go back to: untick this",
}


class Review:
    """It reads the nodes at most once, and only if it needs them."""

    def __init__(self, store: FleetStore, command: str, given: Mapping[str, str]) -> None:
        self._store, self.command, self.form = store, command, Form(given)

    @cached_property
    def _known(self) -> list[Instance]:
        return self._store.instances.all()

    @cached_property
    def _present(self) -> list[Instance]:
        return [it for it in self._known if not it.is_gone]

    @cached_property
    def _selector(self) -> Selector | None:
        return read_selector(self.form, self._known)

    @cached_property
    def _targets(self) -> list[Instance]:
        if not self._selector:
            return []
        matches = self._selector.matcher()
        return [it for it in self._present if matches(it.id, it.registration)]

    @cached_property
    def signatures(self) -> list[HandlerSignature]:
        """The targets', or the whole fleet's while there is no target."""
        return read_signatures(self._store, self.command, self._targets or self._present)

    @property
    def can_roll_back(self) -> bool:
        selector = self._selector or Selector()
        return can_roll_back(self._store, self.command, selector, self._targets)

    def as_command(self) -> tuple[Request, Audience] | None:
        """None if the form has errors."""
        args = read_arguments(self.form)
        if self._targets:
            check_arguments(self.form, args, self.signatures)
        return self._checked(partial(make_request, self.command, args))

    def as_purge(self) -> tuple[Request, Audience] | None:
        """None if the form has errors."""
        form = self.form
        tags, urls = form.lines("tags"), form.lines("urls")
        if not (tags or urls):
            form.refuse("tags", "give at least one tag or URL")
        if tags:
            with form.checking("tags"):
                make_scope(tags, None)
        if urls:
            with form.checking("urls"):
                make_scope(None, urls)
        return self._checked(lambda options: purge_request(make_scope(tags, urls), options))

    def why_no_match(self) -> str:
        """For a retained command, which may be sent all the same."""
        explain_no_match(scratch := Form({}), self._selector or Selector(), self._present)
        return " ".join(it.text for it in scratch.errors.values())

    def _checked(
        self, make: Callable[[BroadcastOptions], Request]
    ) -> tuple[Request, Audience] | None:
        form, options = self.form, read_options(self.form)
        if self._selector and not self._targets and not options["retain"]:
            explain_no_match(form, self._selector, self._present)
        if form.errors:
            return None
        try:
            audience = pick_audience(request := make(options), self._known)
            check_release(self._store, request, audience.targets)
        except OptionError as error:
            form.refuse(error.option, _UNSUITED[error.option])
        except UsageError as error:  # such as a limit on the whole
            form.refuse(WHOLE, str(error))
        else:
            return request, audience
        return None
