"""Whether an agent of this process's user could start, and its handlers do their work.

When root checks as the service's user, it runs this module, which prints its findings as JSON.
"""

import os
import pwd
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from distrib.config import Config
from distrib.config.settings import Table
from distrib.daemon.node.config import protected_paths
from distrib.daemon.node.hooks import AFTER_PURGES, ON_FAILURE, after_purges, alert_handler
from distrib.daemon.node.modx_site import read_site
from distrib.daemon.node.schedule import Schedule
from distrib.doctor.findings import Finding, ok, problem
from distrib.errors import DistribError
from distrib.fleet.model.signing import TrustedKeys
from distrib.handlers import Handler, HandlerTable, Host
from distrib.handlers.defaults import PING

#: A handler's complaint ends with a fix if its last clause starts with one of these verbs.
_ADVICE = re.compile("(add|correct|create|give|install|let|mount|remove|run|set) ")


def check_node(config: Config, is_unit: bool = False) -> Iterator[Finding]:
    """`is_unit` says that the agent gets a folder for its serving file, unlike this process."""
    user = _user_name()
    try:
        state, name = config.state_folder, config.instance_id
    except DistribError as error:
        yield problem("config", str(error), "correct instance.id or instance.cloud_data")
        state, name = config.state_root, "unknown"
    yield _check_state(state, user)
    protected: list[Path] = []
    with suppress(DistribError):  # other checks report a wrong URL
        protected += protected_paths(config, read_site(config), ())
    with closing(Host(config.folder, state, name, protected, lambda *_: None)) as host:
        # One at a time, so that a bad handler does not hide the others.
        handlers: list[Handler] = []
        for name, table in {PING: Table({}, config.folder), **config.handlers}.items():
            try:
                handlers.append(HandlerTable({name: table}, host)[name])
            except DistribError as error:
                yield problem("handlers", str(error), "correct it, or the agent will not start")
        own_keys = [key for it in handlers for key in it.trusted_keys or ()]
        protected += [it for it in own_keys if isinstance(it, Path)]
        for key in dict.fromkeys([*config.security.trusted_keys, *own_keys]):
            try:
                TrustedKeys([key])
            except DistribError as error:
                yield problem("keys", str(error), f"put a sender's .pub there, for {user} to read")
        for handler in handlers:
            yield from _check_handler(handler, config, user)
        if config.instance.serving_file:
            yield _check_serving_file(config.instance.serving_file, user)
        elif not (is_unit or config.instance.serving_path):
            for name in (it.name for it in handlers if it.block_traffic):
                message = f"{name} has block_traffic, and there is no serving file"
                yield problem("serving", message, "set instance.serving_file")
        yield from _check_schedules(config, handlers, host)
        try:
            if on_failure := alert_handler(config, host):
                yield from _check_handler(on_failure, config, user)
            if after := after_purges(config, host):
                yield from _check_handler(after.handler, config, user)
        except DistribError as error:
            yield problem("handlers", str(error), "correct it, or the agent will not start")


def _check_schedules(config: Config, sound: list[Handler], host: Host) -> Iterator[Finding]:
    names = {it.name for it in sound}
    table = HandlerTable({k: v for k, v in config.handlers.items() if k in names}, host)
    broken = [name for name in config.handlers if name not in names]
    seen = set()
    for entry in config.schedule:
        if entry.data.get("command") not in broken:
            try:
                if (key := Schedule(entry, table).key) in seen:
                    raise entry.error("it repeats an earlier entry")
                seen.add(key)
            except DistribError as error:
                yield problem("schedule", str(error), "correct it, or the agent will not start")


def _check_handler(handler: Handler, config: Config, user: str) -> Iterator[Finding]:
    name, own_keys = handler.name, handler.trusted_keys
    reasons = handler.check()
    place = name if name in (ON_FAILURE, AFTER_PURGES) else f"[handlers.{name}]"
    for reason in reasons:
        fallback = f"correct {place}, or give {user} access"
        message, colon, fix = reason.rpartition(": ")
        if not colon or not _ADVICE.match(fix):
            message, fix = reason, fallback
        yield problem("handlers", f"{name}, checked as {user}: {message}", fix)
    if handler.signed and not (config.security.trusted_keys if own_keys is None else own_keys):
        message = f"{name} needs a signature, and trusts no key"
        yield problem("handlers", message, "add the sender's .pub to security.trusted_keys")
    elif not reasons and name != PING:
        yield ok("handlers", f"{name}, checked as {user}")


def _check_state(folder: Path, user: str) -> Finding:
    nearest = next(it for it in (folder, *folder.parents) if os.path.exists(it))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        return ok("state", f"{user} can write to {folder}")
    fix = f"give {user} that folder, or set instance.state_dir"
    return problem("state", f"{user} cannot write to {folder}", fix)


def _check_serving_file(path: Path, user: str) -> Finding:
    folder = path.parent
    if os.path.isdir(path):
        return problem("serving", f"{path} is a folder", "name a file in instance.serving_file")
    if not os.path.isdir(folder):
        return problem("serving", f"there is no folder {folder}", f"create it for {user}")
    if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        fix = f"give {user} that folder; under the package, then run `distrib join`"
        return problem("serving", f"{user} cannot create or remove {path}", fix)
    return ok("serving", f"{user} can create and remove {path}")


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return f"user {os.geteuid()}"


def _main(path: str) -> None:
    try:
        findings = list(check_node(Config(path)))
    except DistribError as error:
        findings = [problem("config", str(error), f"let {_user_name()} read it")]
    for finding in findings:  # a file name may not be valid UTF-8
        finding.message = finding.message.encode(errors="backslashreplace").decode()
    sys.stdout.buffer.write(msgspec.json.encode(findings))


if __name__ == "__main__":
    _main(sys.argv[1])
