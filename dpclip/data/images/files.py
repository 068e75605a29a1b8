"""Finding the file that a row names, and noticing when such files can no longer be read."""

import filecmp
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from dpclip.data.names import IMAGE_FOLDERS, is_image_name
from dpclip.utils.errors import UserError

_FILES_WATCHED = 48
_CAPTION_NUMBER = re.compile(r"(?<=\.jpg)#[0-9]+$")  # Flickr's lists have one row for each
_SUFFIXES_TRIED = (".jpg", ".png", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".dcm", ".dicom", ".JPG", ".JPEG", ".PNG")


def image_parts(cell: Any) -> tuple[bytes | None, str | None]:
    """Return the bytes and the path in a cell of the image column. A path has one spelling, since it may be a key."""
    if isinstance(cell, dict):
        data, path = cell.get("bytes"), cell.get("path")
    else:
        data, path = (cell, None) if isinstance(cell, bytes) else (None, cell)
    path = path and path.strip()
    if path and "#" in path:
        path = _CAPTION_NUMBER.sub("", path)
    return data or None, posixpath.normpath(path.replace("\\", "/")) if path else None


def search_path(usual_roots: Iterable[Path], image_root: str | None) -> tuple[Path, ...]:
    """Return the folders to look in: --image-root, else the usual roots, the working directory and any `images`."""
    if image_root:
        return (Path(image_root).expanduser(),)
    roots = list(usual_roots)
    below = [root / name for root in roots[:1] for name in _list_folder(root) if name.lower() in IMAGE_FOLDERS]
    return *roots, Path(), *sorted(filter(os.path.isdir, below))


def _list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a million paths are slow to make)
    except (OSError, ValueError):
        return []


class ImageFiles:
    """Finds the file that a path names: in each of `roots` in turn, and first in its `subfolder`."""

    def __init__(self, roots: Iterable[Path], subfolder: str = "") -> None:
        self.roots = list(dict.fromkeys(path for root in roots for path in (root / subfolder, root)))

    def find(self, path: str) -> Path | None:
        """Return the first file that answers to `path`. A name with no image suffix is tried with the usual ones."""
        return next(self._matches(path), None)

    def rivals(self, paths: Iterable[str]) -> Iterator[tuple[Path, Path]]:
        """Yield pairs of files that answer to one path and differ in their contents."""
        # Listings spare a look at each of a million files.
        names = cache(lambda folder: [_names_in(root / folder) for root in self.roots])
        for path in (path for path in paths if not (path.isascii() and path.startswith("/"))):
            folder, _, name = path.rpartition("/")
            counts = [there[name.casefold()] for there in names(folder)]
            if not path.isascii() or sum(counts) > 1:
                first, *others = [*self._matches(path)] or [Path()]
                yield from ((first, other) for other in others if not _are_alike(first, other))

    def _matches(self, path: str) -> Iterator[Path]:
        # A Mac spells the accents in its files' names otherwise than a keyboard does.
        spellings = [path] if path.isascii() else [path, *(unicodedata.normalize(way, path) for way in ("NFC", "NFD"))]
        files = (root / spelling for root in self.roots for spelling in spellings)
        is_found = False
        for file in filter(os.path.isfile, files):  # Path.is_file raises for a name that is too long
            is_found = True
            yield file
        if not (is_found or is_image_name(path)):  # an id
            yield from (file for suffix in _SUFFIXES_TRIED for file in self._matches(path + suffix))


def _names_in(folder: Path) -> Counter[str]:
    """Count the files that answer to each name, with or without their suffix."""
    names = [name.casefold() for name in _list_folder(folder)]
    return Counter([*names, *(name.rpartition(".")[0] for name in names)])


def _are_alike(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


class WatchedImages:
    """A few image files, spread over the table, that could be read when it was opened. Never a batch's."""

    def __init__(self, files: ImageFiles, paths: Sequence[str]) -> None:
        spread = {paths[place * (len(paths) - 1) // (_FILES_WATCHED - 1)] for place in range(_FILES_WATCHED) if paths}
        self._files = [file for file in map(files.find, sorted(spread)) if file and _is_readable(file)]
        self._counts = _count_by_folder(self._files)

    def require_readable(self) -> None:
        """Refuse to go on if a whole folder of them is gone, or most of them are."""
        lost = [file for file in self._files if not _is_readable(file)]
        emptied = [folder for folder, count in _count_by_folder(lost).items() if count == self._counts[folder] > 1]
        if gone := emptied or [file.parent for file in lost if not os.access(file.parent, os.F_OK)]:
            folder = max(gone, key=lambda folder: (self._counts[folder], len(folder.parts)))
            raise UserError(f"The images in {str(folder)!r} can no longer be read. Check that their drive is there.")
        if 2 * len(lost) > len(self._files):
            raise UserError(
                f"{len(lost)} of {len(self._files)} images tried can no longer be read, such as {str(lost[0])!r}. "
                "Check that their drive is there."
            )


def _count_by_folder(files: Sequence[Path]) -> Counter[Path]:
    return Counter(folder for file in files for folder in file.parents)


def _is_readable(file: Path) -> bool:
    try:
        with file.open("rb", buffering=0) as stream:
            return bool(stream.read(1))
    except OSError:
        return False
