"""Which retained command is in force.

A command is retained as it is sent, so that no node that joins meanwhile misses it. It is then on
trial: if it fails everywhere, the command that it replaced returns.
"""

from collections.abc import Sequence

from distrib.errors import RegisterError, UsageError
from distrib.fleet.control.facts import gather_some
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.reports import result_of
from distrib.fleet.model.requests import Request
from distrib.fleet.store import FleetStore
from distrib.fleet.store.retained import as_retained, slot
from distrib.registry.store import Message

_FAILURES = ("failed", "timeout", "rejected")
_RECENT_ROLLOUTS = 20


def retain_after_rollout(store: FleetStore, command_id: str) -> None:
    """Unless a newer command has taken its slot meanwhile."""
    while held := store.retained.held(command_id):
        replaced = store.retained.row(slot(held.command.handler, held.command.selector))
        if (old := as_retained(replaced)) and old.command.due >= held.command.due:
            return
        if store.retained.install(held, replaced):
            retire(store, replaced, command_id)
            return


def retire(store: FleetStore, replaced: Message | None, successor: str) -> None:
    """Cancel a replaced command where it has not started."""
    try:
        if (old := as_retained(replaced)) and (record := store.broadcasts.find(old.command.id)):
            store.messages.withdraw(record, "cancelled", f"replaced by {successor}")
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
        if not stays:
            store.retained.install(fallback, current.message)
    store.retained.end_trial(command_id)


def _verdict(store: FleetStore, command_id: str) -> bool | None:
    """Whether it stays. None until it has succeeded somewhere, or failed on all that can answer."""
    record = store.broadcasts.find(command_id)
    if not record or store.results.succeeded(command_id, limit=1):
        return True
    facts = gather_some(store, record, record.targets)
    results = [result_of(target, facts) for target in record.targets]
    if any(it.awaited or it.status in ("ok", "running") for it in results):
        return None
    if any(it.status in _FAILURES for it in results):
        return False
    return None if any(it.pending for it in results) else True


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
