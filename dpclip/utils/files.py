"""Private folders, atomic writes and JSON."""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_128_digest

from dpclip.utils.errors import UserError

if sys.platform != "win32":
    import fcntl

_USER = os.getuid() if hasattr(os, "getuid") else 0


def make_private_folder(path: Path) -> Path:
    """Create `path`, or close an existing one, so that only its owner can enter."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_closed(path):
            path.chmod(0o700)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Choose a folder that you own.") from error
    return path


def private_subfolder(folder: Path) -> Path:
    """Return where private files go in a folder that the user named. One that others may enter is left open."""
    try:
        return folder if _is_closed(folder) or not folder.is_dir() else folder / f"dpclip-{_USER}"
    except OSError:  # it is made when it is needed
        return folder


def _is_closed(folder: Path) -> bool:
    status = folder.stat()
    return status.st_mode & 0o777 == 0o700 and status.st_uid == _USER


def unused_path(prefix: str) -> str:
    """Return the first of PREFIX-1, PREFIX-2 and so on that does not exist."""
    return next(name for number in count(1) if not Path(name := f"{prefix}-{number}").exists())


def stamp(file: Path | str, status: os.stat_result | None = None) -> bytes:
    """Return 16 bytes that change when the file does. A program can put its mtime back, but not its ctime."""
    status = status or os.stat(file)  # noqa: PTH116
    state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    return xxh3_128_digest(state.encode() + os.fsencode(file))


def hold(mark: Path) -> int:
    """Return a descriptor of the file `mark`, which `remove_unless_held` spares while any process has that open."""
    descriptor = os.open(mark, os.O_RDWR | os.O_CREAT, 0o600)
    if sys.platform != "win32":  # which removes no open file anyway
        with suppress(OSError):  # a drive with no such locks gives none to a remover either
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def remove_unless_held(mark: Path) -> bool:
    """Remove `mark` and return True, unless a process has a `hold` on it. The callers of both must share a lock."""
    with suppress(OSError):
        if sys.platform != "win32":
            with mark.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark.unlink(missing_ok=True)
        return True
    return False


def flush(path: Path) -> None:
    """Wait until the file's contents are on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which then replaces `path`. After a crash, `path` is the old file or the new, whole."""
    draft = path.with_suffix(".draft")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def nameless_draft(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file with no name, which then replaces `path`, so that a kill during the work leaves nothing behind.

    It takes the mode and the group of the file that it replaces, and is otherwise its owner's alone.
    """
    draft = path.with_name(f".{path.name}.draft")
    with _nameless_file(path.parent) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        try:
            draft.unlink(missing_ok=True)
            try:  # with a `dir_fd`, Python follows the link
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            except (OSError, NotImplementedError):
                with open(draft, "xb", opener=partial(os.open, mode=0o600)) as copy:
                    file.seek(0)
                    shutil.copyfileobj(file, copy)
                flush(draft)
            with suppress(OSError):  # the mode is only safe with its own group
                if sys.platform != "win32":
                    os.chown(draft, -1, path.stat().st_gid)
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> IO[bytes]:
    """Only Linux can name such a file later, and not one from `tempfile`."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b")
    return tempfile.TemporaryFile(dir=folder)


def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, or refuse a repeated key: a person would read the first, and a program the last."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON."""
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
