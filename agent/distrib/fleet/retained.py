"""Retained commands: the newest for each handler and selector, which later nodes must run."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace

from distrib.errors import UsageError
from distrib.fleet import commands, topics
from distrib.fleet.commands import Command, Envelope
from distrib.fleet.selector import Selector
from distrib.fleet.signing import Signer
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import FOREVER, Message


def retained_key(handler: str, selector: Selector) -> str:
    return f"{handler}:{sha256(msgspec.json.encode(selector)).hexdigest()[:16]}"


def seal_retained(command: Command, signer: Signer | None) -> bytes:
    """Signed apart, so that neither form can pass for the other."""
    return commands.seal(replace(command, kind="retained", expires=FOREVER), signer)


def get_retained(store: SqlStore, key: str) -> Message | None:
    return store.get(topics.RETAINED, key, commands.ENVELOPE_BYTES)


def open_retained(message: Message | None) -> tuple[Envelope, Command] | None:
    """None if it is no retained command."""
    try:
        envelope = commands.unseal(message.body if message else None)
        if isinstance(envelope, str):
            return None
        command = commands.read_command(envelope)
    except UsageError:
        return None
    return (envelope, command) if command.kind == "retained" else None
