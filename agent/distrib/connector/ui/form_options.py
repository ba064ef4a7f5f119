"""The fields for targets and waves. Each is checked by itself, so that its error is its own."""

from collections.abc import Sequence

from distrib.common.text import did_you_mean
from distrib.connector.ui.form import WHOLE, Form
from distrib.fleet.model import selector_checks
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.plans import make_pace
from distrib.fleet.model.requests import BroadcastOptions
from distrib.fleet.model.selector import Selector, make_selector

_TARGET_FIELDS = ("to", "where", "exclude")


def read_selector(form: Form, known: Sequence[Instance]) -> Selector | None:
    """None if a field for the targets has an error."""
    for field in "to", "exclude":
        for line in form.lines(field):
            with form.checking(field, f"write a name, web-* or web-[1-9], not {line!r:.60}"):
                make_selector(to=line)
        if field not in form.errors:
            with form.checking(field):
                make_selector(to=form.lines(field) or None).matcher()
    for line in form.lines("where"):
        with form.checking("where", f"write KEY=VALUE, KEY!=VALUE, KEY or !KEY, not {line!r:.60}"):
            make_selector(where=line)
    if form.errors.keys() & _TARGET_FIELDS:
        return None
    selector = make_selector(
        form.lines("to") or None, form.lines("exclude"), form.lines("where") or None
    )
    _check_against_fleet(form, selector, known)
    return None if form.errors.keys() & _TARGET_FIELDS else selector


def _check_against_fleet(form: Form, selector: Selector, known: Sequence[Instance]) -> None:
    present = {it.id for it in known if not it.is_gone}
    if unknown := selector.named - present:
        name = min(unknown)
        form.refuse("to", f"no node is named {name}{did_you_mean(name, present)}")
    for line in selector.where:
        with form.checking("where", f"give one value, with no list or *, not {line!r:.60}"):
            selector_checks.check_literal(Selector(where=[line]), known)
    if "allow_unmatched" in form.given:
        return
    for line in selector.where:
        with form.checking("where", f"no node is left out by {line!r:.60}"):
            selector_checks.check_negations(Selector(where=[line]), known)
    for name in selector.exclude:
        if name not in present and "exclude" not in form.errors:
            with form.checking("exclude", f"no node is left out by {name!r:.60}"):
                selector_checks.check_exclusions([name], known)


def explain_no_match(form: Form, selector: Selector, present: Sequence[Instance]) -> None:
    """Marks the field that matches no node by itself, if there is one."""

    def is_unmatched(part: Selector) -> bool:
        matches = part.matcher()
        return not any(matches(it.id, it.registration) for it in present)

    if not present:
        form.refuse(WHOLE, "no node has joined the fleet yet")
    elif is_unmatched(Selector(to=selector.to)):
        form.refuse("to", "no node has such a name")
    elif line := next((it for it in selector.where if is_unmatched(Selector(where=[it]))), None):
        labels = {f"{k}={v}" for it in present for k, v in it.registration.labels.items()}
        form.refuse("where", f"no node matches {line!r:.60}{did_you_mean(line, labels)}")
    elif is_unmatched(Selector(exclude=selector.exclude)):
        form.refuse("exclude", "this leaves out every node")
    else:
        form.refuse(WHOLE, "no node fits all the fields under Targets at once")


def read_options(form: Form) -> BroadcastOptions:
    batch, pause, failures = map(form.text, ("batch", "pause", "max_failures"))
    canary = None
    if typed := form.text("canary"):
        canary = int(typed) if typed.isdecimal() and len(typed) < 10 else 0
    with form.checking("canary", "give a number of nodes, from 1 up"):
        make_pace(1, canary, None, None)
    with form.checking("batch", "give a number of nodes from 1 up, or 1% to 100%"):
        make_pace(batch, 1, None, None)
    with form.checking("pause", "give a time such as 30s or 5m, or the word manual"):
        make_pace(1, 1, pause, None)
    with form.checking("max_failures", "give a number of nodes from 0 up, or 0% to 100%"):
        make_pace(1, 1, None, failures)
    for field in "pause", "max_failures":
        if form.text(field) and not batch and canary is None:
            form.refuse(field, "this applies between waves: fill in Canary or Wave size too")
    if "rollback" in form.given and "retain" not in form.given:
        form.refuse("rollback", "only a retained command can roll back: tick Retain it too")
    return BroadcastOptions(
        to=form.lines("to") or None,
        where=form.lines("where") or None,
        exclude=form.lines("exclude"),
        batch=batch,
        canary=canary,
        pause=pause,
        max_failures=failures,
        retain="retain" in form.given,
        rollback="rollback" in form.given,
        allow_unmatched="allow_unmatched" in form.given,
    )
