"""Folders of images, with classes in their subfolders' names or captions in files beside them."""

import glob
import logging
import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np

from dpclip.config.data import DataSettings
from dpclip.data.images.dicom import is_dicom
from dpclip.data.labels import read_lines
from dpclip.data.names import (
    CAPTION_FOLDERS,
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    canonical_split,
    first_group,
    folded,
    is_image_name,
    is_litter,
)
from dpclip.data.readers.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.readers.text import Text, opened, storable
from dpclip.data.stages import stage
from dpclip.data.table import Source, Table
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
_LEVELS = ("folder", "subfolder")
_COPY_NUMBER = re.compile(r"\([0-9]+\)(?=\.\w+$)")
_WILDCARD = re.compile(r"[*?[]")


def files_below(folder: Path) -> list[str]:
    """Return the sorted relative paths of a folder's files. Links are followed, except back up the tree."""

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

    return sorted(stage(walk(folder, "", frozenset()), "Listing files"))


def images_among(folder: Path, files: Sequence[str]) -> list[str]:
    """Return those of a folder's `files` that are images."""
    return [name for name in files if is_image_name(name) or _is_bare_dicom(folder, name)]


def _is_bare_dicom(folder: Path, name: str) -> bool:
    """Scanners write files with no suffix, or named by a dotted number."""
    suffix = posixpath.splitext(name)[1][1:]
    if (suffix and not suffix.isdecimal()) or posixpath.basename(name) == "DICOMDIR":
        return False
    with opened(folder / name) as file:
        return is_dicom(file)


def open_images(folder: Path, files: Sequence[str], config: DataSettings) -> Source | None:
    """Open a folder with one row for each image among its `files`, or return None if there is none."""
    images = images_among(folder, files)
    if not images:
        return None
    sidecars = _by_pattern(images, files, config) if config.sidecar else _sidecars(folder, images, files)
    layout = _Layout(folder, images, sidecars, config)

    def read(names: Sequence[str]) -> Table:
        doubt = layout.doubt()
        table = _read(folder, names, sidecars, layout.has_splits, Text(config.encoding))
        # With --split, a unit that brings the only `train` folder would displace everyone else.
        displaced = [folder / top for top in layout.others if layout.has_splits]
        return replace(table, passed_over=(partial(list, displaced),), unfit_for_training=partial(str, doubt))

    splits = layout.by_top if layout.has_splits else {"train": images}
    return Source(str(folder), {split: partial(read, names) for split, names in splits.items()})


def _sidecar_glob(image: str, config: DataSettings) -> str:
    """What --sidecar makes of an image's path. A bare name is in the image's own folder."""
    pattern, (folder, name) = str(config.sidecar).replace("\\", "/"), posixpath.split(image)
    parts = {"dir": folder, "subdir": folder.partition("/")[2], "name": name, "stem": posixpath.splitext(name)[0]}
    parts["key"] = first_group(re.search(config.unit_pattern or "$", image)) or ""
    filled = pattern.format(**{part: glob.escape(text) for part, text in parts.items()})
    return posixpath.normpath(f"./{'' if '/' in filled or 'dir}' in pattern else glob.escape(folder)}/{filled}")


def _by_pattern(images: Sequence[str], files: Sequence[str], config: DataSettings) -> dict[str, list[str]]:
    """Return the one file that --sidecar gives each image, if any."""
    texts, sidecars = [name for name in files if not is_image_name(name)], {}

    def matches(wanted: str) -> list[str]:
        start, *wild = _WILDCARD.split(wanted, 1)
        near = texts[bisect_left(texts, start) : bisect_left(texts, start + "\U0010ffff")]
        return [name for name in near if (fnmatchcase(name, wanted) if wild else name == wanted)]

    for image in images:
        # Google Takeout names the file of `1(2).jpg` as that of `1.jpg`, with `(2)` before its suffix.
        copy, wanted = _copy_number(image), _sidecar_glob(image, config)
        found = [name for name in matches(wanted) if name == wanted or _copy_number(name) in ("", copy)]
        if copy and not found:
            stem, suffix = posixpath.splitext(_sidecar_glob(_COPY_NUMBER.sub("", image), config))
            found = matches(stem + copy + suffix)
        if found:
            sidecars[image] = found
        if len(found) > 1:
            raise UserError(f"--sidecar gives {image!r} all of {listing(found[:5])}. Narrow it, or use --exclude.")
    if not sidecars:
        wanted = _sidecar_glob(images[0], config)
        raise UserError(f"--sidecar finds no file. For {images[0]!r} it looked for {wanted!r}. Mend the pattern.")
    return sidecars


def _copy_number(name: str) -> str:
    return "".join(_COPY_NUMBER.findall(name))


def _sidecars(folder: Path, images: Sequence[str], files: Sequence[str]) -> dict[str, list[str]]:
    """Return each image's own files: `1.txt` or `1.jpg.txt` beside `1.jpg`, else `captions/1.txt`, at any depth."""
    by_stem: dict[str, list[str]] = {}
    for name in files:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            by_stem.setdefault(posixpath.splitext(name)[0], []).append(name)
    apart: dict[str, list[str]] = {}
    for stem, own in by_stem.items():
        if (bare := _without(CAPTION_FOLDERS, stem)) != stem and apart.setdefault(bare, own) != own:
            raise UserError(f"{own[0]!r} and {apart[bare][0]!r} could belong to one image. Keep one caption folder.")
    stems = {name: posixpath.splitext(name)[0] for name in images}
    sidecars = {}
    for name, stem in stems.items():
        if found := by_stem.get(name) or by_stem.get(stem) or (apart and apart.get(_without(IMAGE_FOLDERS, stem))):
            sidecars[name] = found
    for stem in stems.values():
        if stem in sidecars and stem in by_stem:
            raise UserError(
                f"{str(folder / by_stem[stem][0])!r} could belong to {stem!r} or to another image. Rename one."
            )
    return sidecars


def _without(folders: Sequence[str], stem: str) -> str:
    *parents, name = stem.split("/")
    return "/".join([*(parent for parent in parents if parent.lower() not in folders), name])


class _Layout:
    """Whether the top folders are splits. One more image may raise a doubt, and never brings the other reading."""

    def __init__(
        self, folder: Path, images: Sequence[str], sidecars: Mapping[str, object], config: DataSettings
    ) -> None:
        self._folder = folder
        self._sidecars = sidecars
        self._config = config
        self._classes = read_lines(config.labels, "--labels") if config.labels else ()
        self.by_top: dict[str, list[str]] = {}  # the images in each top folder; a loose image stands for itself
        for name in images:
            self.by_top.setdefault(name.partition("/")[0], []).append(name)
        self._splits = [top for top in self.by_top if canonical_split(top) in SPLIT_WORDS]
        self.others = [top for top in self.by_top if canonical_split(top) not in SPLIT_WORDS]
        self._is_settled = bool(self.others and config.split and self._flag_settles(config.split))
        self.has_splits = self._is_settled or not self.others
        if self._is_settled and len(self._splits) == 1:  # such folders are as likely to be classes
            logger.warning("With --split, the top folders of %s are splits: %s.", folder, listing([*self.by_top][:10]))

    def doubt(self) -> str:
        """Return why the folder cannot be trained on, or "". Refuse one that would probably mix several splits."""
        doubt = "" if self._is_settled else self._doubt_about_splits()
        if self.has_splits:
            return doubt or self._doubt_about_twins()
        if doubt and len(self._splits) > 1:
            raise UserError(doubt)
        return doubt

    def _named(self, split: str) -> list[str]:
        return [top for top in self.by_top if canonical_split(top) == canonical_split(split)]

    def _flag_settles(self, split: str) -> bool:
        """Whether `--split` shows that the top folders are splits.

        A folder with no splits answers to `--split train` too. So that name shows nothing if `train` may be a class, or
        if folders are the keys: it may then be one person, whose subfolders would pass for many.
        """
        are_keys = folded(self._config.unit_column or "") in _LEVELS
        if canonical_split(split) == "train" and (are_keys or "train" in map(canonical_split, self._classes)):
            return False
        return bool(self._named(split))

    def _is_a_class(self, top: str) -> bool:
        """Beside "bus" and "car", "train" may be one."""
        images = self.by_top[top]
        return top in self._classes and all(name.count("/") == 1 and name not in self._sidecars for name in images)

    def _doubt_about_splits(self) -> str:
        """An image in `train` says that the top folders are splits, and one outside all splits that they are not."""
        training = [top for top in self._named("train") if not self._is_a_class(top)]
        if training and self.others:
            remedy = "pass --split train" if self._flag_settles("train") else "move the rest into one"
            return (
                f"{self._folder} has {training[0]!r} beside {listing(self.others[:5])}, so its folders may or may not "
                f"be splits. If they are, {remedy}, or point --data at {self._folder / training[0]} and --eval-data at "
                "another. If they are classes that hold their images directly, list them in --labels. "
                "Otherwise move them all into a new folder named train."
            )
        if not training and not self.others and canonical_split(self._config.split or "train") == "train":
            return (
                f"{self._folder} has only {listing(self._splits)}, so its folders may or may not be splits. "
                "If they are, name one with --split. Otherwise move them all into a new folder named train."
            )
        return ""

    def _doubt_about_twins(self) -> str:
        """Two folders for one split, such as `val` and `dev`, matter only if the run may read that split."""
        read = [self._config.split or "train"]
        if not self._config.eval_fraction:
            read += [self._config.eval_split] if self._config.eval_split else ["validation", "test"]
        for twins in map(self._named, read):
            if len(twins) > 1:
                return (
                    f"{self._folder} has two folders for one split: {listing(twins)}. Join them, or move one away. "
                    "If neither is to be trained on, name another with --eval-split, or use --eval-fraction."
                )
        return ""


def _read(folder: Path, images: Sequence[str], sidecars: dict[str, list[str]], has_splits: bool, text: Text) -> Table:
    def record(name: str) -> Fields:
        if storable(name) != name or "\\" in name or name != name.strip():
            raise UserError(
                f"The name of {str(folder / name)!r} has a backslash, an outer space or bytes that are not UTF-8. "
                "Rename it."
            )
        fields: Fields = {}
        for sidecar in sidecars.get(name, []):
            with opened(folder / sidecar) as file:
                fields |= sidecar_fields(file, str(folder / sidecar), text)
        parents = name.split("/")[1 if has_splits else 0 : -1]
        placed = dict(zip(_LEVELS, parents, strict=False))
        if parents and "cls" not in fields:
            placed["label"] = parents[-1]
        given = set(map(folded, fields))
        return {"image": name} | {column: value for column, value in placed.items() if column not in given} | fields

    uses = np.array([sidecars[name][0] if name in sidecars else None for name in images], object)
    return replace(
        tabulate(map(record, images)),
        image_roots=(folder,),
        holds_its_images=True,
        place=partial(_place, images),
        shared=[("the files of one stem, such as {!r}", uses)],
    )


def _place(images: Sequence[str], row: int) -> str:
    return f"the file {images[row]!r}"
