"""Which images a judgement's id names. A document is all the images that share an id."""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from itertools import chain

from dpclip.data.columns import named_column
from dpclip.data.images.files import without_url_syntax
from dpclip.data.keys import key_text
from dpclip.data.names import by_name, is_image_name
from dpclip.data.records import Records
from dpclip.evaluation.judgements import DOCUMENT_COLUMNS, require_one_spelling
from dpclip.utils.errors import UserError

_ID_COLUMNS = ("_id", *DOCUMENT_COLUMNS, "cocoid")
_FILE_PARTS = ("path", "file name", "stem")


@dataclass(frozen=True)
class Naming:
    """Where the documents' ids are: in a `column`, or else in that `part` of each image's path."""

    column: str | None = None
    part: str | None = None

    def __str__(self) -> str:
        return f"the image's {self.part}" if self.part else f"column {self.column!r}"

    @classmethod
    def choose(cls, sides: Sequence[Records], judged: AbstractSet[str], given: str | None) -> "Naming":
        """Return the one that finds the most `judged` ids in `sides`, of which the first is to be searched."""
        found = {naming: naming.matches(sides, judged) for naming in _candidates(sides[0], given)}
        counts = {naming: len(set(filter(None, matches))) for naming, matches in found.items()}
        best, *others = sorted(found, key=lambda naming: -counts[naming])
        # Row numbers match any small id, so the best count proves nothing against a rival that comes near it.
        for rival in (own for own in others if (own.column or best.column) and 2 * counts[own] >= counts[best]):
            if any(theirs not in (None, ours) for ours, theirs in zip(found[best], found[rival], strict=True)):
                first, second = (f"--id-column {own.column or sides[0].columns.image!r}" for own in (best, rival))
                raise UserError(
                    f"The ids of --qrels fit both {best} and {rival}, which name different images. "
                    f"Choose with {first} or {second}."
                )
        if counts[best] < len(judged):
            for naming in [best] if counts[best] else found:
                ids = dict.fromkeys(chain.from_iterable(map(naming.ids, sides)))
                require_one_spelling(judged - ids.keys(), ids, str(naming))
        if counts[best]:
            best._require_clear(sides[0])
        return best

    def ids(self, records: Records) -> list[str]:
        """Return each row's id, or "" where it has none."""
        if self.column is None:
            return [key_text(_part_of(name or "", self.part)) for name in records.image_names]
        if self.column in records.columns.header:
            return records.keys_in(self.column) or [""] * len(records)
        return list(map(key_text, records.cells_at(self.column))) or [""] * len(records)

    def matches(self, sides: Sequence[Records], judged: AbstractSet[str]) -> list[str | None]:
        """Return each row's id if it is judged, and else None."""
        return [own if own in judged else None for side in sides for own in self.ids(side)]

    def _require_clear(self, records: Records) -> None:
        """Refuse a row with no id, and an id that joins images which nobody meant to be one document."""
        ids = self.ids(records)
        if not all(ids):
            raise UserError(
                f"There is no id in {self} at {records.place(ids.index(''))}. Fill it in, or give another --id-column."
            )
        if self.column:
            records.table.require_undisputed(self.column)
            sources: Sequence[object] = [str(cell).strip() for cell in records.cells_at(self.column)]
            fault = "is spelt in two ways, such as 17 and 17.0. Spell it alike, or give each document its own"
        else:
            sources = [image for _, image in records.image_keys]
            fault = "names different files. Use whole paths in --qrels, or give an --id-column"
        first_rows: dict[str, int] = {}
        for row, own in enumerate(ids):
            if sources[first := first_rows.setdefault(own, row)] != sources[row]:
                raise UserError(f"At {records.place(first)} and {records.place(row)}, {own[:60]!r} in {self} {fault}.")


def _candidates(records: Records, given: str | None) -> list[Naming]:
    header, of_files = records.columns.header, [Naming(part=part) for part in _FILE_PARTS]
    if given is None:
        return [Naming(column) for column in by_name(header, _ID_COLUMNS) if column != records.columns.image] + of_files
    if not by_name(header, [given]) and records.cells_at(given):  # a path into nested fields
        return [Naming(given)]
    column = named_column(header, given, "--id-column")
    return of_files if column == records.columns.image else [Naming(column)]


def _part_of(path: str, part: str | None) -> str:
    if part == "path":
        return path
    name = without_url_syntax(path).replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if part == "stem" and is_image_name(name) else name
