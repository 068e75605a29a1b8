"""Refusals that the data's owner may overrule with `--accept CODE`. Every other refusal is a plain `UserError`."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from dpclip.utils.errors import UNREADABLE, UserError, explaining
from dpclip.utils.files import write_json

FORMAT_VERSION, FILE_NAME = 1, "accepted.json"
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
    "no-text",  # hardly any unit has a caption or a listed label
)
CODES = (
    *DATA_CODES,
    "no-gain",  # --method auto expects no gain from so few units at this budget
    "collapsed-model",  # a tower gives all inputs one embedding
    "other-release",  # the repository holds a release that this one does not continue
)


@dataclass(frozen=True)
class Refusal:
    """A stop that `--accept code` overrules. `reason` names the cause and the remedy, and may be private."""

    code: str
    reason: str

    def __str__(self) -> str:
        return f"{self.reason} If you know better, give --accept {self.code}."


def refuse(found: Iterable[Refusal], accepted: Collection[str]) -> None:
    """Raise one `UserError` for all of `found` whose codes are not `accepted`."""
    if standing := [str(refusal) for refusal in found if refusal.code not in accepted]:
        raise UserError("\n".join(dict.fromkeys(standing)))


def record_accepted(private: Path, codes: Collection[str]) -> None:
    """Add `codes` to the list in a run's `private` folder."""
    if codes:
        path = private / FILE_NAME
        with explaining(UNREADABLE, f"Cannot record --accept in {path}", "Restore that file, or free some space."):
            earlier = json.loads(path.read_bytes())["accepted"] if path.exists() else []
            write_json(path, {"format_version": FORMAT_VERSION, "accepted": sorted({*earlier, *codes})})
