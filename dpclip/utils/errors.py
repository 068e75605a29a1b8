"""The ways to end that are no bug: a user's mistake, and a request to stop."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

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


DATA_CODES = (
    "person-key",  # a column or a path looks like a person's key, and is not the unit
    "key-spelling",  # two keys look like two spellings of one
    "placeholder-key",  # a key looks like a missing value or a rounded number
    "shared-image",  # one image is in several units
    "shared-id",  # one image id names several images
    "augmented-copies",  # file names show several versions of one photo
    "held-out-key",  # held-out data that is scored exactly lacks the unit's key
    "held-out-overlap",  # held-out data shares units or images with the training data
    "look-alikes",  # public or supposedly disjoint data looks like private data
    "class-names",  # names that the source declares would be taken as public
    "masks",  # file names show masks beside their images
    "paired-lists",  # records list as many captions as images
    "burned-in",  # a DICOM file says that its pixels show who the patient is
    "markup",  # captions hold HTML or serialised objects
    "no-text",  # hardly any unit has a caption or a listed label
)
CODES = (
    *DATA_CODES,
    "shared-key",  # a row of a joined table goes to several units
    "no-gain",  # --method auto expects no gain from so few units at this budget
    "collapsed-model",  # a tower gives all inputs one embedding
    "other-release",  # the repository holds a release that this one does not continue
    "unknown-license",  # --license is not on dpclip's list of the Hub's ids
)


@dataclass(frozen=True)
class Refusal:
    """A stop that `--accept code` overrules. `reason` names the cause and the remedy, and may be private."""

    code: str
    reason: str
    flags: Mapping[str, object] = field(default_factory=dict, compare=False)  # settings that would mend it

    def __str__(self) -> str:
        return f"{self.reason} If you know better, give --accept {self.code}."


def refuse(found: Iterable[Refusal], accepted: Collection[str]) -> None:
    """Raise one `UserError` for all of `found` whose codes are not `accepted`."""
    if standing := [str(refusal) for refusal in found if refusal.code not in accepted]:
        raise UserError("\n".join(dict.fromkeys(standing)))
