"""Replaces files so that each change can be undone, with the owner and the mode."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self


class FileContent(NamedTuple):
    #: Empty for a file that does not exist.
    data: bytes
    mode: int = 0o644
    uid: int = 0
    gid: int = 0

    @classmethod
    def of(cls, path: Path) -> Self:
        if not path.exists():
            return cls(b"")
        found = path.stat()
        return cls(path.read_bytes(), stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid)


def replace_file(path: Path, new: FileContent, undo: ExitStack) -> bool:
    """Returns whether that is a change. A file that was private stays so."""
    old = FileContent.of(path)
    becomes_private = new.data and old.mode & ~new.mode & stat.S_IROTH
    if old.data == new.data and not becomes_private:
        return False
    _write(path, new if old.mode & stat.S_IROTH else old._replace(data=new.data))
    undo.callback(_write, path, old)
    return True


def _write(path: Path, content: FileContent) -> None:
    if not content.data:
        path.unlink(missing_ok=True)
        return
    is_credential = path.parent.name == "credstore"
    path.parent.mkdir(0o700 if is_credential else 0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        os.fchown(file.fileno(), content.uid, content.gid)
        os.fchmod(file.fileno(), content.mode)
        file.write(content.data)
    draft.replace(path)
