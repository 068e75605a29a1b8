"""What a job checks of its data before it spends: its keys, and what it shares with other data.

A check only accepts or refuses, and never changes a unit. A sign of trouble is a `Refusal`, which the owner may
overrule with --accept. What is certain to make ε false raises `UserError`.
"""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from dpclip.config.base import as_flags
from dpclip.config.commands import ScoringSettings
from dpclip.config.compare import CompareConfig
from dpclip.config.data import DataSettings, UnitSettings
from dpclip.config.method import BudgetConfig
from dpclip.data import overlap, row_checks
from dpclip.data.cells import leaves, parsed, quoted
from dpclip.data.keys import first_places, key_text, normalised, spellings
from dpclip.data.names import PLACEHOLDERS, folded
from dpclip.data.overlap import trained_on
from dpclip.data.pair_checks import layout_refusals
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives, read_public_set
from dpclip.privacy.account import Account
from dpclip.privacy.events import PlanError
from dpclip.utils.errors import Refusal, UserError, listing

_ACCIDENTAL_SHARE = 0.01  # of the images, which ordinary data such as COCO repeats by accident
_MOST_COPIES = 4  # of one such image
_KEYS_LISTED, _PLACES_LISTED = 5, 10

_PEOPLE = (
    "patient|subject|person|customer|client|user|participant|member|employee|student|donor|owner|individual|seller|"
    "author|buyer|shopper|reviewer|uploader|photographer|guest|visitor"
)
_ROLES = "speaker|child|driver|pupil|candidate|applicant|resident|passenger|player|worker|volunteer|tenant"
_ID = r"s?id|identifier|uid|uuid|guid|no\.?|nr\.?|num|number|#|name|code|key|ref|hash"
_PERSON_COLUMN = re.compile(
    rf"(anon|anonymi[sz]ed|hashed|pseudo)?({_PEOPLE}|pat|pt|cust|account|identity)({_ID})?"
    r"|mrn|ssn|pid|nhs(no|number)|medicalrecord(no|number)|email(address)?|(full|last|sur)name"
    rf"|[\w.]*({_PEOPLE}|{_ROLES})(id|identifier|uid|uuid|number|key|hash|email)"
)
_GROUPS = "case|study|exam|encounter|visit|admission|accession|household|family"
_GROUP_COLUMN = re.compile(rf"u?id|({_GROUPS})(id|uid|number)")  # these may count rows, so a value must repeat
_FOLDER_OF_PEOPLE = re.compile(rf"(?<![^/\\])((?:{_PEOPLE})s|people)[/\\][^/\\]+[/\\]", re.I)
_PERSON_IN_PATH = re.compile(rf"(?<![a-z])((?:{_PEOPLE}|pat|sub|pid|mrn)(?:[ _-]?id)?[ _=-]?|p(?=\d{{5}}))\d+", re.I)
# A mark in a file's name, and the pattern that gives all versions of a photo one key.
_AUGMENTED = {
    r"\.rf\.[0-9a-zA-Z]+\.": r"([^/]+)\.rf\.",
    r"[_-]aug(mented)?[_-]?\d*\.": r"([^/]+?)(?:[_-]aug(?:mented)?[_-]?\d*)?\.\w+$",
    r"-edited\.": r"(.+?)(?:-edited)?\.\w+$",
}
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+[eE]\+?|[eE]\+)[0-9]+")
_SPREADSHEET_DIGITS = 15  # it writes zeros for the rest
_LARGEST_EXACT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}


def data_refusals(
    training: Records,
    held_out: Records | None,
    config: DataSettings,
    cache_dir: Path | None,
    base_run: Path | None = None,
    candidates: Records | None = None,
) -> Iterator[Refusal]:
    """Check a job's keys, and that its private data is apart from its held-out, public and earlier data.

    Args:
        training: The data to train on.
        held_out: The data to score on, if there is any.
        config: The job's settings, which may name public data and an account.
        cache_dir: Where copies of that public data go.
        base_run: The private folder of the run that made the base model.
        candidates: The public images of `dpclip prototypes`.

    Returns:
        The refusals, accepted or not. What cannot be accepted raises `UserError`.
    """
    budget = config.as_a(BudgetConfig)
    private = [training] if held_out is None or config.eval_public else [training, held_out]
    charged = charged_data(training, held_out, config)
    for scored in charged[1:]:
        require_private_scores_possible(training, scored)
        row_checks.require_independent_units(scored)
    if budget.method != "nonprivate":
        for side in private:
            yield from key_refusals(side)
    for side in filter(None, [training, held_out]):
        yield from layout_refusals(side)
    for scored in private[1:]:
        yield from held_out_refusals(training, scored)

    named = {
        "--eval-public": held_out if config.eval_public else None,
        "--negatives": read_negatives(config, cache_dir),
        "--public-eval-data": read_public_set(config.as_a(ScoringSettings), cache_dir),
        "--candidates": candidates,
    }
    if public := {flag: records for flag, records in named.items() if records is not None}:
        for side in private:
            yield from _public_refusals(public, side)
        for run in dict.fromkeys(filter(None, [base_run, *_runs_of_account(budget.account)])):
            _require_not_in_run(public, run, config)
        _require_not_in_roster(public, budget.account, config)
        if base_run and overlap.had_guarantee(base_run):
            for side in overlap.data_of_run(base_run):
                yield from _public_refusals(public, side)
    if base_run and budget.disjoint_units:
        yield from disjoint_refusals(base_run, charged)


def charged_data(training: Records, held_out: Records | None, config: DataSettings) -> list[Records]:
    """Return the data that a job spends its budget on: `training`, and `held_out` if it is scored privately."""
    is_paid_comparison = isinstance(config, CompareConfig) and config.account
    is_scored_privately = is_paid_comparison or config.as_a(BudgetConfig).private_scores
    return [training, held_out] if held_out and is_scored_privately else [training]


def key_refusals(records: Records) -> Iterator[Refusal]:
    """Yield every sign that one person or one photo is in several units, or several people in one."""
    names = list(filter(None, dict.fromkeys(records.image_names)))
    unit = records.columns.unit
    covered = f"each {unit!r}" if unit else "single images"
    for what, flags in (*_people_in_columns(records), *_people_elsewhere(records), *_people_in_paths(records, names)):
        remedy = "make it a column of its own, and name that with --unit-column"
        remedy = f"give {as_flags(flags, records.settings)}" if flags else remedy
        reason = f"{what} looks like a person's id, but ε would cover {covered}, not people."
        yield Refusal("person-key", f"{reason} To cover each person, {remedy}.", flags)
    for mark, pattern in _AUGMENTED.items():
        marked = next(filter(re.compile(mark).search, names), None)
        if marked and _spans_units(records.keys_by(pattern), records):
            yield Refusal(
                "augmented-copies",
                f"Names such as {marked!r} show versions of one photo in several units, so ε would cover no photo as a "
                f"whole. Give --unit-pattern {shlex.quote(pattern)}, or keep one version of each.",
                {"unit_pattern": pattern},
            )
    yield from spelling_refusals(records)
    yield from _shared_image_refusals(records)
    yield from _merged_record_refusals(records)


def names_a_person(column: str) -> bool:
    """Return whether a column's name is that of a person's id."""
    return bool(_PERSON_COLUMN.fullmatch(folded(column)))


def _people_in_columns(records: Records) -> Iterator[tuple[str, dict[str, str]]]:
    """This and the next two yield what looks like a person's id, with the flag that would make it the key."""
    columns = records.columns
    for name in columns.header:
        if name in (columns.key, columns.image):
            continue
        if columns.unit:
            is_sign = names_a_person(name) and _spans_units(records.keys_in(name), records)
        else:
            is_group = _GROUP_COLUMN.fullmatch(folded(name)) is not None
            is_sign = names_a_person(name) or (is_group and _spans_units(records.keys_in(name), records))
        if is_sign:
            yield f"Column {name!r}", {"unit_column": name}


def _people_elsewhere(records: Records) -> Iterator[tuple[str, dict[str, str]]]:
    """Within a column, around a document's records, or in the names of tables and shards."""
    table, unit = records.table, records.columns.unit
    for name in records.columns.header:
        cells = records.nested_cells(name)
        for path in dict.fromkeys(path for cell in cells for path, _ in leaves(parsed(cell), quoted(name))):
            if path.rstrip("[]") != quoted(name) and leads_to_a_person(path):
                values = [key_text(cell).strip("[]") for cell in records.cells_at(path)] if unit else []
                if not unit or _spans_units(values, records):
                    yield f"The field {path!r}", {"unit_column": path}
    for name in () if unit and leads_to_a_person(unit) else sorted(filter(names_a_person, table.outer_fields)):
        yield f"The field {name!r}, outside the records that are read,", {}
    people = {match[0] for file, _ in table.parts for match in _PERSON_IN_PATH.finditer(file.name) if len(match[1]) > 1}
    if len(people) > 1 and not unit:
        yield f"{min(people)!r} in a file's name", {}


def leads_to_a_person(path: str) -> bool:
    """Return whether a column or a path ends as a person's id does, such as `meta.patient.id`."""
    *_, parent, last = (name.strip('[]"') for name in f".{path}".split("."))
    return names_a_person(last) or names_a_person(parent + last)


def _people_in_paths(records: Records, names: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    prefixes = dict.fromkeys(prefix for name in names for prefix in _PERSON_IN_PATH.findall(name))
    folders = dict.fromkeys(folder for name in names for folder in _FOLDER_OF_PEOPLE.findall(name))
    # A bare p may number products, and subjects/ may hold topics, so there a value must be in two units.
    is_clear = {rf"({re.escape(own)}\d{'+' if len(own) > 1 else '{5,}'})": len(own) > 1 for own in prefixes}
    is_clear |= {rf"{folder}[/\\]([^/\\]+)[/\\]": False for folder in folders}
    for pattern in is_clear:
        keys = records.keys_by(pattern)
        if len(set(keys)) == 1:  # a folder above all the data
            continue
        if (is_clear[pattern] and not records.columns.unit) or _spans_units(keys, records):
            yield f"{next(filter(None, keys))!r} in the image's path", {"unit_pattern": pattern}


def _spans_units(values: Sequence[str], records: Records) -> bool:
    """Whether one of the rows' `values` is in two units."""
    pairs = {(value, key) for value, key in zip(values, records.unit_keys, strict=False) if value}
    return len(pairs) > len({value for value, _ in pairs})


def spelling_refusals(records: Records, *beside: Records) -> Iterator[Refusal]:
    """Yield refusals for keys that split or merge people, also between `records` and those `beside` them."""
    if (column := records.columns.key) is None:
        return
    keys = [str(key) for key in dict.fromkeys(records.unit_keys)]
    spellings = {normalised(str(key)): str(key) for other in beside for key in dict.fromkeys(other.unit_keys)}
    twins = [f"{first!r} and {key!r}" for key in keys if (first := spellings.setdefault(normalised(key), key)) != key]
    if twins:
        yield Refusal(
            "key-spelling",
            f"{len(twins)} keys in {column!r} differ from another only in leading zeros, punctuation, accents or case, "
            f"such as {', '.join(twins[:_KEYS_LISTED])}. One person under two keys has no guarantee. Spell them alike.",
        )
    if vague := [key for key in keys if key.casefold() in PLACEHOLDERS] + _rounded_keys(records, column, keys):
        yield Refusal(
            "placeholder-key",
            f"Some keys in {column!r} look like missing values or rounded numbers: {listing(vague[:_KEYS_LISTED])}. "
            "Such a key may stand for several people, or for one who has another. Put the real keys there, as text.",
        )


def _rounded_keys(records: Records, column: str, keys: Sequence[str]) -> list[str]:
    found = list(filter(_SCIENTIFIC.fullmatch, keys))
    integers = list(filter(str.isdecimal, keys))
    long = [key for key in integers if len(key) > _SPREADSHEET_DIGITS]
    if not any(key[_SPREADSHEET_DIGITS:].strip("0") for key in long):
        found += long
    schema = records.table.rows.data.schema
    if column in schema.names and (limit := _LARGEST_EXACT.get(schema.field(column).type)):
        found += [key for key in integers if int(key) >= limit]
    return found


def _shared_image_refusals(records: Records) -> Iterator[Refusal]:
    """For one image under several keys, and one image id on several images."""
    rows, columns = records.first_rows_of_images(), records.columns
    copies = Counter(image for _, image in rows)
    if repeats := len(rows) - len(copies):
        [(commonest, most)] = copies.most_common(1)
        if columns.unit or most > _MOST_COPIES or repeats > _ACCIDENTAL_SHARE * len(copies):
            first, second, *_ = (records.place(row) for (_, image), row in rows.items() if image == commonest)
            yield Refusal(
                "shared-image",
                f"{repeats} images repeat another under a different key, as at {first} and {second}. Either one person "
                "has two keys, or ε would not cover that image as a whole. Give its copies one key, or remove them.",
            )
    if columns.unit or (column := columns.key) is None or records.table.samples is not None:
        return
    if ids := [key for key, images in Counter(key for key, _ in rows).items() if images > 1]:
        first, second, *_ = (records.place(row) for (key, _), row in rows.items() if key == ids[0])
        yield Refusal(
            "shared-id",
            f"{len(ids)} ids in {column!r} name several images, as at {first} and {second}, so ε would not hold "
            f"for one image. Give each image its own id or, if those belong together, give --unit-column {column}.",
        )


def _merged_record_refusals(records: Records) -> Iterator[Refusal]:
    """For records of several images that differ, and have one key since they share the first."""
    if records.table.samples is None or records.columns.key:
        return
    samples, images = records.table.samples[records.table_rows].tolist(), defaultdict[int, set[object]](set)
    for sample, image in zip(samples, records.image_digests(), strict=True):
        images[sample].add(image)
    first_rows = first_places(records.unit_keys)
    for row, key in enumerate(records.unit_keys):
        if images[samples[first_rows[key]]] != images[samples[row]]:
            yield Refusal(
                "shared-image",
                f"The records at {records.place(first_rows[key])} and {records.place(row)} differ, but would be one "
                "unit, since their first image by name is the same. Give --unit-column, or --exclude that image.",
            )
            return


def held_out_refusals(training: Records, held_out: Records) -> Iterator[Refusal]:
    """Yield the signs that private held-out data has people who are trained on, and cannot be told by their keys."""
    if held_out.missing_unit:
        yield Refusal(
            "held-out-key",
            f"{held_out.missing_unit} The held-out data needs the training data's keys, or its people may be "
            "trained on too. Add them, use --eval-fraction, or give --eval-public if it is public.",
        )
    if training.columns.unit and held_out.columns.unit:
        yield from spelling_refusals(held_out, training)
    shared, units = trained_on(training, held_out), set(held_out.unit_keys)
    copied = _copies_under_other_keys(training, held_out, shared)
    if shared == units:
        yield Refusal(
            "held-out-overlap",
            "Every held-out unit is trained on too, so the scores would flatter the model. "
            "Give other --eval-data, or use --eval-fraction.",
        )
    elif (copied and held_out.columns.unit) or len(copied) > _ACCIDENTAL_SHARE * len(units):
        yield Refusal(
            "shared-image" if held_out.columns.unit else "held-out-overlap",
            f"{len(copied)} held-out images are trained on under another key, as at {_places(held_out, copied[:2])}. "
            "A unit may have two keys, and scores would flatter the model. Give the copies one key, or remove them.",
        )


def _copies_under_other_keys(training: Records, held_out: Records, shared: set[object]) -> list[int]:
    known = set(training.image_digests())
    return [
        row for (key, image), row in held_out.first_rows_of_images().items() if image in known and key not in shared
    ]


def require_private_scores_possible(training: Records, held_out: Records) -> set[object]:
    """Return the keys of the held-out units that are trained on too. Refuse unless the rest are known not to be."""
    require_every_key(held_out)
    if not overlap.have_one_kind_of_key(training, held_out):
        own, other = (side.columns.key or "the image itself" for side in (held_out, training))
        raise UserError(
            f"The held-out data has another definition of a unit: its key is {own}, and the training data's is "
            f"{other}. Give both the same key column, or use --eval-fraction."
        )
    shared = trained_on(training, held_out)
    if not (scored := set(held_out.unit_keys) - shared):
        raise UserError("Every held-out unit is trained on too. Give other --eval-data, or use --eval-fraction.")
    # Leaving copies out would let one training unit remove several others.
    copied = [] if held_out.columns.unit else _copies_under_other_keys(training, held_out, shared)
    if len({held_out.unit_keys[row] for row in copied}) > _ACCIDENTAL_SHARE * len(scored):
        raise UserError(
            "Held-out images are trained on too, under other keys, so their scores would need more than ε. "
            "Keep each image on one side, or use --eval-fraction."
        )
    return shared


def require_every_key(scored: Records) -> None:
    """Refuse to score data privately if it lacks the keys that the settings name."""
    if scored.missing_unit:
        raise UserError(
            f"{scored.missing_unit} Private scores need each row's unit, or their ε would be false. "
            "Give the scored data the same keys as the training data."
        )


def _public_refusals(public: dict[str, Records], private: Records) -> Iterator[Refusal]:
    """Shared rows are refused and never left out, since the public data would then depend on the private."""
    columns, known = private.columns, overlap.UnitRecord.of([private])
    for flag, records in public.items():
        if columns.unit:
            rows = overlap.rows_with_keys(records, known.keys, columns.key, columns.pattern)
        else:
            ids = trained_on(private, records) if columns.key else set()
            rows = [row for row, key in enumerate(records.unit_keys) if key in ids]
        _require_none(rows, "a key of the private data", records, flag)
        for name in filter(names_a_person, records.columns.header):
            if rows := overlap.rows_with_keys(records, known.keys, name):
                yield Refusal(
                    "look-alikes",
                    f"Column {name!r} of {flag} has keys of the private data, as at {_places(records, rows[:2])}. "
                    "If those are the same people, remove their rows from it.",
                )
        _require_none(overlap.rows_with_images(records, known.images), "an image of the private data", records, flag)

        alike, certain = overlap.look_alikes(records, private)
        fewest = min(len(row_checks.first_rows(side)) for side in (private, records))
        copied = {records.image_keys[row][1] for row in (alike if 2 * len(alike) > fewest else certain)}
        rows = [row for row, (_, image) in enumerate(records.image_keys) if image in copied]
        _require_none(rows, "a private image, saved again", records, flag)
        if len(alike) > _ACCIDENTAL_SHARE * fewest:
            yield Refusal(
                "look-alikes",
                f"{len(alike)} images of {flag} look like private ones, as at {_places(records, alike)}. "
                "If they are copies, remove them from it.",
            )


def _require_not_in_run(public: dict[str, Records], run: Path, units: UnitSettings) -> None:
    protected = overlap.units_of_run(run, list(public.values())).protected
    for flag, records in public.items():
        rows = overlap.rows_with_images(records, protected)
        rows += overlap.rows_with_keys(records, protected, units.unit_column, units.unit_pattern)
        _require_none(sorted(set(rows)), f"a key or an image that was private in {run.parent}", records, flag)


def _require_not_in_roster(public: dict[str, Records], path: str | None, units: UnitSettings) -> None:
    """A per-unit account knows its people even when their rows and runs are deleted."""
    with suppress(PlanError):  # paying says what is wrong with the account
        if path and (account := Account(path)).cap.per_unit:
            roster, known = account.roster, frozenset(account.roster.spellings[:, 0].tolist())

            def hashed(key: str) -> int:
                return roster.hashed(spellings(key)).item(0)

            for flag, records in public.items():
                rows = overlap.rows_with_keys(records, known, units.unit_column, units.unit_pattern, hashed)
                _require_none(rows, f"a key that is private in the account {account.folder}", records, flag)


def _runs_of_account(account: str | None) -> list[Path]:
    """The private folders that are still in place, and that this user may read."""
    with suppress(PlanError):  # paying says what is wrong with the account
        entries = Account(account).entries if account else []
        folders = (Path(entry.about["run"], "private").resolve() for entry in entries)
        return [private for private in folders if os.access(private, os.R_OK | os.X_OK)]
    return []


def _require_none(rows: list[int], what: str, public: Records, flag: str) -> None:
    if rows:
        raise UserError(
            f"{flag} is for public data, but {len(rows)} of its rows have {what}: {_places(public, rows)}. "
            f"Give data that holds nothing private, or drop {flag}."
        )


def _places(records: Records, rows: list[int]) -> str:
    listed = "; ".join(map(records.place, rows[:_PLACES_LISTED]))
    return f"{listed} and more" if len(rows) > _PLACES_LISTED else listed


def disjoint_refusals(base_run: Path, sides: Sequence[Records]) -> Iterator[Refusal]:
    """Check --disjoint-units for a job's private `sides`, against the run whose private folder is `base_run`."""
    own, earlier = overlap.UnitRecord.of(sides), overlap.units_of_run(base_run, sides)
    keys, images = len(own.keys & earlier.keys), len(own.images & earlier.images)
    fewest = min(len(own.images), len(earlier.images))
    found = f"--disjoint-units is untrue: {keys} keys and {images} images here were in the run {base_run.parent}."
    if keys or (images and not (own.keys and earlier.keys)) or 2 * images > fewest:
        raise UserError(f"{found} Drop it, and the two budgets are added.")
    if images:
        yield Refusal("shared-image", f"{found} Drop it, or remove those images.")
    earlier_data = overlap.data_of_run(base_run)
    alike = sum(len(overlap.look_alikes(side, theirs)[0]) for theirs in earlier_data for side in sides) - images
    found = f"{alike} images here look like those of the run {base_run.parent}, saved again, despite --disjoint-units."
    if 2 * alike > fewest:
        raise UserError(f"{found} Drop it, and the two budgets are added.")
    if alike > _ACCIDENTAL_SHARE * fewest:
        yield Refusal("look-alikes", f"{found} If they are copies, drop it or remove them.")
