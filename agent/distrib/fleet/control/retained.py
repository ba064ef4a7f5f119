"""Which retained command is in force.

A command is retained as it is sent, so that no node that joins meanwhile misses it. It is then on
trial: if it fails everywhere, the command that it replaced returns.
"""

from collections.abc import Sequence

from distrib.errors import RegisterError, UsageError
from distrib.fleet.control.chains import read_chain
from distrib.fleet.control.facts import gather_some
from distrib.fleet.model.commands import Command
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import result_of
from distrib.fleet.model.requests import Request
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore
from distrib.fleet.store.retained import Retained, as_retained, slot
from distrib.registry.store import Message

_FAILURES = ("failed", "timeout", "rejected")
_RECENT_ROLLOUTS = 20


def retain_after_rollout(store: FleetStore, command_id: str) -> None:
    """Unless a newer command has taken its slot meanwhile."""
    while held := store.retained.held(command_id):
        replaced = store.retained.row(slot(held.command.handler, held.command.selector))
        old, new = as_retained(replaced), held.command
        if old and (old.command.due > new.due or stands_for(old, new, held.envelope.key)):
            return
        if store.retained.install(held, replaced):
            retire(store, replaced, new)
            return


def stands_for(retained: Retained, command: Command, key: str | None) -> bool:
    """A retry leaves the first command in its place, so that cancelling it withdraws no release.
    Only a retry with another key takes that place, since nodes may not trust the first's."""
    return retained.command.first_id == command.first_id and retained.envelope.key == key


def retire(store: FleetStore, replaced: Message | None, successor: Command) -> None:
    """Cancel a replaced command where it has not started, unless `successor` is its retry."""
    if not (old := as_retained(replaced)) or old.command.first_id == successor.first_id:
        return
    try:
        for record in _chain_of(store, old.command.id):
            store.messages.withdraw(record, "cancelled", f"replaced by {successor.id}")
    except RegisterError:
        pass  # at worst those nodes run both, in order


def fallback_for(store: FleetStore, replaced: Message | None) -> bytes | None:
    """The last good command. If the replaced one is still on trial, that is the one before it."""
    if not (old := as_retained(replaced)):
        return None
    earlier = store.retained.fallback(old.command.id)
    return (earlier if earlier and not _verdict(store, old.command.id) else old).message.body


def judge_trial(store: FleetStore, command_id: str) -> None:
    if not (fallback := store.retained.fallback(command_id)):
        return
    current = store.retained.in_slot_of(fallback.command)
    if current and current.command.id == command_id:
        if (stays := _verdict(store, command_id)) is None:
            return
        if not stays and not store.retained.install(fallback, current.message):
            return  # a retry may have been sent just now
    store.retained.end_trial(command_id)


def _verdict(store: FleetStore, command_id: str) -> bool | None:
    """Whether it stays. None until it has succeeded somewhere, or failed on all that can answer."""
    chain = _chain_of(store, command_id)
    if not chain or any(store.results.succeeded(it.command.id, limit=1) for it in chain):
        return True
    results: list[Result] = []
    for record in chain:
        facts = gather_some(store, record, record.targets)
        results += (result_of(target, facts) for target in record.targets)
    if any(it.awaited or it.status in ("ok", "running") for it in results):
        return None
    if any(it.status in _FAILURES for it in results):
        return False
    return None if any(it.pending for it in results) else True


def _chain_of(store: FleetStore, command_id: str) -> list[Record]:
    return read_chain(store, record) if (record := store.broadcasts.find(command_id)) else []


def check_not_narrowed(store: FleetStore, request: Request, targets: Sequence[Instance]) -> None:
    """Retaining for a few named nodes, as after a failure there, does nothing for later nodes."""
    if not request.selector.names_only:
        return
    stopped = map(store.broadcasts.find, store.rollouts.recently_stopped(_RECENT_ROLLOUTS))
    for wider in (it.command for it in (*store.retained.all(), *stopped) if it):
        if (
            wider.retain
            and wider.handler == request.handler
            and not wider.selector.names_only
            and any(wider.selector.selects(it.id, it.registration) for it in targets)
        ):
            options = wider.selector.as_options()[:300] or "and no --to"
            raise UsageError(
                f"{wider.handler} was retained for a wider group, as {wider.id}, and this would "
                "not change what new nodes run. To run it on these nodes alone, leave out "
                f"--retain. For new nodes too, send it with --retain {options}."
                " Nothing was sent"
            )
