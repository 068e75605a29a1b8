"""All that is checked of a job's data before it spends. `train`, `prototypes` and `inspect` share it."""

import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import pyarrow as pa

from dpclip.config import DPConfig, Lines
from dpclip.config.data import DataSettings, UnitSettings
from dpclip.data import copies, row_checks
from dpclip.data.captions import Captions
from dpclip.data.columns import by_name
from dpclip.data.images import Unreadable
from dpclip.data.keys import PLACEHOLDERS, normalised
from dpclip.data.names import folded
from dpclip.data.overlap import UnitRecord, data_of_run, had_guarantee, image_hash, key_hash, units_of_run
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives, read_public_set
from dpclip.data.table import Places
from dpclip.privacy.account import Account
from dpclip.privacy.events import PlanError
from dpclip.utils.errors import UserError, listing
from dpclip.utils.refusals import Refusal

_LEAST_USABLE = 0.1  # of the units


def charged_data(training: Records, held_out: Records | None, config: object) -> list[Records]:
    """The data that a job spends its budget on."""
    return [training, held_out] if held_out and _scores_privately(config) else [training]


def _scores_privately(config: object) -> bool:
    given = vars(config).get
    return bool(given("private_scores") or (given("methods") and given("account")))  # a sweep that is paid for


def data_refusals(
    training: Records,
    held_out: Records | None,
    config: DataSettings,
    cache_dir: Path | None,
    base_run: Path | None = None,
    candidates: Records | None = None,
) -> Iterator[Refusal]:
    """Yield what would make the stated ε or the scores untrue. What cannot be accepted raises `UserError`.

    Args:
        training, held_out: As `read_splits` gave them.
        config: The job's settings, which may name public data.
        cache_dir: For copies of that data.
        base_run: The private folder of the run that made the base model.
        candidates: The public images of `dpclip prototypes`.
    """
    private = [training] if held_out is None or config.eval_public else [training, held_out]
    if held_out is not None and _scores_privately(config):
        require_private_scores_possible(training, held_out)
    for side in private if getattr(config, "method", None) != "nonprivate" else ():
        yield from key_refusals(side)
    if held_out is not None and not config.eval_public:
        yield from held_out_refusals(training, held_out)
    named = {
        "--eval-public": held_out if config.eval_public else None,
        "--negatives": read_negatives(config, cache_dir),
        "--public-eval-data": read_public_set(config, cache_dir),
        "--candidates": candidates,
    }
    public = {flag: records for flag, records in named.items() if records is not None}
    for flag, records in public.items():
        yield from public_refusals(private, records, flag)
    yield from earlier_data_refusals(public, base_run, config)
    if base_run and getattr(config, "disjoint_units", False):
        yield from disjoint_refusals(base_run, charged_data(training, held_out, config))


def training_text_refusals(records: Records, texts: Sequence[Lines], config: DPConfig) -> Iterator[Refusal]:
    """The same, for the captions or prompts of each row of a run."""
    if found := list(text_refusals(records, texts)):
        yield from found
        return
    has_other_texts = config.negatives not in (None, "sketch")
    first = next((own[0] for own in texts if own), "")
    is_one_text = first and all(text == first for own in texts for text in own)
    if is_one_text and not has_other_texts and (config.epsilon or config.share) and config.insecure_seed is None:
        yield Refusal(
            "no-text",
            f"Every caption is {first[:60]!r}, so no pair has a negative, and the budget would go to noise. "
            "Check --caption-column, --label-column and --labels.",
        )


def text_refusals(records: Records, texts: Sequence[Lines]) -> Iterator[Refusal]:
    """The same, for a job that would have next to nothing to learn from. `texts` are each row's."""
    is_filler = all(text.casefold() in PLACEHOLDERS for own in texts for text in own)
    yield from usable_unit_refusals(records, () if is_filler else _counts(texts), "a caption or a listed label")


def usable_unit_refusals(records: Records, is_usable: Iterable[object], what: str) -> Iterator[Refusal]:
    """`is_usable` says for each row whether it has `what`."""
    usable, units = len(set(compress(records.unit_keys, is_usable))), len(set(records.unit_keys))
    if usable < _LEAST_USABLE * units:
        yield Refusal(
            "no-text",
            f"Only {usable} of {units} units have {what}, so the budget would go to noise. "
            "Check --caption-column, --label-column and --labels.",
        )


def missing_text_warning(records: Records, texts: Sequence[Lines]) -> str | None:
    """A warning for the owner, if there are any."""
    if unused := [row for row, count in enumerate(_counts(texts)) if not count]:
        return (
            f"{len(unused)} rows have no caption or known label, such as {records.place(unused[0])}. "
            "Their units count in N, but these rows teach nothing."
        )
    return None


def _counts(texts: Sequence[Lines]) -> list[int]:
    return texts.counts().tolist() if isinstance(texts, Captions) else list(map(len, texts))


STOCK_IMAGES = 0.01  # the share of images that ordinary data repeats by accident, as COCO does
_MOST_COPIES = 4  # of one such image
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
# These may count rows, and are a sign only where a value repeats.
_GROUP_COLUMN = re.compile(
    r"u?id|(case|study|exam|encounter|visit|admission|accession|household|family)(id|uid|number)"
)
_FOLDERS_OF_PEOPLE = re.compile(rf"(?<![^/\\])((?:{_PEOPLE})s|people)[/\\][^/\\]+[/\\]", re.I)
_PERSON_IN_PATH = re.compile(rf"(?<![a-z])((?:{_PEOPLE}|pat|sub|pid|mrn)(?:[ _-]?id)?[ _=-]?|p(?=\d{{5}}))\d+", re.I)
# A mark in a file's name, and the pattern that gives all versions of a photo one key.
_VERSIONS = {
    r"\.rf\.[0-9a-zA-Z]+\.": r"([^/]+)\.rf\.",
    r"[_-]aug(mented)?[_-]?\d*\.": r"([^/]+?)(?:[_-]aug(?:mented)?[_-]?\d*)?\.\w+$",
}
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+[eE]\+?|[eE]\+)[0-9]+")
_SPREADSHEET_DIGITS = 15  # it writes zeros for the rest
_LARGEST_EXACT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
_EXAMPLES = 5


def key_refusals(records: Records) -> Iterator[Refusal]:
    """Every sign that one person or one photo is in several units, or several people in one."""
    yield from _person_in_columns(records)
    if not records.columns.unit:
        yield from _person_out_of_reach(records)
    names = [name or "" for name in records.image_names]
    yield from _person_in_paths(records, names)
    yield from _versions(records, names)
    yield from spelling_refusals(records)
    yield from _shared_images(records)
    yield from _shared_ids(records)


def _covered(records: Records) -> str:
    unit = records.columns.unit
    return f"ε would cover {f'each {unit!r}' if unit else 'single images'}, not people"


def person_columns(records: Records) -> list[str]:
    return [name for name in records.columns.header if _PERSON_COLUMN.fullmatch(folded(name))]


def _person_in_columns(records: Records) -> Iterator[Refusal]:
    columns = records.columns
    for name in (name for name in columns.header if name not in (columns.key, columns.image)):
        is_person = _PERSON_COLUMN.fullmatch(folded(name))
        is_id = _GROUP_COLUMN.fullmatch(folded(name)) and not columns.unit
        if (is_person and not columns.unit) or ((is_person or is_id) and _spans_units(records.keys_in(name), records)):
            yield Refusal(
                "person-key",
                f"Column {name!r} looks like a person's id, but {_covered(records)}. "
                f"To cover each person, give --unit-column {shlex.quote(name)}.",
            )


def _person_out_of_reach(records: Records) -> Iterator[Refusal]:
    """Where no flag could name it: within a column, or in the names of tables and shards."""
    table, remedy = records.table, "Make it a column of its own, and name that with --unit-column."
    inner = {(column.name, field) for column in table.rows.data.schema for field in _field_names(column.type)}
    found = [
        f"{field!r} within column {name!r}"
        for name, field in sorted(inner | table.inner_fields)
        if _PERSON_COLUMN.fullmatch(folded(field))
    ]
    files = table.place.files if isinstance(table.place, Places) else []
    people = {match[0] for file in files for match in _PERSON_IN_PATH.finditer(Path(file).name) if len(match[1]) > 1}
    for what in [*found, *([f"{min(people)!r} in a file's name"] if len(people) > 1 else [])]:
        yield Refusal("person-key", f"{what} looks like a person's id, but {_covered(records)}. {remedy}")


def _field_names(kind: pa.DataType) -> Iterator[str]:
    for field in kind if pa.types.is_struct(kind) else ():
        yield field.name
        yield from _field_names(field.type)


def _person_in_paths(records: Records, names: Sequence[str]) -> Iterator[Refusal]:
    distinct = dict.fromkeys(names)
    numbered = dict.fromkeys(prefix for name in distinct for prefix in _PERSON_IN_PATH.findall(name))
    folders = dict.fromkeys(folder for name in distinct for folder in _FOLDERS_OF_PEOPLE.findall(name))
    # A folder above all the data has one value, a bare p may number products, and subjects/ may hold topics.
    patterns = {rf"({re.escape(prefix)}\d+)": len(prefix) > 1 for prefix in numbered}
    for pattern, is_clear in (patterns | {rf"{folder}[/\\]([^/\\]+)[/\\]": False for folder in folders}).items():
        keys = records.keys_by(pattern)
        is_telling = len(set(keys)) > 1 and is_clear and not records.columns.unit
        if is_telling or (len(set(keys)) > 1 and _spans_units(keys, records)):
            yield Refusal(
                "person-key",
                f"{next(filter(None, keys))!r} in the image's path looks like a person's id, but {_covered(records)}. "
                f"To cover each person, give --unit-pattern {shlex.quote(pattern)}.",
            )


def _versions(records: Records, names: Sequence[str]) -> Iterator[Refusal]:
    for mark, pattern in _VERSIONS.items():
        marked = next(filter(re.compile(mark).search, names), None)
        if marked and _spans_units(records.keys_by(pattern), records):
            yield Refusal(
                "augmented-copies",
                f"Names such as {marked!r} show versions of one photo in several units, so ε would cover no photo as a "
                f"whole. Give --unit-pattern {shlex.quote(pattern)}, or keep one version of each.",
            )


def _spans_units(values: Sequence[str], records: Records) -> bool:
    """Whether one of the rows' `values` is in two units."""
    pairs = {(value, key) for value, key in zip(values, records.unit_keys, strict=False) if value}
    return len(pairs) > len({value for value, _ in pairs})


def spelling_refusals(records: Records, *beside: Records) -> Iterator[Refusal]:
    """Keys that split or merge people, also between these records and those `beside` them."""
    if (column := records.columns.key) is None:
        return
    keys = [str(key) for key in dict.fromkeys(records.unit_keys)]
    first_spelt = {normalised(str(key)): str(key) for other in beside for key in dict.fromkeys(other.unit_keys)}
    twins = [f"{first!r} and {key!r}" for key in keys if (first := first_spelt.setdefault(normalised(key), key)) != key]
    if twins:
        yield Refusal(
            "key-spelling",
            f"{len(twins)} keys in {column!r} differ from another only in leading zeros, punctuation, accents or case, "
            f"such as {', '.join(twins[:_EXAMPLES])}. One person under two keys has no guarantee. Spell them alike.",
        )
    if vague := [key for key in keys if key.casefold() in PLACEHOLDERS] + _rounded(records, column, keys):
        yield Refusal(
            "placeholder-key",
            f"Some keys in {column!r} look like missing values or rounded numbers: {listing(vague[:_EXAMPLES])}. "
            "Such a key may stand for several people, or for one who has another. Put the real keys there, as text.",
        )


def _rounded(records: Records, column: str, keys: Sequence[str]) -> list[str]:
    found, whole = list(filter(_SCIENTIFIC.fullmatch, keys)), list(filter(str.isdecimal, keys))
    long = [key for key in whole if len(key) > _SPREADSHEET_DIGITS]
    if not any(key[_SPREADSHEET_DIGITS:].strip("0") for key in long):
        found += long
    schema = records.table.rows.data.schema
    if column in schema.names and (limit := _LARGEST_EXACT.get(schema.field(column).type)):
        found += [key for key in whole if int(key) >= limit]
    return found


def _shared_images(records: Records) -> Iterator[Refusal]:
    first_rows = records.first_rows_of_images()
    copies = Counter(digest for _, digest in first_rows)
    if not (repeats := len(first_rows) - len(copies)):
        return
    [(commonest, most)] = copies.most_common(1)
    if records.columns.unit or most > _MOST_COPIES or repeats > STOCK_IMAGES * len(copies):
        first, second, *_ = (records.place(row) for (_, digest), row in first_rows.items() if digest == commonest)
        yield Refusal(
            "shared-image",
            f"{repeats} images repeat another under a different key, as at {first} and {second}. Either one person has "
            "two keys, or ε would not cover that image as a whole. Give its copies one key, or remove them.",
        )


def _shared_ids(records: Records) -> Iterator[Refusal]:
    if records.columns.unit or (column := records.columns.key) is None or records.table.samples:
        return
    first_rows = records.first_rows_of_images()
    if repeated := [key for key, images in Counter(key for key, _ in first_rows).items() if images > 1]:
        first, second, *_ = (records.place(row) for (key, _), row in first_rows.items() if key == repeated[0])
        yield Refusal(
            "shared-id",
            f"{len(repeated)} ids in {column!r} name several images, as at {first} and {second}, so ε would not hold "
            f"for one image. Give each image its own id or, if those belong together, give --unit-column {column}.",
        )


logger = logging.getLogger(__name__)
_PLACES_LISTED = 10


def public_refusals(private: Iterable[Records], public: Records, flag: str) -> Iterator[Refusal]:
    """Check that `public`, which `flag` named, holds nothing of `private`.

    Raises `UserError` for a shared key or image. Leaving such rows out would make `public` depend on private data.
    """
    for side in private:
        require_none(_rows_with_keys_of(side, public), "a key of the private data", public, flag)
        for name in person_columns(public) if side.columns.unit else ():
            if rows := _rows_among(public.keys_in(name), side):
                yield Refusal(
                    "look-alikes",
                    f"Column {name!r} of {flag} has keys of the private data, as at {_places(public, rows[:2])}. "
                    "If those are the same people, remove their rows from it.",
                )
        require_none(_rows_with_images_of(side, public), "an image of the private data", public, flag)
        alike, certain = rows_like(side, public)
        fewest = min(len(row_checks.first_rows(part)) for part in (side, public))
        copied = {public.image_keys[row][1] for row in (alike if 2 * len(alike) > fewest else certain)}
        rows = [row for row, (_, image) in enumerate(public.image_keys) if image in copied]
        require_none(rows, "a private image, saved again", public, flag)
        if len(alike) > STOCK_IMAGES * fewest:
            yield Refusal(
                "look-alikes",
                f"{len(alike)} images of {flag} look like private ones, as at {_places(public, alike)}. "
                "If they are copies, remove them from it.",
            )


def require_none(rows: list[int], what: str, public: Records, flag: str) -> None:
    if rows:
        raise UserError(
            f"{flag} is for public data, but {len(rows)} of its rows have {what}: {_places(public, rows)}. "
            f"Give data that holds nothing private, or drop {flag}."
        )


def _places(records: Records, rows: list[int]) -> str:
    return "; ".join(map(records.place, rows[:_PLACES_LISTED])) + " and more" * (len(rows) > _PLACES_LISTED)


def keys_by_rule(records: Records, column: str | None, pattern: str | None) -> list[str]:
    """Each row's key under another source's rule. It is empty for a row that has none."""
    if pattern:
        return records.keys_by(pattern)
    return records.keys_in(same[0]) if column and (same := by_name(records.columns.header, [column])) else []


def _rows_with_keys_of(private: Records, other: Records) -> list[int]:
    if private.columns.unit:
        return _rows_among(keys_by_rule(other, private.columns.key, private.columns.pattern), private)
    shared = _ids_of_one_image(private, other)
    return [row for row, key in enumerate(other.unit_keys) if key in shared]


def _rows_among(keys: list[str], private: Records) -> list[int]:
    known = {normalised(str(key)) for key in set(private.unit_keys)}
    return [row for row, key in enumerate(keys) if key and normalised(key) in known]


def _ids_of_one_image(first: Records, second: Records) -> set[object]:
    """The image ids under which both have the same picture. An id alone is no proof: each export may count from 1."""
    if not all(side.columns.key and not side.columns.unit for side in (first, second)):
        return set()
    found: set[object] = {key for key, _ in first.first_rows_of_images().keys() & second.first_rows_of_images().keys()}
    doubtful = set(first.unit_keys).intersection(second.unit_keys) - found
    known: dict[object, list[copies.Thumbnail]] = {}
    for row, thumbnail in _thumbnails(first, doubtful):
        known.setdefault(first.unit_keys[row], []).append(thumbnail)
    for row, thumbnail in _thumbnails(second, known):
        if any(copies.matches([(row, thumbnail)], known[key := second.unit_keys[row]])):
            found.add(key)
    return found


def _rows_with_images_of(private: Records, other: Records) -> list[int]:
    """A path is no proof, since two folders may each have a 1.png, so images go by their bytes."""
    known = {digest for _, digest in private.first_rows_of_images()}
    return [row for row, digest in enumerate(other.image_digests()) if digest in known]


def rows_like(private: Records, public: Records) -> tuple[list[int], list[int]]:
    """The rows of `public` that look like a private image, and those of them that are equal or share its caption."""
    if not (known := dict(_thumbnails(public))):
        return [], []
    rows, alike, certain = list(known), set(), set()
    has_captions = private.columns.caption and public.columns.caption
    for own, place, is_equal in copies.matches(_thumbnails(private), list(known.values())):
        alike.add(row := rows[place])
        if is_equal or (has_captions and set(private.captions[own]) & set(public.captions[row])):
            certain.add(row)
    return sorted(alike), sorted(certain)


def _thumbnails(records: Records, keys: Container[object] | None = None) -> Iterator[tuple[int, copies.Thumbnail]]:
    """Of each distinct image, or of each image in the units with these `keys`."""
    if keys is None:
        rows = row_checks.first_rows(records)
    else:
        rows = [row for (key, _), row in records.first_rows_of_images().items() if key in keys]
    looked_at = row_checks.look_at(records, rows, copies.thumbnail)
    return ((row, found) for row, found in looked_at if not isinstance(found, Unreadable))


def have_one_kind_of_key(first: Records, second: Records) -> bool:
    """A person's, a COCO id, or the image's own."""
    return len({(side.columns.unit is None, side.columns.key is None) for side in (first, second)}) == 1


def trained_on(training: Records, held_out: Records) -> set[object]:
    """The keys of the units that have rows on both sides. Each follows from that unit's own rows."""
    if not have_one_kind_of_key(training, held_out):
        return set()
    if held_out.columns.key is None:  # two folders may each have a 1.png
        return {key for key, _ in held_out.first_rows_of_images().keys() & training.first_rows_of_images().keys()}
    if held_out.columns.unit is None:
        return _ids_of_one_image(training, held_out)
    return set[object](held_out.unit_keys) & set(training.unit_keys)


def drop_trained_units(training: Records, held_out: Records) -> Records:
    """`held_out` without the units that are trained on too, which would flatter the model. If all are, it stays."""
    return drop_units(held_out, trained_on(training, held_out))


def drop_units(held_out: Records, shared: set[object]) -> Records:
    """The same, given the keys of those units."""
    kept = [row for row, key in enumerate(held_out.unit_keys) if key not in shared]
    if not (shared and kept):
        return held_out
    logger.warning("%d held-out units are trained on too, and so are not scored.", len(shared))
    return held_out.subset(kept)


def require_private_scores_possible(training: Records, held_out: Records) -> set[object]:
    """Return the units that are `trained_on`. Raises `UserError` unless the rest are known not to be, as ε needs."""
    require_every_key(held_out)
    if not have_one_kind_of_key(training, held_out):
        own, other = (part.columns.key or "the image itself" for part in (held_out, training))
        raise UserError(
            f"The held-out data has another definition of a unit: its key is {own}, and the training data's is "
            f"{other}. Give both the same key column, or use --eval-fraction."
        )
    shared = trained_on(training, held_out)
    if not (scored := set(held_out.unit_keys) - shared):
        raise UserError("Every held-out unit is trained on too. Give other --eval-data, or use --eval-fraction.")
    # Leaving copies out would let one training unit remove several others.
    copied = () if held_out.columns.unit else _rows_with_images_of(training, held_out)
    if len({held_out.unit_keys[row] for row in copied} - shared) > STOCK_IMAGES * len(scored):
        raise UserError(
            "Held-out images are trained on too, under other keys, so their scores would need more than ε. "
            "Keep each image on one side, or use --eval-fraction."
        )
    return shared


def require_every_key(scored: Records) -> None:
    if scored.missing_unit:
        raise UserError(
            f"{scored.missing_unit} Private scores need each row's unit, or their ε would be false. "
            "Give the scored data the same keys as the training data."
        )


def held_out_refusals(training: Records, held_out: Records) -> Iterator[Refusal]:
    """Signs that private held-out data holds people who are trained on, and that `drop_trained_units` cannot tell them."""
    if held_out.missing_unit:
        yield Refusal(
            "held-out-key",
            f"{held_out.missing_unit} The held-out data needs the training data's keys, or its people may be "
            "trained on too. Add them, use --eval-fraction, or give --eval-public if it is public.",
        )
    if training.columns.unit and held_out.columns.unit:
        yield from spelling_refusals(held_out, training)
    shared, units = trained_on(training, held_out), set(held_out.unit_keys)
    known = {digest for _, digest in training.first_rows_of_images()}
    copied = [
        row for (key, image), row in held_out.first_rows_of_images().items() if image in known and key not in shared
    ]
    if shared == units:
        yield Refusal(
            "held-out-overlap",
            "Every held-out unit is trained on too, so the scores would flatter the model. "
            "Give other --eval-data, or use --eval-fraction.",
        )
    elif copied and held_out.columns.unit:
        yield Refusal(
            "shared-image",
            f"{len(copied)} held-out images are trained on under another key, as at {_places(held_out, copied[:2])}. "
            "One person may have two keys. Give the copies one key, or remove them.",
        )
    elif len(copied) > STOCK_IMAGES * len(units):
        yield Refusal(
            "held-out-overlap",
            f"{len(copied)} held-out images are trained on too, as at {_places(held_out, copied[:2])}, so the scores "
            "would flatter the model. Keep each image on one side, or use --eval-fraction.",
        )


def disjoint_refusals(base_run: Path, sides: Sequence[Records]) -> Iterator[Refusal]:
    """Check --disjoint-units for the job's private `sides`. Raises `UserError` where it is certainly untrue."""
    own, earlier = UnitRecord.of(sides), units_of_run(base_run, sides)
    keys, images = len(own.keys & earlier.keys), len(own.images & earlier.images)
    fewest, run = min(len(own.images), len(earlier.images)), base_run.parent
    found = f"--disjoint-units is untrue: {keys} keys and {images} images here were in the run {run}."
    if keys or (images and not (own.keys and earlier.keys)) or 2 * images > fewest:
        raise UserError(f"{found} Drop it, and the two budgets are added.")
    if images:
        yield Refusal("shared-image", f"{found} Drop it, or remove those images.")
    alike = sum(len(rows_like(theirs, side)[0]) for theirs in data_of_run(base_run) for side in sides) - images
    found = f"{alike} images here look like those of the run {run}, saved again, despite --disjoint-units."
    if 2 * alike > fewest:
        raise UserError(f"{found} Drop it, and the two budgets are added.")
    if alike > STOCK_IMAGES * fewest:
        yield Refusal("look-alikes", f"{found} If they are copies, drop it or remove them.")


def earlier_data_refusals(
    public: Mapping[str, Records], base_run: Path | None, config: UnitSettings
) -> Iterator[Refusal]:
    """Check that the `public` data, by its flag, holds nothing that the job's guarantee covers from before."""
    for private in dict.fromkeys([*filter(None, [base_run]), *_runs_of_account(config)]) if public else ():
        protected = units_of_run(private, [*public.values()]).protected
        theirs = data_of_run(private) if private == base_run and had_guarantee(private) else []
        for flag, records in public.items():
            rows = {
                row for row, image in enumerate(records.image_digests()) if image and image_hash(image) in protected
            }
            keys = keys_by_rule(records, config.unit_column, config.unit_pattern)
            rows |= {row for row, key in enumerate(keys) if key and key_hash(key) in protected}
            require_none(sorted(rows), f"a key or an image that was private in {private.parent}", records, flag)
            yield from public_refusals(theirs, records, flag)


def _runs_of_account(config: object) -> list[Path]:
    """The private folders that are still in place, and that this user may read."""
    with suppress(PlanError):  # paying says what is wrong with it
        entries = Account(path).entries if (path := vars(config).get("account")) else []
        folders = (Path(entry.about["run"], "private").resolve() for entry in entries)
        return [private for private in folders if os.access(private, os.R_OK | os.X_OK)]
    return []
