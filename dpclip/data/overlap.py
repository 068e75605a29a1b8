"""What private data must not share with public data, nor training data with held-out data."""

import logging
from collections.abc import Container, Iterable, Iterator

from dpclip.data import copies, survey
from dpclip.data.columns import by_name
from dpclip.data.images import Unreadable
from dpclip.data.key_checks import STOCK_IMAGES, misspelt_keys, person_columns
from dpclip.data.keys import normalised
from dpclip.data.records import Records
from dpclip.utils.errors import UserError
from dpclip.utils.refusals import Refusal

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
        fewest = min(len(survey.first_rows(part)) for part in (side, public))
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
        rows = survey.first_rows(records)
    else:
        rows = [row for (key, _), row in records.first_rows_of_images().items() if key in keys]
    looked_at = survey.look_at(records, rows, copies.thumbnail)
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


def untrained_part(training: Records, held_out: Records) -> Records:
    """`held_out` without the units that are trained on too, which would flatter the model. If all are, it stays."""
    return without_units(held_out, trained_on(training, held_out))


def without_units(held_out: Records, shared: set[object]) -> Records:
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
    """Signs that private held-out data holds people who are trained on, and that `untrained_part` cannot tell them."""
    if held_out.missing_unit:
        yield Refusal(
            "held-out-key",
            f"{held_out.missing_unit} The held-out data needs the training data's keys, or its people may be "
            "trained on too. Add them, use --eval-fraction, or give --eval-public if it is public.",
        )
    if training.columns.unit and held_out.columns.unit:
        yield from misspelt_keys(held_out, training)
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
