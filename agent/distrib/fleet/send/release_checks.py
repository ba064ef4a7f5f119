"""Refuses a release that would not do what its sender expects."""

from collections.abc import Collection, Iterator, Sequence

from distrib.errors import UsageError
from distrib.fleet.model.commands import Command
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.requests import OptionError, Request
from distrib.fleet.model.selector import Selector
from distrib.fleet.store import FleetStore


def check_release(store: FleetStore, request: Request, targets: Sequence[Instance]) -> None:
    if request.retain and not request.retry and request.selector.names_only:
        _check_not_narrowed(store, request, targets)
    if request.rollback and not can_roll_back(store, request.handler, request.selector, targets):
        raise OptionError(
            f"no earlier {request.handler} is retained for these nodes, so there is nothing to "
            "roll back to: leave out --rollback this once. Nothing was sent",
            "rollback",
        )


def can_roll_back(
    store: FleetStore, handler: str, selector: Selector, targets: Sequence[Instance]
) -> bool:
    return any(
        it.command.handler == handler
        and (it.command.selector == selector or _reaches(it.command, targets))
        for it in store.retained.all()
    )


def _check_not_narrowed(store: FleetStore, request: Request, targets: Sequence[Instance]) -> None:
    """Retaining for a few named nodes, as after a failure there, does nothing for later nodes."""
    for wider in _releases(store, request.handler, targets):
        if not wider.selector.names_only:
            options = wider.selector.as_options()[:300] or "and no --to"
            raise OptionError(
                f"{wider.handler} was retained for a wider group, as {wider.id}, and this would "
                "not change what new nodes run. To run it on these nodes alone, leave out "
                f"--retain. For new nodes too, send it with --retain {options}."
                " Nothing was sent",
                "retain",
            )


def check_not_superseded(store: FleetStore, command: Command, targets: Sequence[str]) -> None:
    """A retry is the newest command on its nodes, so it would put an old release over a new one."""
    nodes = store.instances.find(targets).values()
    for newer in _releases(store, command.handler, nodes, rolling_too=True):
        if newer.release_due > command.release_due and newer.first_id != command.first_id:
            raise UsageError(
                f"a newer {command.handler}, {newer.id}, has taken its place. Nothing was sent"
            )


def _releases(
    store: FleetStore, handler: str, nodes: Collection[Instance], rolling_too: bool = False
) -> Iterator[Command]:
    """Those for any of the nodes that are retained, or have lately stopped."""
    ids = store.rollouts.recently_stopped()
    ids += store.rollouts.unfinished() if rolling_too else ()
    for it in (*store.retained.all(), *map(store.broadcasts.find, ids)):
        if (
            it
            and it.command.retain
            and it.command.handler == handler
            and _reaches(it.command, nodes)
        ):
            yield it.command


def _reaches(command: Command, nodes: Collection[Instance]) -> bool:
    matches = command.selector.matcher()
    return any(matches(it.id, it.registration) for it in nodes)
