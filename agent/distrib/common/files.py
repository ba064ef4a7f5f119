import os
import tempfile
from pathlib import Path


def publish_file(path: Path, content: bytes) -> None:
    """Any user can read it, and finds either the old file or the whole new one."""
    fd, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, 0o644)
            file.write(content)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
