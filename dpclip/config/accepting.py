"""The one setting that overrules a refusal."""

from dataclasses import dataclass

from dpclip.config.base import Lines, Settings, option
from dpclip.errors import UserError, listing
from dpclip.refusals import CODES


@dataclass(frozen=True, kw_only=True)
class AcceptSettings(Settings):
    """It is private: a code says something about the data."""

    accept: Lines = option(
        "privacy", "go ahead despite the refusal with this code; may be repeated", (), may_change=True, repeated=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known(self.accept)


def require_known(codes: Lines) -> None:
    if unknown := [code for code in codes if code not in CODES]:
        raise UserError(f"--accept {unknown[0]!r} is no code that can be accepted. Those are {listing(CODES)}.")
