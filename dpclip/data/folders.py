"""Folders of images, with classes in their subfolders' names or captions in files beside them."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from dpclip.data.dicom import is_dicom
from dpclip.data.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.names import SPLIT_WORDS, canonical_split, folded, is_image_name, is_litter
from dpclip.data.table import Source, Table, in_memory
from dpclip.data.text import opened, storable
from dpclip.errors import UserError


def files_below(folder: Path) -> list[str]:
    """Relative paths, sorted. Links are followed, except back up the tree."""

    def walk(here: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        if (real := here.resolve()) in above:
            return
        try:
            entries = [entry for entry in os.scandir(here) if not is_litter(entry.name)]
        except OSError as error:
            raise UserError(f"Cannot list {str(here)!r}: {error.strerror}. Check its permissions.") from error
        for entry in entries:
            if entry.is_dir():
                yield from walk(here / entry.name, f"{prefix}{entry.name}/", above | {real})
            elif entry.is_file() or entry.is_symlink():  # a broken link is an unreadable image
                yield prefix + entry.name

    return sorted(walk(folder, "", frozenset()))


def open_images(folder: Path, files: Sequence[str]) -> Source | None:
    """None if there are no images."""
    images = [name for name in files if is_image_name(name) or _is_bare_dicom(folder, name)]
    if not images:
        return None
    sidecars: dict[str, list[str]] = {}
    for name in files:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            sidecars.setdefault(posixpath.splitext(name)[0], []).append(name)
    by_top: dict[str, list[str]] = {}
    for name in images:
        by_top.setdefault(name.partition("/")[0] if "/" in name else ".", []).append(name)
    splits = {canonical_split(top) for top in by_top}
    # Beside "bus" and "car", "train" is a class.
    if "train" in splits and (len(splits) == 1 or len(splits.intersection(SPLIT_WORDS)) > 1):
        return Source(str(folder), {top: partial(_read, folder, names, sidecars, 1) for top, names in by_top.items()})
    return Source(str(folder), {"train": partial(_read, folder, images, sidecars, 0)})


def _is_bare_dicom(folder: Path, name: str) -> bool:
    """Scanners write files with no suffix, or named by a dotted number."""
    suffix = posixpath.splitext(name)[1][1:]
    if (suffix and not suffix.isdecimal()) or posixpath.basename(name) == "DICOMDIR":
        return False
    with opened(folder / name) as file:
        return is_dicom(file)


def _read(folder: Path, images: Sequence[str], sidecars: dict[str, list[str]], split_levels: int) -> Table:
    def record(name: str) -> Fields:
        if storable(name) != name or "\\" in name or name != name.strip():
            raise UserError(
                f"The name of {str(folder / name)!r} has a backslash, an outer space or bytes that are not UTF-8. "
                "Rename it."
            )
        fields: Fields = {}
        for sidecar in sidecars.get(name) or sidecars.get(posixpath.splitext(name)[0], []):
            with opened(folder / sidecar) as file:
                fields |= sidecar_fields(file, str(folder / sidecar))
        parents = name.split("/")[split_levels:-1]
        placed = dict(zip(("folder", "subfolder"), parents, strict=False))
        if parents and "cls" not in fields:
            placed["label"] = parents[-1]
        given = set(map(folded, fields))
        return {"image": name} | {column: value for column, value in placed.items() if column not in given} | fields

    table, patchy = tabulate(map(record, images))
    return Table(in_memory(table), (folder,), holds_its_images=True, place=partial(_place, images), patchy=patchy)


def _place(images: Sequence[str], row: int) -> str:
    return f"the file {images[row]!r}"
