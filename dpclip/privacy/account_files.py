"""Locking an account's folder, and writing files that survive a crash."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dpclip.privacy.events import PlanError

FILE_NAME, _LOCK_SECONDS = "account.json", 120
_FOLDER_MODE, _FILE_MODE = 0o2770, 0o660  # its history is private, and its owners may be a group


@contextmanager
def locked(folder: Path, *, create: bool = False) -> Iterator[Path]:
    """Yield the account's real file. The lock is beside that, so that every link to it leads to the same one."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # another user made it for them
                folder.chmod(_FOLDER_MODE)
        file = (folder / FILE_NAME).resolve()
        lock = file.with_name("lock").resolve()
        with FileLock(lock, timeout=_LOCK_SECONDS, mode=_FILE_MODE):
            _share_with_group(lock)
            yield file
    except Timeout:
        raise PlanError(f"Another job keeps the account {folder} locked. Stop it or let it go on, and retry.") from None
    except OSError as error:
        raise PlanError(
            f"Cannot write to the account {folder} ({error.strerror}), so nothing more is spent. Free some space, or "
            f"ask its owner to run `chgrp -R GROUP {folder}` and `chmod -R g+rwX {folder}`."
        ) from error


def checksum(stored: object) -> str:
    """Return the digest of a JSON value."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _share_with_group(path: Path) -> None:
    """Open a file to the group of its folder, and to nobody else, whatever the umask and the writer's own group."""
    with suppress(PermissionError):  # it is another owner's, who has done this
        path.chmod(_FILE_MODE)
        if os.name == "posix":
            os.chown(path, -1, path.parent.stat().st_gid)


def write_durably(path: Path, content: bytes, *, shared: bool = False) -> None:
    """Write so that after any crash `path` is the whole old file or the whole new one. Ledgers use it too."""
    path = path.resolve()  # or a link would be replaced, and its target would go on with the old contents
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)  # it may be another user's
    with draft.open("wb") as file:
        if shared:
            _share_with_group(draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # the rename is durable only once its folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
