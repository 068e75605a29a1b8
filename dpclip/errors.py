"""The ways to end that are no bug: a user's mistake, and a request to stop."""

from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint is saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
