"""Compiled kernels on disk. Any trouble with the folder only costs a compilation."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

_PATIENCE_SECONDS = 120  # With another process that is compiling the same entry.


def folder() -> Path:
    if chosen := os.environ.get("CUTLASS_GLU_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cutlass_glu"


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    try:
        entry = (folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    return entry[32:] if entry[:32] == _seal(key, entry[32:]) else None


def _write(key: str, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=folder(), prefix="writing-") as scratch:
        draft = Path(scratch, "entry")
        draft.write_bytes(_seal(key, content) + content)
        draft.replace(folder() / f"{key}.kernel")


def read_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    """Of several processes that want an entry, one makes it. The lock ends with its process."""
    if content := read(key):
        return content
    with ExitStack() as held:
        # A timeout is an OSError. Some file systems have no locks.
        with suppress(OSError, NotImplementedError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(FileLock(folder() / f"{key}.lock", timeout=_PATIENCE_SECONDS))
        if content := read(key):
            return content
        content = make()
        with suppress(OSError):
            _write(key, content)
        return content
