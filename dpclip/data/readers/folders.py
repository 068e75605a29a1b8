"""Folders of images, with classes in their subfolders' names or captions in files beside them."""

import logging
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dpclip.config.data import SourceSettings
from dpclip.data.images.dicom import is_dicom
from dpclip.data.labels import read_lines
from dpclip.data.names import (
    CAPTION_FOLDERS,
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    canonical_split,
    folded,
    is_image_name,
    is_litter,
)
from dpclip.data.readers.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.readers.text import Text, opened, storable
from dpclip.data.table import Deferred, Finder, Source, Table, sharing
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
_LEVELS = ("folder", "subfolder")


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


def images_among(folder: Path, files: Sequence[str]) -> list[str]:
    return [name for name in files if is_image_name(name) or _is_bare_dicom(folder, name)]


def open_images(folder: Path, files: Sequence[str], config: SourceSettings) -> Source | None:
    """None if there are no images."""
    images = images_among(folder, files)
    if not images:
        return None
    by_stem: dict[str, list[str]] = {}
    for name in files:
        if name.lower().endswith(SIDECAR_SUFFIXES):
            by_stem.setdefault(posixpath.splitext(name)[0], []).append(name)
    sidecars = {
        name: found for name in images if (found := by_stem.get(name) or by_stem.get(posixpath.splitext(name)[0]))
    }
    sidecars = _in_caption_folders(images, by_stem) | sidecars
    for stem in (posixpath.splitext(name)[0] for name in images):
        if stem in sidecars and stem in by_stem:
            raise UserError(
                f"{str(folder / by_stem[stem][0])!r} could belong to {stem!r} or to another image. Rename one."
            )
    by_top: dict[str, list[str]] = {}
    for name in images:
        by_top.setdefault(name.partition("/")[0] if "/" in name else name, []).append(name)
    others = [top for top in by_top if canonical_split(top) not in SPLIT_WORDS]
    settled = bool(others and config.split and _flag_settles(config.split, by_top, config))
    has_splits = settled or not others
    if settled and len(others) == len(by_top) - 1:  # such folders are as likely to be classes
        logger.warning("With --split, the top folders of %s are splits: %s.", folder, listing(list(by_top)[:10]))
    # A unit that brings the only `train` folder would displace everyone else.
    displaced: Finder = partial(list, [folder / top for top in others if settled])

    def read(names: Sequence[str], config: SourceSettings) -> Table:
        doubt = "" if settled else _doubt_about_splits(folder, by_top, sidecars, config)
        if doubt and not has_splits and len(by_top) - len(others) > 1:
            raise UserError(doubt)  # even to score on, since it would probably mix the splits
        if has_splits:
            doubt = doubt or _doubt_about_twins(folder, by_top, config)
        table = _read(folder, names, sidecars, int(has_splits), Text(config.encoding)).passing_over(displaced)
        return replace(table, unfit_for_training=partial(str, doubt))

    splits = by_top if has_splits else {"train": images}
    return Source(str(folder), {split: partial(Deferred, partial(read, names)) for split, names in splits.items()})


def _in_caption_folders(images: Sequence[str], by_stem: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """`captions/1.txt` goes with `images/1.jpg` or `1.jpg`, at any depth."""

    def without(folders: Sequence[str], stem: str) -> str:
        *parents, name = stem.split("/")
        return "/".join([*(parent for parent in parents if parent.lower() not in folders), name])

    apart: dict[str, list[str]] = {}
    for stem, files in by_stem.items():
        if (bare := without(CAPTION_FOLDERS, stem)) != stem and apart.setdefault(bare, files) != files:
            raise UserError(f"{files[0]!r} and {apart[bare][0]!r} could belong to one image. Keep one caption folder.")
    stems = {name: without(IMAGE_FOLDERS, posixpath.splitext(name)[0]) for name in images} if apart else {}
    return {name: apart[stem] for name, stem in stems.items() if stem in apart}


def _flag_settles(split: str, tops: Iterable[str], config: SourceSettings) -> bool:
    """Whether `--split` shows that the top folders are splits.

    A folder with no splits answers to `--split train` too. So that name shows nothing if `train` may be a class, or
    if folders are the keys: it may then be one person, whose subfolders would pass for many.
    """
    named = [top for top in tops if canonical_split(top) == canonical_split(split)]
    if not named or canonical_split(split) != "train":
        return bool(named)
    classes = read_lines(config.labels, "--labels") if config.labels else ()
    key = folded(getattr(config, "unit_column", None) or "")
    return key not in _LEVELS and "train" not in map(canonical_split, classes)


def _doubt_about_twins(folder: Path, tops: Iterable[str], config: SourceSettings) -> str:
    """Two folders for one split, such as `val` and `dev`, matter only if the run may read that split."""
    scored = getattr(config, "eval_split", None)
    read = [config.split or "train"]
    if not getattr(config, "eval_fraction", None):
        read += [scored] if scored else ["validation", "test"]
    for split in map(canonical_split, read):
        if len(twins := [top for top in tops if canonical_split(top) == split]) > 1:
            return (
                f"{folder} has two folders for one split: {listing(twins)}. Join them, or move one away. "
                "If neither is to be trained on, name another with --eval-split, or use --eval-fraction."
            )
    return ""


def _doubt_about_splits(
    folder: Path, by_top: Mapping[str, Sequence[str]], sidecars: Mapping[str, object], config: SourceSettings
) -> str:
    """An image in `train` says that the top folders are splits. One outside all splits says that they are not.

    Exactly one of the two must be there. More images can then only raise a doubt, never bring the other reading.
    """
    classes = read_lines(config.labels, "--labels") if config.labels else ()

    def is_a_class(top: str) -> bool:  # beside "bus" and "car", "train" may be one
        return top in classes and all(name.count("/") == 1 and name not in sidecars for name in by_top[top])

    splits = [top for top in by_top if canonical_split(top) in SPLIT_WORDS]
    others = [top for top in by_top if canonical_split(top) not in SPLIT_WORDS]
    training = [top for top in splits if canonical_split(top) == "train" and not is_a_class(top)]
    if training and others:
        remedy = "pass --split train" if _flag_settles("train", by_top, config) else "move the rest into one"
        return (
            f"{folder} has {training[0]!r} beside {listing(others[:5])}, so its folders may or may not be splits. "
            f"If they are, {remedy}, or point --data at {folder / training[0]} and --eval-data at "
            "another. If they are classes that hold their images directly, list them in --labels. "
            "Otherwise move them all into a new folder named train."
        )
    if not training and not others and canonical_split(config.split or "train") == "train":
        return (
            f"{folder} has only {listing(splits)}, so its folders may or may not be splits. "
            "If they are, name one with --split. Otherwise move them all into a new folder named train."
        )
    return ""


def _is_bare_dicom(folder: Path, name: str) -> bool:
    """Scanners write files with no suffix, or named by a dotted number."""
    suffix = posixpath.splitext(name)[1][1:]
    if (suffix and not suffix.isdecimal()) or posixpath.basename(name) == "DICOMDIR":
        return False
    with opened(folder / name) as file:
        return is_dicom(file)


def _read(folder: Path, images: Sequence[str], sidecars: dict[str, list[str]], split_levels: int, text: Text) -> Table:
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
        parents = name.split("/")[split_levels:-1]
        placed = dict(zip(_LEVELS, parents, strict=False))
        if parents and "cls" not in fields:
            placed["label"] = parents[-1]
        given = set(map(folded, fields))
        return {"image": name} | {column: value for column, value in placed.items() if column not in given} | fields

    uses = ((row, sidecars[name][0]) for row, name in enumerate(images) if name in sidecars)
    return replace(
        tabulate(map(record, images)),
        image_roots=(folder,),
        holds_its_images=True,
        place=partial(_place, images),
        shared=sharing(uses, "the files of one stem"),
    )


def _place(images: Sequence[str], row: int) -> str:
    return f"the file {images[row]!r}"
