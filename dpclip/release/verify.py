"""Checking a release against its own `privacy.json`. It loads no weights and runs none of the release's code.

Published releases are held to these checks, so none may get stricter for a `format_version` that is in use.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from huggingface_hub import HfApi, ModelCard, ModelInfo

from dpclip.privacy.advantage import advantage
from dpclip.privacy.composition import Guarantee, min_total_units, overdrawn
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release import card, record
from dpclip.release.record import FILE_NAME, Record
from dpclip.utils.errors import UserError, explaining, first_line, listing
from dpclip.utils.hub import fetching, is_hub_id
from dpclip.version import __version__

NOT_PROVED = (
    "This shows that the files agree with each other and with the recorded events. It does not prove that the training "
    "ran as recorded, that each person is one unit, or that the data had no other run, outside any account. Nothing is "
    "signed: whoever can change all of the files can forge a release that passes."
)
_LAST_DECIMAL = 0.0011  # another machine's arithmetic may round ε the other way
_TOTALS = {"epsilon", "delta", "accountant", "events", "units"}
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".onnx_data", ".gguf"}
_LOADED_SUFFIXES = {*_WEIGHT_SUFFIXES, ".json", ".model", ".py"}


class Release:
    """A release's files, in a folder or at one `commit` on the Hub. Hidden ones, like .gitattributes, are left out."""

    def __init__(self, name: str, files: Iterable[str], path_of: Callable[[str], Path], commit: str | None) -> None:
        self.name = name
        self.files = {file for file in files if not any(part.startswith(".") for part in file.split("/"))}
        self.path_of = path_of
        self.commit = commit

    @classmethod
    def in_folder(cls, folder: Path) -> "Release":
        """Open a folder, and refuse one that has no `privacy.json`."""
        if (folder / FILE_NAME).is_file():
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            return cls(str(folder), files, folder.joinpath, None)
        if (folder / "model" / FILE_NAME).is_file():
            remedy = f"Did you mean {folder / 'model'}?"
        elif runs := [run for run in (folder, *folder.parents[:2]) if (run / "private/ledger.json").is_file()]:
            remedy = f"To release that run's latest checkpoint, first run `dpclip export {runs[0]} --output FOLDER`."
        else:
            remedy = "Give a run's model folder."
        raise UserError(f"There is no dpclip release at {folder}: it has no {FILE_NAME}. {remedy}")

    @classmethod
    def on_hub(cls, repo: str, info: ModelInfo) -> "Release":
        """Open a repository at the commit of `info`, so that a push in the meantime cannot mix two releases."""

        def download(name: str) -> Path:
            with fetching("model", repo):
                return Path(str(HfApi().hf_hub_download(repo, name, revision=info.sha)))

        return cls(repo, [file.rfilename for file in info.siblings or ()], download, info.sha)

    def read_record(self) -> Record:
        """Return the fields of its `privacy.json`."""
        if FILE_NAME not in self.files:
            raise UserError(f"{self.name} has no {FILE_NAME}, so it is no dpclip release and states no ε.")
        return record.read(self.path_of(FILE_NAME), f"{self.name}/{FILE_NAME}")

    def unlisted(self, stated: Record) -> list[str]:
        """Return its files that a `privacy.json` does not list."""
        return sorted(self.files - {FILE_NAME, *stated["files"]})


def loadable(names: Iterable[str]) -> list[str]:
    """Return the files that a library could take for a part of the model, in order."""
    return sorted(name for name in names if PurePosixPath(name).suffix.lower() in _LOADED_SUFFIXES)


@dataclass(frozen=True)
class Verified:
    """A release that passed, with its `privacy.json` as `record`. Printing it says what that shows."""

    release: Release
    record: Record
    recomputed_epsilon: float
    unlisted: list[str]  # files that are no part of it
    not_covered: list[str]  # by the ε of a run that dpclip 0.1 made or began

    def to_json(self) -> dict[str, Any]:
        """Return what `dpclip verify --json` prints."""
        stated = (
            "private",
            "epsilon",
            "delta",
            "unit",
            "units",
            "count",
            "account",
            "account_orders",
            "account_per_unit",
        )
        return {
            "verified": True,
            "model": self.release.name,
            "commit": self.release.commit,
            **{name: self.record.get(name) for name in stated},
            "recomputed_epsilon": self.recomputed_epsilon,
            "files": sorted(self.record["files"]),
            "unlisted": self.unlisted,
            "not_covered": self.not_covered,
            "not_proved": NOT_PROVED,
        }

    def __str__(self) -> str:
        commit = f" at commit {self.release.commit}" if self.release.commit else ""
        payers = {run.get("account_id") for run in record.runs_of(self.record)}
        if len(payers) > 1:
            source = "The cap of each account that paid, and the events of any other run, together give"
        else:
            source = "Its events give" if payers == {None} else "Its events fit in its account's cap, which gives"
        lines = [
            f"Verified {self.release.name}{commit}.",
            record.describe_guarantee(self.record),
            f"{source} ε = {self.recomputed_epsilon}. The card agrees, and all {len(self.record['files'])} "
            "files match their hashes.",
        ]
        if self.not_covered:
            lines += ["", "WARNING: dpclip 0.1 did some or all of the training, and its ε does not cover this:"]
            lines += [f"  - {gap}" for gap in self.not_covered]
        if self.unlisted:
            lines.append(f"Not part of the release, and not checked: {listing(self.unlisted)}.")
        return "\n".join([*lines, "", NOT_PROVED])


def verify(model: str | Path, revision: str | None = None) -> Verified:
    """Check that a release is private, and that its ε, its card and its files agree with its events.

    Args:
        model: A folder or a Hub id.
        revision: For a Hub id, a branch or a commit.

    Returns:
        What was checked. If anything is wrong, a `UserError` lists every fault.
    """
    if isinstance(model, str) and is_hub_id(model):
        with fetching("model", model):
            release = Release.on_hub(model, HfApi().model_info(model, revision=revision))
    elif revision is None:
        release = Release.in_folder(Path(model).expanduser())
    else:
        raise UserError(f"--revision is for a Hub id, and {model} is a path. Leave it out.")
    stated = release.read_record()
    if not stated["private"]:
        raise UserError(
            f"{release.name} has {record.NO_GUARANTEE}, so it has no ε to verify or publish. Train with --epsilon, "
            "without --insecure-seed, and from a base model that was not tuned on this data without a guarantee."
        )
    runs = record.runs_of(stated)
    guarantee = record.guarantee_of(runs)
    faults = list(_accounting_faults(stated, guarantee)) if guarantee else ["its events give no guarantee"]
    with explaining(OSError, f"Cannot read all of {release.name}", "Check its permissions."):
        faults += _file_faults(release, stated)
    if faults or guarantee is None:
        raise _failure(release, faults)
    gaps = list(record.FORMAT_1_GAPS) if record.format_1_runs(runs) else []
    return Verified(release, stated, guarantee.epsilon, release.unlisted(stated), gaps)


def require_intact(folder: Path) -> Record:
    """Return the record of a release that passes `verify` or, if it has no guarantee, the checks of its files."""
    release = Release.in_folder(folder)
    stated = release.read_record()
    if stated["private"]:
        return verify(folder).record
    if faults := list(_file_faults(release, stated)):
        raise _failure(release, faults)
    return stated


def _failure(release: Release, faults: list[str]) -> UserError:
    return UserError(
        f"{release.name} fails verification, so do not rely on its ε:\n"
        + "".join(f"  - {fault}\n" for fault in faults)
        + "If it is of a training run of yours, `dpclip export RUN --output FOLDER` writes its release again."
    )


def _accounting_faults(stated: Record, guarantee: Guarantee) -> Iterator[str]:
    runs = record.runs_of(stated)
    last = runs[-1]
    if (stated.get("dpclip"), stated["libraries"].get("opacus")) == (__version__, version("opacus")):
        follows = abs(stated["epsilon"] - guarantee.epsilon) <= _LAST_DECIMAL
    else:
        follows = stated["epsilon"] >= _lowest_epsilon(guarantee)
    if not follows:
        yield f"it states ε = {stated['epsilon']}, but its events give ε = {guarantee.epsilon}"
    if stated["delta"] != guarantee.delta:
        yield f"it states δ = {stated['delta']}, but its runs give δ = {guarantee.delta}"
    if stated.get("events") not in [[event.to_json() for event in each.events] for each in guarantee.exposures]:
        yield "its events are not those of its runs"
    names = sorted({*last, "count", "image_key", "account_orders", "account_per_unit", "max_advantage"} - _TOTALS)
    if changed := [name for name in names if stated.get(name) != last.get(name)]:
        yield f"it differs from its last run in {listing(changed)}"
    units = min_total_units(record.parse_runs(runs)) if stated["format_version"] > 2 else last["units"]
    if stated["units"] != units:
        yield f"it states {stated['units']} units, but its runs give {units}"
    for number, run in enumerate(runs, 1):
        own = record.guarantee_of([run])
        if len(runs) > 1 and run["private"] and not (own and run["epsilon"] >= _lowest_epsilon(own)):
            yield f"run {number} states an ε of its own that its events do not give"
    if overdrawn(record.parse_runs(runs)):
        yield "its events cost more than the cap of the account that paid for them"
    most = last.get("max_advantage")
    if most is not None and not (type(most) is float and most >= 0.98 * advantage(guarantee)):
        yield f"it bounds a membership test's advantage at {most!r:.40}, which its events do not give"
    scores = stated.get("scores")
    if isinstance(scores, dict) and scores.get("noisy") and scores.get("event") not in record.events_of(last):
        yield "its noisy scores are not among its events"
    if stated["format_version"] > 1 and "count" not in last:
        yield "it does not say how its number of units was counted"
    for row in stated["membership_test"]:
        [bound] = best_true_positive_rates(guarantee, [row["false_positive_rate"]])
        if row["true_positive_rate"] < 0.98 * bound:  # accountants discretise differently
            claimed = card.share(row["true_positive_rate"])
            yield f"it bounds a membership test at {claimed}, but its events allow {card.share(bound)}"


def _lowest_epsilon(guarantee: Guarantee) -> float:
    """Return the least that another version may have stated: this one's upper bound may be looser than its own."""
    return 0.995 * guarantee.epsilon - 0.01


def _file_faults(release: Release, stated: Record) -> Iterator[str]:
    digests = stated["files"]
    if card.FILE_NAME not in digests or not any(name.endswith(".safetensors") for name in digests):
        yield f"{FILE_NAME} has no hash of the card, or none of any weights"
    for name, expected in digests.items():
        if name not in release.files:
            yield f"{name} is missing"
        elif record.sha256(release.path_of(name)) != expected:
            yield f"{name} has changed: its hash is not the one in {FILE_NAME}"
    for name in loadable(release.unlisted(stated)):
        yield f"{name!r} is not in {FILE_NAME}, and could be loaded as a part of the model: move it away"
    if card.FILE_NAME in release.files and stated["private"]:
        for fault in card_faults(release.path_of(card.FILE_NAME).read_bytes(), stated):
            yield f"the card disagrees with {FILE_NAME}: {fault}"
    if "config.json" in release.files and _runs_in(release.path_of("config.json")) != record.runs_of(stated):
        yield f"the ledger in config.json, which further training inherits, is not that of {FILE_NAME}"


def _runs_in(config_file: Path) -> object:
    try:
        return json.loads(config_file.read_bytes())[record.CONFIG_KEY]["runs"]
    except (ValueError, KeyError, TypeError):
        return None


def card_faults(content: bytes, stated: Record) -> Iterator[str]:
    """Yield each way in which a card misstates or omits a private model's figures. Its other words do not matter."""
    try:
        parsed = ModelCard(content.decode("utf-8-sig"), ignore_metadata_errors=True)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        yield f"it cannot be read ({first_line(error)})"
        return
    if parsed.data.get(card.METADATA_KEY) != card.privacy_metadata(stated):
        yield f"its `{card.METADATA_KEY}` metadata is not {card.privacy_metadata(stated)}"
    opening = parsed.text.strip().partition("\n")[0]
    for symbol, value in (("ε", stated["epsilon"]), ("δ", stated["delta"])):
        pattern = rf"{symbol}\s*[=≤]\s*({_NUMBER})"
        if wrong := [number for number in re.findall(pattern, parsed.text) if float(number) != value]:
            yield f"it says {symbol} = {wrong[0]}, not {value}"
        elif not re.search(pattern, opening):
            yield f"its first line does not state {symbol}"
    unit = "image" if stated.get("unit_column") is None else record.literal(stated["unit_column"])
    if unit not in opening or not _quoted([opening], [stated["units"]]):
        yield "its first line states another unit, or another number of units"
    if stated.get("account") and "account" not in opening:
        yield "its first line does not say that ε is the cap of an account"

    lines = parsed.text.splitlines()
    for row in stated["membership_test"]:
        rates = [card.share(row["false_positive_rate"]), card.share(row["true_positive_rate"])]
        if not _quoted(lines, rates):
            yield f"it does not state a true-positive rate of {rates[1]} at {rates[0]} false positives"
    for run in (run for run in record.runs_of(stated) if run["private"]):
        for event in record.events_of(run):
            if not _quoted(lines, [value for name, value in event.items() if name != "kind"]):
                yield f"it does not list the event {event}"
        if stated["format_version"] == 1:
            continue
        count = run.get("count", {"kind": "exact"})
        if count == {"kind": "exact"} and record.EXACT_COUNT not in parsed.text:
            yield f"it does not say that the {record.EXACT_COUNT}"
        if "epsilon" in count and not _quoted([line for line in lines if "count" in line], [count["epsilon"]]):
            yield f"it does not list the count {count}"


def _quoted(lines: list[str], figures: list[Any]) -> bool:
    """Return whether one line has all of the figures."""
    wanted = Counter(map(str, figures))
    return any(wanted <= Counter(re.findall(rf"{_NUMBER}%?", line)) for line in lines)
