"""Linux's notices of changes in folders. Each is queued before the call that caused it returns."""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator

CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
MOVE_SELF, OVERFLOW, IGNORED, IS_FOLDER = 0x800, 0x4000, 0x8000, 0x4000_0000
_WANTED = CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | MOVE_SELF
# The watch, what happened, a cookie and the length of the name that follows.
_EVENT = struct.Struct("iIII")


class Inotify:
    """Raises OSError if the system has no inotify, or this user has used it up."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        if not hasattr(self._libc, "inotify_init1"):
            raise OSError("this system has no inotify")
        self._descriptor = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._folders: dict[int, str] = {}

    def fileno(self) -> int:
        return self._descriptor

    def watch(self, folder: str) -> None:
        watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _WANTED)
        self._folders[_checked(watch)] = folder

    def events(self) -> Iterator[tuple[int, str, str]]:
        """What has happened before the call, in which folder and to which name."""
        (size,) = struct.unpack("i", fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)))
        data, at = os.read(self._descriptor, size) if size else b"", 0
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
            yield mask, self._folders.get(watch, ""), name

    def close(self) -> None:
        os.close(self._descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
