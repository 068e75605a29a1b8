"""Checking a release against its own `privacy.json`. It loads no weights and runs none of the release's code."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpclip.privacy.composition import Guarantee, Run, min_total_units, overdrawn
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release import card, claims, record
from dpclip.release.record import Record
from dpclip.release.sources import Release, may_be_loaded, open_release
from dpclip.utils.errors import UserError, explaining, listing
from dpclip.version import __version__

NOT_PROVED = (
    "This shows that the files agree with each other and with the recorded events. It does not prove that the training "
    "ran as recorded, that each person is one unit, or that the data had no other run, outside any account. Nothing is "
    "signed: whoever can change all of the files can forge a release that passes."
)
_LAST_DECIMAL = 0.0011  # another machine's arithmetic may round ε the other way
# Another version's upper bound may be looser than the one that was stated, by its discretisation error.
_OTHER_VERSION_SLACK, _OTHER_VERSION_SHARE = 0.01, 0.005
_RATE_SHARE = 0.02
_TOTALS = ("epsilon", "delta", "accountant", "events", "units")


@dataclass(frozen=True)
class Verified:
    release: Release
    record: Record
    recomputed_epsilon: float

    @property
    def unlisted(self) -> list[str]:
        return _unlisted(self.release, self.record)

    @property
    def not_covered(self) -> list[str]:
        """By the ε of a run that dpclip 0.1 made or began."""
        return list(record.FORMAT_1_GAPS) if record.of_format_1(record.runs_of(self.record)) else []

    def to_json(self) -> dict[str, Any]:
        return {
            "verified": True,
            "model": self.release.name,
            "commit": self.release.commit,
            **{name: self.record.get(name) for name in ("private", "epsilon", "delta", "unit", "units", "count")},
            **{name: self.record.get(name) for name in ("account", "account_orders")},
            "recomputed_epsilon": self.recomputed_epsilon,
            "files": sorted(self.record["files"]),
            "unlisted": self.unlisted,
            "not_covered": self.not_covered,
            "not_proved": NOT_PROVED,
        }

    def __str__(self) -> str:
        commit = f" at commit {self.release.commit}" if self.release.commit else ""
        paid, source = {run.get("account_id") for run in record.runs_of(self.record)}, "Its events give"
        if paid != {None}:
            source = "Its events fit in its account's cap, which gives"
        if len(paid) > 1:
            source = "The cap of each account that paid, and the events of any other run, together give"
        lines = [
            f"Verified {self.release.name}{commit}.",
            record.guarantee(self.record),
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
    """For a folder or a Hub id. Raises `UserError`, with every fault, unless it is private and all of it agrees."""
    release = open_release(model, revision)
    stated = record.read(release.path_of(record.FILE_NAME), f"{release.name}/{record.FILE_NAME}")
    if not stated["private"]:
        raise UserError(
            f"{release.name} has {claims.NO_GUARANTEE}, so it has no ε to verify or publish. Train with --epsilon, "
            "without --insecure-seed, and from a base model that was not tuned on this data without a guarantee."
        )
    guarantee = record.guarantee_of(record.runs_of(stated))
    with explaining(OSError, f"Cannot read all of {release.name}", "Check its permissions."):
        faults = [*_accounting_faults(stated, guarantee), *_file_faults(release, stated)]
    if faults or guarantee is None:
        raise UserError(
            f"{release.name} fails verification, so do not rely on its ε:\n"
            + "".join(f"  - {fault}\n" for fault in faults)
            + "If it is of a training run of yours, `dpclip export RUN --output FOLDER` writes its release again."
        )
    return Verified(release, stated, guarantee.epsilon)


def _accounting_faults(stated: Record, guarantee: Guarantee | None) -> Iterator[str]:
    if guarantee is None:
        yield "its events give no guarantee"
        return
    same_software = (stated.get("dpclip"), stated["libraries"].get("opacus")) == (__version__, version("opacus"))
    if not _follows(stated["epsilon"], guarantee.epsilon, exactly=same_software):
        yield f"it states ε = {stated['epsilon']}, but its events give ε = {guarantee.epsilon}"
    if stated["delta"] != guarantee.delta:
        yield f"it states δ = {stated['delta']}, but its runs give δ = {guarantee.delta}"
    if stated.get("events") not in [[event.to_json() for event in each.events] for each in guarantee.exposures]:
        yield "its events are not those of its runs"
    runs = record.runs_of(stated)
    names = sorted({*runs[-1], "count", "image_key", "account_orders"} - {*_TOTALS})
    if changed := [name for name in names if stated.get(name) != runs[-1].get(name)]:
        yield f"it differs from its last run in {listing(changed)}"
    units = min_total_units(list(map(Run.from_json, runs))) if stated["format_version"] > 2 else runs[-1]["units"]
    if stated["units"] != units:
        yield f"it states {stated['units']} units, but its runs give {units}"
    for number, run in enumerate(runs if len(runs) > 1 else (), start=1):
        own = record.guarantee_of([run])
        if run["private"] and not (own and _follows(run["epsilon"], own.epsilon, exactly=False)):
            yield f"run {number} states an ε of its own that its events do not give"
    if overdrawn(list(map(Run.from_json, runs))):
        yield "its events cost more than the cap of the account that paid for them"
    scores, charged = stated.get("scores"), [*runs[-1]["events"], *runs[-1].get("held_out_events", [])]
    if isinstance(scores, dict) and scores.get("noisy") and scores.get("event") not in charged:
        yield "its noisy scores are not among its events"
    if stated["format_version"] > 1 and "count" not in runs[-1]:
        yield "it does not say how its number of units was counted"
    rows = stated["membership_test"]
    bounds = best_true_positive_rates(guarantee, [row["false_positive_rate"] for row in rows])
    for row, bound in zip(rows, bounds, strict=True):
        if row["true_positive_rate"] < bound * (1 - _RATE_SHARE):
            claimed = claims.share(row["true_positive_rate"])
            yield f"it bounds a membership test at {claimed}, but its events allow {claims.share(bound)}"


def _follows(epsilon: float, recomputed: float, *, exactly: bool) -> bool:
    if exactly:
        return abs(epsilon - recomputed) <= _LAST_DECIMAL
    return epsilon >= recomputed - _OTHER_VERSION_SLACK - _OTHER_VERSION_SHARE * recomputed


def _file_faults(release: Release, stated: Record) -> Iterator[str]:
    hashes, runs = stated["files"], record.runs_of(stated)
    if card.FILE_NAME not in hashes or not any(name.endswith(".safetensors") for name in hashes):
        yield f"{record.FILE_NAME} has no hash of the card, or none of any weights"
    for name, expected in hashes.items():
        if name not in release.files:
            yield f"{name} is missing"
        elif record.sha256(release.path_of(name)) != expected:
            yield f"{name} has changed: its hash is not the one in {record.FILE_NAME}"
    for name in filter(may_be_loaded, _unlisted(release, stated)):
        yield f"{name!r} is not in {record.FILE_NAME}, and could be loaded as a part of the model: move it away"
    if card.FILE_NAME in release.files:
        for fault in claims.disagreements(release.path_of(card.FILE_NAME).read_bytes(), stated, runs):
            yield f"the card disagrees with {record.FILE_NAME}: {fault}"
    if "config.json" in release.files and _runs_in(release.path_of("config.json")) != runs:
        yield f"the ledger in config.json, which further training inherits, is not that of {record.FILE_NAME}"


def _runs_in(config_file: Path) -> object:
    try:
        return json.loads(config_file.read_bytes())[record.CONFIG_KEY]["runs"]
    except (ValueError, KeyError, TypeError):
        return None


def _unlisted(release: Release, stated: Record) -> list[str]:
    return sorted({*release.files} - {*stated["files"], record.FILE_NAME})
