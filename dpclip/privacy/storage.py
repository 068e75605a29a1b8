"""Files that must be on disk before a release."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

SHARED_FILE_MODE = 0o660


def share_with_group(path: Path) -> None:
    """Open a file to the group of its folder, and to nobody else, whatever the umask and the writer's own group."""
    with suppress(PermissionError):  # it is another owner's, who has done this
        path.chmod(SHARED_FILE_MODE)
        if os.name == "posix":
            os.chown(path, -1, path.parent.stat().st_gid)


def write_durably(path: Path, value: Any, *, shared: bool = False) -> None:
    """As JSON. After any crash, `path` is the whole old file or the whole new one."""
    path = path.resolve()  # or a link would be replaced, and its target would go on with the old contents
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)  # it may be another user's
    with draft.open("w", encoding="utf-8") as file:
        if shared:
            share_with_group(draft)
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # the rename is durable only once its folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
