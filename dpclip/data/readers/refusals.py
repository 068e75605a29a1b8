"""The sizes past which input is turned down, before it can fill memory."""

from pathlib import Path

from dpclip.errors import UserError

MAX_CELL = 100_000  # characters
MAX_LINE = 1_000_000  # characters
MAX_EXPANSION = 100
_EXPANSION_ALLOWED_ANYWAY = 64 << 20


def long_cell(place: str) -> UserError:
    return UserError(f"A cell in {place} is longer than the limit of {MAX_CELL:,} characters. Shorten it.")


def require_modest_expansion(archive: Path, archive_size: int, expanded_size: int) -> None:
    if expanded_size > _EXPANSION_ALLOWED_ANYWAY + MAX_EXPANSION * archive_size:
        raise UserError(
            f"{str(archive)!r} expands to more than the limit of {MAX_EXPANSION} times its size. "
            "Check where it came from. If it is sound, save it without compression."
        )
