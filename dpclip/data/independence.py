"""Refusals that need the keys: cases in which one unit's presence could change how the others are read."""

from itertools import islice
from typing import TYPE_CHECKING

from dpclip.data.images.files import ImageFiles
from dpclip.data.table import Table
from dpclip.errors import UserError

if TYPE_CHECKING:
    from dpclip.data.records import Records


def require_independent_units(records: "Records", table: Table) -> None:
    """For training data, whose units the guarantee is about."""
    if refusal := table.unfit_for_training():
        raise UserError(refusal)
    _require_nothing_shared(records, table)
    _require_nothing_displaced(records, table)
    _require_nothing_shadowed(records)


def _require_nothing_shared(records: "Records", table: Table) -> None:
    for first, second, what in table.shared:
        if records.unit_keys[first] != records.unit_keys[second]:
            raise UserError(
                f"Two units share {what}: {records.place(first)} and {records.place(second)}. "
                "Give each its own or, if they are one person's, make them one unit with --unit-column."
            )


def _require_nothing_displaced(records: "Records", table: Table) -> None:
    """Where one file or sheet takes precedence over others, a unit that brings it would displace everyone else.

    What is read then is that unit alone, so only tables of one unit need be refused.
    """
    if any(key != records.unit_keys[0] for key in records.unit_keys):
        return
    files = (records.files.find(known) for _, known in records.image_keys if isinstance(known, str))
    # Rows under one key could name everyone else's images, and so pass them for their own.
    own = set() if records.columns.key else {file.resolve() for file in files if file}
    for other in (other for find in table.passed_over for other in find()):
        if isinstance(other, str) or other.resolve() not in own:
            raise UserError(
                f"The training data would be a single unit, while {str(other)!r} is passed over. "
                "Point --data at the files that are meant, or move that unit in with the others."
            )


def _require_nothing_shadowed(records: "Records") -> None:
    """The first root that has a path wins, so one unit's files there could take the place of the others'."""
    for first, second in records.files.rivals(known for _, known in records.image_keys if isinstance(known, str)):
        raise UserError(
            f"A row may mean {str(first)!r} or {str(second)!r}, which differ. "
            "Give the folder that the paths are relative to with --image-root, or move one of the files away."
        )


def require_one_root(records: "Records", table: Table) -> None:
    """A lone table's images are looked for beside it. A table in a second folder must not lose them in silence."""
    if len({file.parent for file, _ in table.parts}) < 2:
        return
    images = (known for _, known in records.image_keys)
    for file, count in table.parts:
        beside = ImageFiles([file.parent])
        for path in [path for path in islice(images, count) if isinstance(path, str)]:
            if (near := beside.find(path)) and not ((found := records.files.find(path)) and found.samefile(near)):
                raise UserError(
                    f"{str(file)!r} names {path!r}, which lies beside it, but the tables are in several folders. "
                    "Make all their paths relative to one folder, and give that with --image-root."
                )
