"""The forms that send a command or a purge. Each shows its targets before it sends.

Every POST ends in a redirect: Preview to the address of a draft, and Send to what was sent.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from distrib.connector.tokens import ForbiddenError
from distrib.connector.ui import drafts
from distrib.connector.ui.form_arguments import argument_fields
from distrib.connector.ui.review import Review
from distrib.connector.ui.visit import Redirect, Screen, Visit, address
from distrib.errors import NoTargetsError, UsageError
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.requests import Audience, Request, preview

_PURGE = "/purge"


def command_form(visit: Visit) -> Screen:
    review, context = _open(visit)
    signatures = review.signatures
    return Screen(
        "send",
        {
            **context,
            "command": review.command,
            "declared": argument_fields(review.form, signatures),
            "is_open": all(it.is_open for it in signatures),
            "differs": len(signatures) > 1,
            "can_roll_back": review.can_roll_back,
            "checked": {name for it in signatures for name in it.nodes},
        },
    )


def purge_form(visit: Visit) -> Screen:
    return Screen("purge", _open(visit)[1])


def submit(visit: Visit) -> Redirect:
    if draft_id := visit.text("draft"):
        return _send(visit, draft_id)
    fields = dict(visit.given)
    _command(visit, fields)
    key = fields.pop("key", None)
    if not key or drafts.sent_as(visit, key):
        key = secrets.token_hex(12)
    return _to_draft(visit, drafts.keep(visit, drafts.FormDraft(fields, key)))


def _open(visit: Visit) -> tuple[Review, dict[str, Any]]:
    """Without a draft, the query fills in the form."""
    draft_id = visit.text("draft")
    draft = drafts.find(visit, draft_id) if draft_id else None
    review = _review(visit, draft.fields if draft else visit.given)
    sent = drafts.sent_as(visit, draft.key) if draft else None
    context: dict[str, Any] = {
        "given": review.form.given,
        "errors": {},
        "draft": draft_id,
        "key": draft.key if draft else None,
        "sent": sent,
        "preview": None,
    }
    if draft and not sent:
        if checked := _check(visit, review):
            request, audience = checked
            context |= {
                "request": request,
                "preview": preview(request, audience),
                "previewed": audience.digest(),
                "no_match": None if audience.targets else review.why_no_match(),
            }
        context["errors"] = review.form.errors
    return review, context


def _send(visit: Visit, draft_id: str) -> Redirect:
    access, draft = visit.access, drafts.find(visit, draft_id)
    # With no target, `previewed` is the value of a box that must be ticked.
    previewed = visit.text("previewed")
    if not (draft and previewed and (checked := _check(visit, _review(visit, draft.fields)))):
        return _to_draft(visit, draft_id)
    request, key = checked[0], access.own_key(draft.key)
    try:
        sent = access.fleet.broadcaster.send(
            request, key, access.sender, previewed=None if request.is_purge_of_all else previewed
        )
    except NoTargetsError:
        return _to_draft(visit, draft_id, changed="on")
    except UsageError:
        if drafts.sent_as(visit, draft.key):  # from another preview of the same form
            return _to_draft(visit, draft_id)
        raise
    sent.ask_for_results()
    return Redirect(f"/activity/{sent.id}")


def _to_draft(visit: Visit, draft_id: str, **query: object) -> Redirect:
    return Redirect(address(visit.path, query, draft=draft_id) + "#outcome")


def _command(visit: Visit, fields: Mapping[str, str]) -> str:
    """The one that the form is for, which the token must be allowed to send."""
    token = visit.access.token
    if not token.handlers:
        raise ForbiddenError("this token may send no command")
    name = CLEAR_CACHE if visit.path == _PURGE else fields.get("command") or token.handlers[0]
    token.check_handler(name)
    return name


def _review(visit: Visit, fields: Mapping[str, str]) -> Review:
    return Review(visit.access.fleet.store, _command(visit, fields), fields)


def _check(visit: Visit, review: Review) -> tuple[Request, Audience] | None:
    return review.as_purge() if visit.path == _PURGE else review.as_command()
