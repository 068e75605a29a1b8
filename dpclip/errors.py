"""The one error that means "fix your input", as opposed to a bug."""

from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
