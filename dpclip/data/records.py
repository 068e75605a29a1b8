"""A table's rows as keys, images, captions and labels."""

import hashlib
import os
import posixpath
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import ClassLabel
from PIL import Image

from dpclip.config import EvalConfig, Lines
from dpclip.data import labels
from dpclip.data.columns import choose_columns
from dpclip.data.images import decode
from dpclip.data.table import Table, key_text
from dpclip.errors import UserError

Key = str | bytes | tuple[str, bytes]
_ROWS_PROBED = 64


def _parts(cell: Any) -> tuple[bytes | None, str | None]:
    """The bytes and the path in a cell of the image column."""
    if isinstance(cell, dict):
        data, path = cell.get("bytes"), cell.get("path")
    else:
        data, path = (cell, None) if isinstance(cell, bytes) else (None, cell)
    return data or None, posixpath.normpath(path.replace("\\", "/")) if path else None


class Records:
    """What a row means depends on the header, the flags and that row, and on nothing else."""

    def __init__(self, table: Table, config: EvalConfig) -> None:
        if not len(table.rows):
            raise UserError("The data has no rows. Check the source and its split.")
        self.columns = choose_columns(table.rows, config)
        self.templates = labels.read_templates(config.templates)
        self._named_classes = labels.read_class_names(config.labels) if config.labels else None
        self._rows = table.rows
        self._images = table.rows.select_columns([self.columns.image]).with_format("arrow")
        roots = (Path(config.image_root).expanduser(),) if config.image_root else (*table.image_roots, Path())
        self._roots = list(dict.fromkeys(p for root in roots for p in (root / table.image_subfolder, root)))
        self._file_digests: dict[object, bytes] = {}
        self.unit_keys, self.image_keys = self._read_keys()
        self._require_a_readable_image()

    def __len__(self) -> int:
        return len(self._rows)

    def image(self, row: int) -> Image.Image | None:
        """None if it is missing, unreadable or oversized."""
        data, path = self._image_parts(row)
        source = data or self._file(path)
        return None if source is None else decode(source)

    def image_digest(self, row: int) -> bytes | None:
        """The hash of the image's bytes as they are now. None if its file cannot be read."""
        _, known = self.image_keys[row]
        if isinstance(known, bytes):
            return known
        file = self._file(known) if isinstance(known, str) else None
        if file is not None:
            with suppress(OSError):
                status = file.stat()
                state = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                if (known, state) not in self._file_digests:
                    with file.open("rb") as stream:
                        self._file_digests[known, state] = hashlib.file_digest(stream, "sha256").digest()
                return self._file_digests[known, state]
        return None

    def _file(self, path: str | None) -> Path | None:
        # os.path.isfile says no where Path.is_file raises, as for a name that is too long.
        return next((root / path for root in self._roots if path and os.path.isfile(root / path)), None)  # noqa: PTH113

    @property
    def distinct_images(self) -> set[Key]:
        """By the hash of the bytes, or else by path, whatever their units."""
        return {image for _, image in self.image_keys if image}

    @property
    def repeats_across_units(self) -> int:
        """How many times an image turns up in a further unit."""
        return len({key for key in self.image_keys if key[1]}) - len(self.distinct_images)

    @cached_property
    def captions(self) -> list[Lines]:
        """Each row's captions, less the blank ones."""
        if self.columns.caption is None:
            raise self.columns.missing("caption", "--caption-column (or --label-column, for class labels)")
        one_a_line = self.columns.caption == "txt"  # as CLIP_benchmark's shards join them

        def texts(cell: Any) -> Lines:
            if isinstance(cell, str):
                cell = cell.splitlines() if one_a_line else [cell]
            return tuple(text.strip() for text in cell or () if text and text.strip())

        return [texts(cell) for cell in self._column(self.columns.caption)]

    @property
    def declares_classes(self) -> bool:
        return isinstance(self._rows.features.get(self.columns.label), ClassLabel)

    def classes(self, *, from_rows_if_unnamed: bool) -> tuple[Lines, list[int | None]]:
        """The class names, and each row's place among them. Names collected from rows are private."""
        if self.columns.label is None:
            raise self.columns.missing("label", "--label-column")
        feature, values = self._rows.features[self.columns.label], self._column(self.columns.label)
        declared = tuple(feature.names) if self.declares_classes else None
        names = self._named_classes or declared
        if names is None and from_rows_if_unnamed:
            names = tuple(sorted({value.strip() for value in values if isinstance(value, str)} - {""}))
        if not names:
            raise UserError(
                f"Column {self.columns.label!r} declares no class names, and a list collected from the rows "
                "would be private. List the classes in a file, one a line, and pass it with --labels."
            )
        places = labels.class_indices(values, names, declared)
        if all(place is None for place in places):
            raise UserError(
                f"No value in column {self.columns.label!r} is one of the classes. Text must match a line "
                "of --labels exactly, and integers count its lines from 0."
            )
        return names, places

    def _column(self, name: str) -> list[Any]:
        try:
            return self._rows.select_columns([name]).with_format("arrow")[:].column(0).to_pylist()
        except UnicodeError as error:
            raise UserError(f"Column {name!r} holds text that is not UTF-8. Export it again.") from error

    def _image_parts(self, row: int) -> tuple[bytes | None, str | None]:
        return _parts(self._images[row].column(0)[0].as_py())

    def _read_keys(self) -> tuple[list[Key], list[tuple[Key, Key | None]]]:
        """Each row's unit (COCO's id, else the path, else the bytes' hash), and its image within the unit.

        An embedded image keeps only its file's name, which unlike images may share, so its hash counts too.
        """
        coco_ids = self._column(self.columns.coco_id) if self.columns.coco_id else None
        cells = (cell for batch in self._images.iter(256) for cell in batch.column(0).to_pylist())
        unit_keys: list[Key] = []
        image_keys: list[tuple[Key, Key | None]] = []
        for row, (data, path) in enumerate(map(_parts, cells)):
            digest = hashlib.sha256(data).digest() if data else None
            image = (path, digest) if path and digest else path or digest
            key = image if coco_ids is None else key_text(coco_ids[row])
            if not key:
                raise UserError(
                    f"Row {row} (counting from 0) has nothing in column "
                    f"{self.columns.coco_id or self.columns.image!r}, so it belongs to no unit. "
                    "Fill it in, or remove the row."
                )
            unit_keys.append(key)
            image_keys.append((key, digest or path))
        return unit_keys, image_keys

    def _require_a_readable_image(self) -> None:
        rows = range(0, len(self), max(1, len(self) // _ROWS_PROBED))
        if any(self.image(row) is not None for row in rows):
            return
        data, path = self._image_parts(0)
        if data is None:
            places = ", ".join(str(root) for root in self._roots)
            remedy = f"Looked for {path!r} in: {places}. Give the images' folder with --image-root."
        else:
            remedy = "It must hold image files, such as JPEG or PNG. Check --image-column."
        raise UserError(f"None of {len(rows)} images tried in column {self.columns.image!r} is readable. {remedy}")
