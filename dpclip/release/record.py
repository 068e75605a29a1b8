"""The privacy record, `privacy.json`: building it, reading it back, and saying its guarantee in words."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpclip.config import BudgetConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.config.data import defined_unit, image_key_of
from dpclip.data.names import folded
from dpclip.privacy.composition import Guarantee, Run, min_total_units, stated, total
from dpclip.privacy.events import PlanError
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import refuse_repeated_keys

Record = dict[str, Any]

# A run of format 1 has no `count`, and its `units` is exact. One of format 1 or 2 has no `image_key` or
# `account_orders`, and the `units` of such a release are its last run's alone.
FORMAT_VERSION = 3
FILE_NAME = "privacy.json"
CONFIG_KEY = "dpclip_ledger"  # config.json holds the runs too, under this key
NO_GUARANTEE = "NO privacy guarantee"
EXACT_COUNT = "exact number of units was published"
FORMAT_1_GAPS = (
    f"The {EXACT_COUNT}, so whoever knows all of the other units can tell whether one more was in the data.",
    "If it trained in bf16, which is the default on a GPU, rounding let one unit change the other units' terms, and "
    "the true ε may be far higher. No record says which precision a run had.",
    "One unit could change how the others were read, as by a folder's name or a stray quote in a table.",
)
ADOPTION_TERMS = (
    "The cap then holds only if no other run on this data was discarded or left out, and if the cap was not chosen "
    "from those runs' results or their total cost."
)
_FALSE_POSITIVE_RATES = [0.01, 0.001]
# These fields describe the release. All others are of its last run.
_RELEASE_FIELDS = {
    *("format_version", "runs", "membership_test", "checkpoint_step", "scores", "public_set_scores"),
    *("base_model", "base_model_commit", "dpclip", "libraries", "files"),
}
_FILE_IN_RELEASE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_BY_PATTERN = re.compile(r"the match of .* in the image's path", re.DOTALL)  # as `defined_unit` words it
_SAFE_PUNCTUATION = " !\"#%'()*+,-./:;?@[]^_{}~"
_IMAGE_KEYS = {
    None: "",
    "bytes": ", known by its COCO id or else by its exact bytes",
    "path": ", known by its COCO id, else by its path, else by its exact bytes",
}


def run_record(config: BudgetConfig | PrototypeConfig, mechanism_statement: Mapping[str, Any]) -> Record:
    """Return one run's record: its method and its unit, and the guarantee and events that its mechanism states."""
    run: Record = {
        "method": config.method if isinstance(config, BudgetConfig) else "prototypes",
        "unit": defined_unit(config) or "image",
        "unit_column": defined_unit(config),
    }
    if config.unit_pattern:
        run["unit_pattern"] = config.unit_pattern
    if image_key := image_key_of(config):
        run["image_key"] = image_key
    pairs_per_unit = config.pairs_per_unit if isinstance(config, BudgetConfig) else None
    return run | {"pairs_per_unit": pairs_per_unit, "disjoint": config.disjoint_units, **mechanism_statement}


def with_own_guarantee(run: Record) -> Record:
    """Return a run's record with the guarantee that its own events give."""
    return run | stated(guarantee_of([run])) | {"events": run["events"]}


def adopted(run: Record, account_statement: Mapping[str, Any]) -> Record:
    """Return a run's record once an account has adopted it. The cap then stands for its own guarantee and advantage."""
    if "account_id" in run:
        return run
    return {name: value for name, value in run.items() if name != "max_advantage"} | {
        **account_statement,
        "adopted": True,
    }


def statement(runs: Sequence[Record]) -> Record:
    """Return what a model states: the last of its `runs`, with the guarantee and the units of them all together."""
    guarantee = guarantee_of(runs)
    fields = runs[-1] | stated(guarantee) | {"membership_test": None}
    if len(runs) > 1:
        fields["runs"] = list(runs)
    else:
        fields["events"] = runs[0]["events"]  # the costliest events may be its held-out ones
    if guarantee:
        fields["units"] = min_total_units(parse_runs(runs))
        bounds = best_true_positive_rates(guarantee, _FALSE_POSITIVE_RATES)
        fields["membership_test"] = [
            {"false_positive_rate": rate, "true_positive_rate": math.ceil(bound * 10_000) / 10_000}
            for rate, bound in zip(_FALSE_POSITIVE_RATES, bounds, strict=True)
        ]
    return fields


def runs_of(record: Record) -> list[Record]:
    """Return the record of each run that trained a model, oldest first."""
    return record.get("runs") or [{name: value for name, value in record.items() if name not in _RELEASE_FIELDS}]


def events_of(run: Record) -> list[Record]:
    """Return all that a run was charged for: its own events, then those on its held-out units."""
    return run["events"] + run.get("held_out_events", [])


def parse_runs(runs: Sequence[Record]) -> list[Run]:
    """Return the runs in the form that the accountant takes."""
    return [Run.from_json(run) for run in runs]


def guarantee_of(runs: Sequence[Record]) -> Guarantee | None:
    """Return the guarantee of the runs together, recomputed from their events, or None if they have none."""
    return total(parse_runs(runs))


def format_1_runs(runs: Sequence[Record]) -> list[int]:
    """Return the numbers, from 1, of the runs that dpclip 0.1 made or began. No later one has an exact count."""
    return [number for number, run in enumerate(parse_runs(runs), 1) if run.count and run.count.kind == "exact"]


def sha256(path: Path) -> str:
    """Return a file's digest, as `files` lists it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(path: Path, shown_as: str | None = None) -> Record:
    """Read a `privacy.json`, and refuse one whose fields have the wrong form. `verify` checks that they are true."""
    name = shown_as or path
    remedy = "Restore the file that dpclip wrote, or upgrade if a later dpclip wrote it."
    with explaining((OSError, ValueError, RecursionError, OverflowError), f"Cannot read {name}", remedy):
        record = json.loads(path.read_bytes(), object_pairs_hook=refuse_repeated_keys)
        version = record.get("format_version") if isinstance(record, dict) else None
        _require(type(version) is int and version >= 1, "format_version")
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{name} is from a later dpclip. Upgrade to read it.")
        check_runs(runs_of(record))
        _require(type(record.get("private")) is bool, "private")
        if record["private"]:
            for field in ("epsilon", "delta", "units"):
                _require(_is_number(record.get(field)), field)
            rows = _objects(record.get("membership_test"), "membership_test")
            _require([row.get("false_positive_rate") for row in rows] == _FALSE_POSITIVE_RATES, "membership_test")
            _require(all(_is_number(row.get("true_positive_rate")) for row in rows), "membership_test")
            _require(isinstance(record.get("libraries"), dict), "libraries")
        # A name must stay inside the release: `verify` opens it, and `push` uploads it.
        files = record.get("files")
        _require(isinstance(files, dict) and all(map(_FILE_IN_RELEASE.fullmatch, files)), "files")
    return record


def check_runs(runs: Any) -> None:
    """Raise ValueError unless `runs` is a list of records that can be accounted for and shown."""
    for run in _objects(runs, "runs"):
        _require(isinstance(run.get("method"), str), "method")
        if Run.from_json(run).private:
            _require(_is_number(run.get("epsilon")), "epsilon")


def _objects(value: Any, field: str) -> list[Record]:
    _require(value and isinstance(value, list) and all(isinstance(item, dict) for item in value), field)
    return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _require(condition: object, field: str) -> None:
    if not condition:
        raise PlanError(f"`{field}` is missing or has an impossible value")


def literal(text: object) -> str:
    """Return anyone's text as a Markdown code span on one line. What could end it, or a table's cell, is escaped."""
    characters = (c if c.isalnum() or c in _SAFE_PUNCTUATION else f"\\u{ord(c):04x}" for c in str(text))
    return f"`{''.join(characters) or ' '}`"


def same_unit(first: object, second: object) -> bool:
    """Return whether two definitions of a unit are one: a column in any spelling, or exactly the same pattern."""
    columns = [folded(one) for one in (first, second) if isinstance(one, str) and not _BY_PATTERN.fullmatch(one)]
    return first == second or (len(columns) == 2 and columns[0] == columns[1])


def earlier_spelling(unit: str | None, earlier: Sequence[str | None]) -> str | None:
    """Return the latest of the `earlier` definitions that is the same as `unit`, or else `unit`.

    Runs compose only if their records agree to the letter. A looser rule would change what stored releases state.
    """
    return next((other for other in reversed(earlier) if same_unit(other, unit)), unit)


def spelt_as_in(earlier: Sequence[Record], run: Record) -> Record:
    """Return `run` with its unit in the `earlier_spelling` of those runs."""
    column = earlier_spelling(run.get("unit_column"), [other.get("unit_column") for other in earlier])
    return run | {"unit": column, "unit_column": column} if column else run


def unit_of(unit_column: str | None, image_key: str | None = None) -> str:
    """Return the definition of a unit in words."""
    if unit_column is None:
        return f"one image with all of its captions{_IMAGE_KEYS[image_key]}"
    return f"all rows that share one value of {literal(unit_column)}"


def describe_guarantee(record: Record) -> str:
    """Return the sentence that opens a card, and that the terminal and the report repeat."""
    if not record["private"]:
        return f"This model has {NO_GUARANTEE}."
    runs = runs_of(record)
    column = record.get("unit_column")
    units = "images" if column is None else f"values of {literal(column)}"
    roughly = "roughly " if "count" in record and record["count"]["kind"] != "exact" else ""
    made = "built from" if record.get("method") == "prototypes" else "tuned on"
    counted = []
    if len(runs) > 1:
        units += ", or more,"
        counted.append("every run that may have seen them")
    if any(run.get("account") for run in runs):
        counted.append("all that their account ever pays for")

    text = f"This model is (ε = {record['epsilon']}, δ = {record['delta']})-differentially private "
    text += f"for each of the {roughly}{record['units']} {units} that it was {made}"
    if record.get("held_out_events"):
        text += " and those held out to score it"
    if counted:
        text += f", counting {' and '.join(counted)}"
    if any(run.get("disjoint") for run in runs[1:]):
        text += ". That rests on the publisher's unchecked word (`--disjoint-units`) that its runs had disjoint units"
    return f"{text}."
