"""The arguments that a command's targets declare, checked with the code that the nodes use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from distrib.common.text import did_you_mean, grouped
from distrib.connector.ui.form import Form
from distrib.errors import UsageError
from distrib.fleet.model.instances import ArgumentFacts, Instance
from distrib.fleet.store import FleetStore
from distrib.handlers.arguments import Argument, as_declared

_PREFIX = "arg."
#: The field for arguments that have none of their own.
_OTHERS = "args"


class HandlerSignature(NamedTuple):
    """What the handler takes on some nodes."""

    facts: Mapping[str, ArgumentFacts]
    arguments: Mapping[str, Argument]
    is_open: bool
    nodes: list[str]


def read_signatures(
    store: FleetStore, command: str, nodes: Sequence[Instance]
) -> list[HandlerSignature]:
    """The distinct ones, the most common first. An old agent publishes none."""
    by_config = grouped((it.registration.config, it.id) for it in nodes)
    found: dict[bytes, HandlerSignature] = {}
    for digest, catalog in store.audit.catalogs(list(by_config)).items():
        if (facts := catalog.arguments.get(command)) is None:
            continue
        is_open = command in catalog.open_ended
        if (key := msgspec.json.encode([facts, is_open], order="deterministic")) not in found:
            try:
                arguments = msgspec.convert(msgspec.to_builtins(facts), dict[str, Argument])
            except (msgspec.ValidationError, UsageError):  # such as a newer agent's type
                continue
            found[key] = HandlerSignature(facts, arguments, is_open, [])
        found[key].nodes.extend(by_config[digest])
    return sorted(found.values(), key=lambda it: (-len(it.nodes), min(it.nodes)))


def argument_fields(
    form: Form, signatures: list[HandlerSignature]
) -> dict[str, ArgumentFacts | None]:
    """None where the nodes disagree. A field that holds text stays, even if no node takes it."""
    names = [*(name for it in signatures for name in it.facts), *_in_own_fields(form)]
    fields = {}
    for name in names:
        first, *others = [it.facts.get(name) for it in signatures] or [None]
        fields[name] = first if all(it == first for it in others) else None
    return fields


def read_arguments(form: Form) -> dict[str, str]:
    """An empty field is not in the form, so its argument keeps its default."""
    args = _in_own_fields(form)
    for line in form.lines(_OTHERS):
        name, equals, value = line.partition("=")
        if not name or not equals:
            form.refuse(_OTHERS, f"write KEY=VALUE on each line, not {line!r:.60}")
        elif name in args:
            form.refuse(_OTHERS, f"the argument {name!r:.60} is given twice")
        else:
            args[name] = value
    return args


def check_arguments(
    form: Form, args: Mapping[str, str], signatures: list[HandlerSignature]
) -> None:
    """Every target must accept them."""
    refusals = grouped(
        (refusal, it) for it in signatures for refusal in _refusals(form, args, it).items()
    )
    for (field, text), refusing in refusals.items():
        nodes = [name for it in refusing for name in it.nodes]
        form.refuse(field, text, sorted(nodes) if len(refusing) < len(signatures) else ())


def _refusals(form: Form, args: Mapping[str, str], signature: HandlerSignature) -> dict[str, str]:
    """By field."""
    declared, refusals, bound = signature.arguments, {}, set()
    for typed, value in args.items():
        has_field = _PREFIX + typed in form.given
        field = _PREFIX + typed if has_field else _OTHERS
        (name,) = as_declared(declared, {typed: value}) if signature.is_open else [typed]
        if name in bound:
            refusals[field] = f"the argument {name} is given twice"
        elif name in declared:
            try:
                declared[name].accept("this" if has_field else f"the argument {name}", value)
            except UsageError as error:
                refusals[field] = str(error)
        elif not signature.is_open:
            hint = did_you_mean(name, declared) or ": remove it, or choose other targets"
            refusals[field] = f"the command takes no {name!r:.60}{hint}"
        bound.add(name)
    for name, facts in signature.facts.items():
        if facts.required and name not in bound:
            refusals[_PREFIX + name] = "this is required"
    return refusals


def _in_own_fields(form: Form) -> dict[str, str]:
    given = form.given.items()
    return {key.removeprefix(_PREFIX): it for key, it in given if key.startswith(_PREFIX)}
