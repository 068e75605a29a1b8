"""Telling Hub ids from paths, and saying why a call to the Hub failed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from dpclip.utils.errors import UserError, first_line

MODEL_PREFIX = "hf-hub:"  # as open_clip names a repository
UNFINISHED = ".unfinished"  # the suffix of a download's folder, which has a ".lock" beside it
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = {".parquet", ".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".tar", ".safetensors", ".bin"}


def is_hub_id(name: str) -> bool:
    """Tell whether `name` has the form of a Hub id, and is no local path or file name."""
    path = Path(name)
    return bool(_HUB_ID.fullmatch(name)) and not path.exists() and path.suffix.lower() not in _FILE_SUFFIXES


def hub_id_of(source: object) -> str | None:
    """Return `source` if it is a Hub id, which may be published. A local path would say who and where."""
    return source if isinstance(source, str) and is_hub_id(source) else None


def is_commit(revision: str | None) -> bool:
    """Tell whether `revision` is a full commit hash, which cannot move as a branch or a tag can."""
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def download_failure(what: str, name: str, error: BaseException) -> str:
    """Return the message for a failed download of `name`, where `what` is "model" or "data set"."""
    return (
        f"There is no local {what} {name!r}, and it could not be fetched from the Hugging Face Hub "
        f"({first_line(error)}). Check the name and the network connection, run `hf auth login` if it is "
        f"private, or download it elsewhere and pass its folder."
    )


def has_cut_download(cache_dir: Path) -> bool:
    """Tell whether a download into `cache_dir` was begun, and no process is going on with it."""
    for folder in cache_dir.glob(f"*{UNFINISHED}"):
        with suppress(OSError), FileLock(folder.with_suffix(".lock"), blocking=False):
            return True
    return False


@contextmanager
def fetching(what: str, name: str) -> Iterator[None]:
    """Turn any error into a `UserError` with the message of `download_failure`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP client's errors share no base class
        raise UserError(download_failure(what, name, error)) from error


def status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error, which the Hub's client may have wrapped in others."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code
        error = error.__cause__
    return None
