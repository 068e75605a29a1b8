"""The ways to end that are no bug: a user's mistake, and a request to stop."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Faults = type[Exception] | tuple[type[Exception], ...]
UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)  # of a JSON file that is gone or misshapen


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy.

    Example:
        DPConfig(epsilon=0)  # raises UserError: --epsilon must be above 0, but is 0.
    """


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint is saved.

    Args:
        signal_number: The signal, such as 15 for SIGTERM.
        message: Where the run stopped, and how to resume it.

    Example:
        try:
            trainer.train()
        except Interrupted as stop:
            sys.exit(128 + stop.signal_number)
    """

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextmanager
def explaining(faults: Faults, what: str, remedy: str) -> Iterator[None]:
    """Turn a library's `faults` into a `UserError` that reads "`what` (the cause). `remedy`"."""
    try:
        yield
    except UserError:
        raise
    except faults as error:
        raise UserError(f"{what} ({first_line(error)}). {remedy}") from error


def listing(names: Iterable[str]) -> str:
    """Quote `names` and join them with commas, for a message."""
    return ", ".join(map(repr, names)) or "none"
