"""`privacy.json`: what it states, and reading it back."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpclip.config import DPConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.config.data import defined_unit, image_key_of
from dpclip.privacy.composition import Guarantee, Run, min_total_units, stated, total
from dpclip.privacy.events import PlanError
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release.claims import EXACT_COUNT, NO_GUARANTEE, literal
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import refuse_repeated_keys

# A run of format 1 has no `count`, and its `units` is exact. One of format 1 or 2 has no `image_key` or
# `account_orders`, and the `units` of such a release are its last run's alone.
FORMAT_VERSION = 3
FILE_NAME = "privacy.json"
CONFIG_KEY = "dpclip_ledger"  # of config.json, which holds the runs too
Record = dict[str, Any]
_FALSE_POSITIVE_RATES = (0.01, 0.001)
# What a record says of the release. Any other field is of the last run.
_RELEASE_FIELDS = (
    *("format_version", "runs", "membership_test", "checkpoint_step", "scores", "public_set_scores"),
    *("base_model", "base_model_commit", "dpclip", "libraries", "files"),
)
_FILE_IN_RELEASE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


def run_record(config: DPConfig | PrototypeConfig, mechanism_statement: Mapping[str, Any]) -> Record:
    return {
        "method": config.method,
        "unit": defined_unit(config) or "image",
        "unit_column": defined_unit(config),
        **({"unit_pattern": config.unit_pattern} if config.unit_pattern else {}),
        **({"image_key": rule} if (rule := image_key_of(config)) else {}),
        "pairs_per_unit": config.pairs_per_unit,
        "disjoint": config.disjoint_units,
        **mechanism_statement,
    }


def statement(runs: Sequence[Record]) -> Record:
    """The last run's fields, with the guarantee and the units of all the runs together in place of its own."""
    guarantee = guarantee_of(runs)
    lineage: Record = {"runs": list(runs)} if len(runs) > 1 else {"events": runs[-1]["events"]}  # not its held-out ones
    lineage |= {"units": min_total_units(list(map(Run.from_json, runs)))} if guarantee else {}
    return runs[-1] | stated(guarantee) | {"membership_test": guarantee and membership_test(guarantee)} | lineage


def with_own_guarantee(run: Record) -> Record:
    """One run, with the guarantee that its own events give."""
    return run | stated(guarantee_of([run])) | {"events": run["events"]}


def runs_of(record: Mapping[str, Any]) -> list[Record]:
    """Each run's own statement, oldest first."""
    return record.get("runs") or [{name: value for name, value in record.items() if name not in _RELEASE_FIELDS}]


def for_config(runs: Sequence[Record]) -> Record:
    return {"format_version": FORMAT_VERSION, "runs": list(runs)}


def of_format_1(runs: Sequence[Record]) -> list[int]:
    """The numbers, from 1, of the runs that dpclip 0.1 made or began. No later private run has an exact count."""
    counts = (Run.from_json(run).count for run in runs)
    return [number for number, count in enumerate(counts, start=1) if count and count.kind == "exact"]


def guarantee_of(runs: Sequence[Record]) -> Guarantee | None:
    return total(list(map(Run.from_json, runs)))


def membership_test(guarantee: Guarantee) -> list[dict[str, float]]:
    bounds = best_true_positive_rates(guarantee, _FALSE_POSITIVE_RATES)
    return [
        {"false_positive_rate": rate, "true_positive_rate": math.ceil(bound * 10_000) / 10_000}
        for rate, bound in zip(_FALSE_POSITIVE_RATES, bounds, strict=True)
    ]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(path: Path, shown_as: object = None) -> Record:
    """A record whose fields have the right form. Whether they are true is for `verify`."""
    name = shown_as or path
    with explaining(
        (OSError, ValueError, RecursionError, OverflowError),
        f"Cannot read {name}",
        "Restore the file that dpclip wrote, or upgrade if a later dpclip wrote it.",
    ):
        record = json.loads(path.read_bytes(), object_pairs_hook=refuse_repeated_keys)
        _require(isinstance(record, dict) and type(record.get("format_version")) is int, "format_version")
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{name} is from a later dpclip. Upgrade to read it.")
        _check_fields(record)
    return record


def check_runs(runs: Any) -> None:
    """Raises ValueError unless each run can be accounted for and shown."""
    _require(isinstance(runs, list) and runs and all(isinstance(run, dict) for run in runs), "runs")
    for run in runs:
        _require(isinstance(run.get("method"), str), "method")
        if Run.from_json(run).private:
            _require(_is_number(run.get("epsilon")), "epsilon")


def _check_fields(record: Record) -> None:
    _require(record["format_version"] >= 1, "format_version")
    check_runs(runs_of(record))
    _require(type(record.get("private")) is bool, "private")
    if record["private"]:
        for field in ("epsilon", "delta", "units"):
            _require(_is_number(record.get(field)), field)
        _require(_is_membership_test(record.get("membership_test")), "membership_test")
        _require(isinstance(record.get("libraries"), dict), "libraries")
    files = record.get("files")
    # A name must stay inside the release: `verify` opens it, and `push` uploads it.
    _require(isinstance(files, dict) and all(map(_FILE_IN_RELEASE.fullmatch, files)), "files")


def _is_membership_test(rows: Any) -> bool:
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        return False
    at_the_usual_rates = tuple(row.get("false_positive_rate") for row in rows) == _FALSE_POSITIVE_RATES
    return at_the_usual_rates and all(_is_number(row.get("true_positive_rate")) for row in rows)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= sys.float_info.max


def _require(condition: object, field: str) -> None:
    if not condition:
        raise PlanError(f"`{field}` is missing or has an impossible value")


FORMAT_1_GAPS = (
    f"The {EXACT_COUNT}, so whoever knows all of the other units can tell whether one more was in the data.",
    "If it trained in bf16, which is the default on a GPU, rounding let one unit change the other units' terms, and "
    "the true ε may be far higher. No record says which precision a run had.",
    "One unit could change how the others were read, as by a folder's name or a stray quote in a table.",
)
DISJOINT = "That rests on the publisher's unchecked word (`--disjoint-units`) that its runs had disjoint units."
_IMAGE_KEYS = {
    None: "",
    "bytes": ", known by its COCO id or else by its exact bytes",
    "path": ", known by its COCO id, else by its path, else by its exact bytes",
}


def unit_of(unit_column: str | None, image_key: str | None = None) -> str:
    if unit_column is None:
        return f"one image with all of its captions{_IMAGE_KEYS[image_key]}"
    return f"all rows that share one value of {literal(unit_column)}"


def guarantee(privacy: Mapping[str, Any]) -> str:
    if not privacy["private"]:
        return f"This model has {NO_GUARANTEE}."
    column = privacy.get("unit_column")
    units = "images" if column is None else f"values of {literal(column)}"
    roughly = "" if privacy.get("count", {"kind": "exact"})["kind"] == "exact" else "roughly "
    made = "built from" if privacy.get("method") == "prototypes" else "tuned on"
    beside = ["every run that may have seen them"] * ("runs" in privacy)
    beside += ["all that their account ever pays for"] * any(
        run.get("account") for run in privacy.get("runs", [privacy])
    )
    units += ", or more," * ("runs" in privacy)
    return (
        f"This model is (ε = {privacy['epsilon']}, δ = {privacy['delta']})-differentially private "
        f"for each of the {roughly}{privacy['units']} {units} that it was {made}"
        + (" and those held out to score it" if privacy.get("held_out_events") else "")
        + (f", counting {' and '.join(beside)}." if beside else ".")
        + (f" {DISJOINT}" if any(run.get("disjoint") for run in privacy.get("runs", [])[1:]) else "")
    )
