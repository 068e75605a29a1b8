"""Finding the file that a row names, and noticing when such files can no longer be read."""

import base64
import filecmp
import glob
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from dpclip.data.names import BASE64_START, IMAGE_FOLDERS, SUFFIX_PATTERN, is_image_name, names_an_image
from dpclip.data.stages import stage
from dpclip.utils.errors import UserError

_FILES_WATCHED = 48
_CAPTION_NUMBER = re.compile(rf"({SUFFIX_PATTERN})#[0-9]+$")  # Flickr's lists have one row for each
_FROM_ELSEWHERE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:/")  # an absolute path, a drive or a URL
_SUFFIXES_TRIED = (".jpg", ".png", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".dcm", ".dicom", ".JPG", ".JPEG", ".PNG")


def image_parts(cell: Any) -> tuple[bytes | None, str | None]:
    """Return the bytes and the path in a cell of the image column. A path has one spelling, since it may be a key."""
    if isinstance(cell, dict):
        data, path = cell.get("bytes"), cell.get("path")
    else:
        data, path = (cell, None) if isinstance(cell, bytes) else (None, cell)
    path = path and path.strip()
    if path and len(path) > 60 and (start := BASE64_START.match(path)):
        with suppress(ValueError):
            return base64.b64decode(path[start.end() :] + "==", "-_"), None
        return path.encode(), None  # a damaged image, and no path to print
    if path and "#" in path:
        path = _CAPTION_NUMBER.sub(r"\1", path)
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


class Fit(NamedTuple):
    """The files that a path may mean."""

    files: list[str]  # unlike in their contents
    is_as_written: bool


class ImageFiles:
    """Finds the file that a path names: in each of `roots` in turn, and first in its `subfolder`. Nothing is fetched.

    A path counts as it is written. Failing that it is read as a URL, and its leading folders may be dropped if it is
    absolute or if the user `gave_root`. A name with no image suffix is also tried with the usual ones.
    A root that ends in `**` also has a whole path in any folder below it.
    """

    def __init__(self, roots: Iterable[Path], subfolder: str = "", *, gave_root: bool = False) -> None:
        roots = list(roots)
        self._tops = [root.parent for root in roots if root.name == "**"]
        self.roots = self._tops or list(dict.fromkeys(path for root in roots for path in (root / subfolder, root)))
        self._folders, self._gave_root = list(map(str, self.roots)), gave_root
        self._found: dict[str, str] = {}  # for paths that had to be rewritten, which takes many tries
        self._starts: dict[str, bool] = {}

    @cached_property
    def _below(self) -> dict[str, list[str]]:
        """The files below any `**`, by each end of their paths."""
        by_end: dict[str, list[str]] = {}
        for top in self._tops:
            for file in sorted(glob.glob("**", root_dir=top, recursive=True)):  # noqa: PTH207
                parts = file.split(os.sep)  # noqa: PTH206
                for start in range(len(parts)):
                    by_end.setdefault("/".join(parts[start:]), []).append(f"{top}/{file}")
        return by_end

    def locate(self, path: str) -> str | None:
        """Return the first file that answers to `path`."""
        if (known := self._found.get(path)) and os.path.isfile(known):  # noqa: PTH113
            return known
        if not (found := next(self._matches([path], anywhere=True), None)):
            found = self._found[path] = next(self._matches(self._rewritten(path)), "")
        return found or None

    def find(self, path: str) -> Path | None:
        """Return what `locate` does as a `Path`, which is slow to make."""
        return Path(found) if (found := self.locate(path)) else None

    def doubtful(self, paths: Iterable[str]) -> dict[str, Fit]:
        """Return the `Fit` of each path that is found, unless it plainly names one file."""
        found = {}
        # Listings spare a look at each of a million files.
        names = cache(lambda folder: [_names_in(own) for own in {root / folder for root in self.roots}])
        for path in stage(dict.fromkeys(paths), "Checking paths"):
            folder, _, name = path.rpartition("/")
            counts = (sum(there[key] for there in names(folder)) for key in (name.casefold(), f"/{name}"))
            if self._tops or not path.isascii() or set(counts) != {1}:
                as_written = list(self._matches([path], anywhere=True))
                first, *others = as_written or list(self._matches(self._rewritten(path))) or [""]
                if first:
                    unlike = [first, *(file for file in others if not _are_alike(first, file))]
                    found[path] = Fit(unlike, bool(as_written) and not self._tops)
        return found

    def loses_folders(self, path: str) -> bool:
        """Return whether a path that is found is relative, and fits only without its leading folders."""
        return not (_FROM_ELSEWHERE.match(path) or any(self._matches([path, *_decoded(path)], anywhere=True)))

    def _rewritten(self, path: str) -> list[str]:
        if not (self._gave_root or _FROM_ELSEWHERE.match(path)):
            return _decoded(path)
        splits = (spelling.split("/") for spelling in (path, *_decoded(path)))
        ends = (parts[start:] for parts in splits for start in range(len(parts)))
        ends = (end for end in ends if len(end) == 1 or self._may_start_with(end[0]))
        return list(dict.fromkeys("/".join(end) for end in ends if ".." not in end))

    def _may_start_with(self, folder: str) -> bool:
        """Most folders of a URL are in no root, and are the same for every row."""
        if folder not in self._starts:
            self._starts[folder] = not folder.isascii() or any(os.path.isdir(own / f"{folder}/") for own in self.roots)  # noqa: PTH112
        return self._starts[folder]

    def _matches(self, paths: Sequence[str], *, anywhere: bool = False) -> Iterator[str]:
        # A Mac spells the accents in its files' names otherwise than a keyboard does.
        accented = (unicodedata.normalize(way, path) for path in paths if not path.isascii() for way in ("NFC", "NFD"))
        spellings = [*paths, *accented]
        files = (os.path.join(root, own) for root in self._folders for own in spellings)  # noqa: PTH118 (slow)
        if anywhere and self._tops:
            files = (file for spelling in spellings for file in self._below.get(spelling, ()))
        is_found = False
        for file in filter(os.path.isfile, files):
            is_found = True
            yield file
        if not is_found and (ids := [path for path in paths if not names_an_image(path)]):
            for suffix in _SUFFIXES_TRIED:
                yield from self._matches([path + suffix for path in ids], anywhere=anywhere)


def _decoded(path: str) -> list[str]:
    return [own for own in dict.fromkeys([path.partition("?")[0], without_url_syntax(path)]) if own != path]


def without_url_syntax(path: str) -> str:
    """Return the path in a URL, decoded: the image that its query names, if any, and else what precedes the query."""
    address, _, query = path.partition("?")
    named = (value for _, value in parse_qsl(query) if is_image_name(value) and not is_image_name(address))
    return next(named, unquote(address).removeprefix("file:")).replace("\\", "/")


def _names_in(folder: Path) -> Counter[str]:
    """Count the files that answer to each name in any case, with or without their suffix. After a /, exactly."""
    names = _list_folder(folder)
    stems = (name.rpartition(".")[0] for name in names if name.endswith(_SUFFIXES_TRIED))
    ids = [stem for stem in stems if not is_image_name(stem)]
    folded = [name.casefold() for name in names]
    return Counter([*folded, *(name.rpartition(".")[0] for name in folded), *(f"/{name}" for name in (*names, *ids))])


def _are_alike(first: str, second: str) -> bool:
    try:
        return Path(first).samefile(second) or filecmp.cmp(first, second, shallow=False)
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
