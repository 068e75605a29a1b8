"""Turning a file down: it cannot be read, or it is so large that it could fill memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from dpclip.utils.errors import Faults, UserError, explaining

MAX_CELL = 100_000  # characters
MAX_LINE = 1_000_000  # characters
MAX_EXPANSION = 100
_EXPANSION_ALLOWED_ANYWAY = 64 << 20


def long_cell(place: str) -> UserError:
    return UserError(f"A cell in {place} is longer than the limit of {MAX_CELL:,} characters. Shorten it.")


def most_expanded(archive_size: int) -> int:
    return _EXPANSION_ALLOWED_ANYWAY + MAX_EXPANSION * archive_size


def require_modest_expansion(archive: Path | str, archive_size: int, expanded_size: int) -> None:
    if expanded_size > most_expanded(archive_size):
        raise UserError(
            f"{str(archive)!r} expands to more than the limit of {MAX_EXPANSION} times its size. "
            "Check where it came from. If it is sound, save it without compression."
        )


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path and its permissions.") from error


def reading(path: Path | str, form: str, remedy: str, faults: Faults = Exception) -> AbstractContextManager[None]:
    """Blames the file for a library's `faults`, which often share no narrower base class."""
    return explaining(faults, f"Cannot read {str(path)!r} as {form}", f"{remedy}.")
