"""The helper process. It answers the agent on stdin, a socket, until the agent hangs up.

It runs as the agent's child, or in a user's unit. There the requests come from another user, and
the unit's sandbox decides which folders they can reach.
"""

import json
import os
import select
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from .protocol import VERBS, HelperReply, Session, load, perform

_AGENT = 0


def run_as_child() -> None:
    """The last two arguments are the first verb and the account."""
    verb, account = sys.argv[-2], json.loads(sys.argv[-1])
    with _reporting():
        load(verb)  # first, so that the account need not be able to read our code
        if account:
            _, uid, gid, groups, *_ = account
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        _serve(VERBS)


def run_as_unit() -> None:
    with _reporting():
        _serve([verb for verb, (_, is_served) in VERBS.items() if is_served])


def _serve(verbs: Collection[str]) -> None:
    session = Session(stopped=_has_hung_up)
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        request = json.loads(line)
        if request["verb"] not in verbs:
            raise ValueError(f"it does not serve {request['verb']}")
        _send(perform(session, **request))
        _keep_index(session)


def _keep_index(session: Session) -> None:
    """Follows the changes in an nginx cache until the next request comes."""
    while session.index and session.index.watcher:
        if _AGENT in select.select([_AGENT, session.index.watcher.fileno()], [], [])[0]:
            return
        session.index.follow()


def _has_hung_up() -> bool:
    return bool(select.select([_AGENT], [], [], 0)[0])


def _send(reply: object) -> None:
    with open(_AGENT, "wb", closefd=False) as agent:
        agent.write(json.dumps(reply).encode() + b"\n")


@contextmanager
def _reporting() -> Iterator[None]:
    """Tells the agent why the helper ends, since nobody reads a child's stderr."""
    try:
        yield
    except ConnectionError:
        pass
    except Exception as error:
        with suppress(ConnectionError):
            _send(HelperReply([f"the helper process failed: {error}"]))
        raise
