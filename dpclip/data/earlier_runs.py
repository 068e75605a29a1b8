"""A job's data against that of earlier runs: the one that made its base model, and those of its account."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dpclip.config.data import UnitSettings
from dpclip.data.key_checks import STOCK_IMAGES
from dpclip.data.overlap import keys_by_rule, public_refusals, require_none, rows_like
from dpclip.data.records import Records
from dpclip.data.unit_record import UnitRecord, data_of_run, had_guarantee, image_hash, key_hash, units_of_run
from dpclip.privacy.account import Account
from dpclip.privacy.events import PlanError
from dpclip.utils.errors import UserError
from dpclip.utils.refusals import Refusal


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
