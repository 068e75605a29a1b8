"""Finding the right reader for what the user named."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from braceexpand import braceexpand
from datasets import Dataset

from dpclip.config.data import SourceSettings
from dpclip.data.names import is_image_name, split_named_in
from dpclip.data.readers import (
    coco,
    delimited,
    folders,
    hub,
    hub_layout,
    json_document,
    json_lines,
    objects,
    parquet,
    saved,
    shards,
    xlsx,
)
from dpclip.data.readers.grids import read_grids
from dpclip.data.readers.text import Text, unpacked_name
from dpclip.data.row_checks import require_no_lone_choice
from dpclip.data.split_column import by_marks
from dpclip.data.table import Deferred, Finder, Source, Table
from dpclip.utils.errors import UserError, explaining, listing
from dpclip.utils.files import private_subfolder
from dpclip.utils.hub import is_hub_id

Data: TypeAlias = str | Path | Dataset | Mapping[str, Dataset] | pd.DataFrame | list[dict[str, Any]]
_FORMS = (
    "a table (CSV, TSV, xlsx, JSON or Parquet), a folder of images, WebDataset shards, "
    "a save_to_disk folder, COCO captions or a Hub id"
)
_JSON = (*json_lines.SUFFIXES, ".json")
_KINDS = (shards.SUFFIXES, parquet.SUFFIXES, delimited.SUFFIXES, xlsx.SUFFIXES, _JSON)
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".zip", ".gz")
_CAPTION_FILE = re.compile(r"(captions?|[^/]*\.token)\.(txt|json)", re.IGNORECASE)
_RANGE, _MOST_FILES = re.compile(r"(-?[0-9]+)\.\.(-?[0-9]+)"), 100_000


def open_source(
    data: Data, cache_dir: Path | None = None, config: SourceSettings | None = None, *, to_train: bool = False
) -> Source:
    """Copies of the data are kept in memory or under `cache_dir`, and nowhere else.

    `config.split` may settle whether a folder has splits. Without a `config`, no column makes splits.
    """
    source = _open(data, cache_dir and private_subfolder(cache_dir), config or SourceSettings(), to_train)
    if config is None:
        return source
    return replace(by_marks(source, config, to_train=to_train), check=partial(require_no_lone_choice, config))


def _open(data: Data, cache_dir: Path | None, config: SourceSettings, to_train: bool) -> Source:
    if isinstance(data, pd.DataFrame | list):
        return Source("The dataset", {"train": partial(objects.read, data)}, own_split="train")
    if isinstance(data, Dataset):
        return Source("The dataset", {"train": partial(Table, data)}, own_split="train")
    if isinstance(data, Mapping) and all(isinstance(rows, Dataset) for rows in data.values()):
        return Source("The dataset", {str(name): partial(Table, rows) for name, rows in data.items()})
    if not isinstance(data, str | Path):
        raise UserError(
            f"Cannot read a {type(data).__name__}: sampling needs every row to be reachable. "
            f"Pass a datasets.Dataset, a DataFrame, a list of dicts, or {_FORMS}."
        )
    name, path = str(data), Path(data).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _open_folder(path, cache_dir, config)
    if os.path.isfile(path):  # noqa: PTH113
        return _open_files(name, [path], (), cache_dir, config)
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return _open_files(name, [Path(match) for match in matches], (), cache_dir, config)
    if (names := _expanded(name)) != [name]:
        return _open_files(name, [Path(own).expanduser() for own in names], (), cache_dir, config)
    # A mistyped path may name a patient or a project, so it is not sent to the Hub.
    is_local = isinstance(data, Path) or _kind(name) or name.lower().endswith(_UNSUPPORTED)
    if is_hub_id(name) and not is_local:
        if to_train and (copy := hub.download(name, cache_dir)):
            return replace(_open_repository(name, copy, cache_dir, config), name=name)
        return hub.open_dataset(name, cache_dir)
    raise UserError(f"There is no file or folder {name}. Give {_FORMS}.")


def _expanded(pattern: str) -> list[str]:
    """As WebDataset has it: `shards/{000..099}.tar`, and `::` between patterns. Every file must exist."""
    with explaining(ValueError, f"Cannot expand {pattern!r}", "Check its braces."):
        if any(abs(int(last) - int(first)) > _MOST_FILES for first, last in _RANGE.findall(pattern)):
            raise ValueError(f"the limit is {_MOST_FILES:,} files")
        every = (name for part in pattern.split("::") for name in braceexpand(part, escape=False))
        if len(names := list(islice(every, _MOST_FILES + 1))) > _MOST_FILES:
            raise ValueError(f"the limit is {_MOST_FILES:,} files")
    for name in names if names != [pattern] else ():
        if not os.path.isfile(Path(name).expanduser()):  # noqa: PTH113
            raise UserError(f"{pattern} names {name!r}, which is no file. Check the range.")
    return list(dict.fromkeys(names))


def _kind(name: str) -> tuple[str, ...] | None:
    """Text may be compressed."""
    names = {delimited.SUFFIXES: unpacked_name(name), _JSON: unpacked_name(name)}
    return next((suffixes for suffixes in _KINDS if names.get(suffixes, name).lower().endswith(suffixes)), None)


def _open_files(
    name: str, files: Sequence[Path], roots: tuple[Path, ...], cache_dir: Path | None, config: SourceSettings
) -> Source:
    split, kind = split_named_in(Path(name).name) or "train", _common_kind(files)
    if len(files) == 1 and kind == _JSON and json_lines.is_document(files[0], config.encoding):
        try:
            table = _read(files, split, roots, cache_dir).resolved(config)
        except json_document.IsCoco:
            return coco.open_file(files[0], Text(config.encoding))
        return Source(name, {split: lambda: table}, split)
    if len(files) == 1 and kind == xlsx.SUFFIXES:
        return xlsx.open_workbook(files[0], split, (files[0].parent, *roots))
    own_split = None if kind == xlsx.SUFFIXES else split  # of one workbook, --split train would name a sheet
    return Source(name, {split: partial(_read, files, split, roots, cache_dir)}, own_split)


def _open_repository(repo_id: str, folder: Path, cache_dir: Path | None, config: SourceSettings) -> Source:
    files = folders.files_below(folder)
    if named := hub_layout.files_by_card(repo_id, folder, files):

        def read(split: str) -> Table:
            names = named[split]
            if not names or not all(_kind(name) and not name.lower().endswith(".txt") for name in names):
                cause = f"for the split {split!r}, its card does not name tables or shards alone"
                raise UserError(hub_layout.refusal(repo_id, cause))
            return _read([folder / name for name in names], split, (folder,), cache_dir)

        return Source(repo_id, {split: partial(read, split) for split in named})
    root = hub_layout.root_of_splits(repo_id, _tables_among(files), folders.images_among(folder, files))
    return _open_folder(folder / root, cache_dir, config)


def _open_folder(folder: Path, cache_dir: Path | None, config: SourceSettings) -> Source:
    if saved.is_saved_dataset(folder):
        return saved.open_saved(folder)
    if annotations := coco.caption_files(folder):
        others = annotations if len(annotations) > 1 else []
        captions = coco.open_files(str(folder), annotations, Text(config.encoding))
        return _passing_over(captions, partial(_data_files, folder, [], others))
    files = folders.files_below(folder)
    tables = _tables_among([name for name in files if not parquet.is_download_index(folder / name)])
    if not tables and (tables := _caption_files(folder, files)):
        own = [folder / tables[0]]
        listed = _open_files(str(own[0]), own, (), cache_dir, config)
        return _passing_over(listed, partial(_data_files, folder, own))
    if not tables:
        if source := folders.open_images(folder, files, config):
            return source
        raise UserError(f"The folder {folder} holds no images, tables or shards. Give {_FORMS}.")
    if len(tables) == 1 and _kind(tables[0]) == xlsx.SUFFIXES:
        book = [folder / tables[0]]
        return _passing_over(
            _open_files(tables[0], book, (folder,), cache_dir, config), partial(_data_files, folder, book)
        )
    # Splits follow the names, as on the Hub: `data/train-00000-of-00002.parquet` or `train/metadata.csv`.
    named = {table: split_named_in(table) for table in tables}
    splits: dict[str, list[Path]] = {}
    for table, split in named.items():
        splits.setdefault(split or (Path(table).stem if any(named.values()) else "train"), []).append(folder / table)
    for group in splits.values():
        # Two spreadsheets are more often two versions than two parts.
        if len({file.name for file in group}) > 1 and _kind(group[0].name) not in _KINDS[:2]:
            raise UserError(
                f"The folder {folder} holds several tables: {listing(file.name for file in group[:10])}. "
                "Name one, or join them with a pattern such as 'part-*.csv'."
            )

    def read(split: str) -> Table:
        table = _read(splits[split], split, (folder,), cache_dir)
        return table.passing_over(partial(_data_files, folder, splits[split]))

    return Source(str(folder), {split: partial(read, split) for split in splits})


def _caption_files(folder: Path, files: Sequence[str]) -> list[str]:
    """A list of all captions, such as Flickr8k's `captions.txt`."""
    found = list(filter(_CAPTION_FILE.fullmatch, files))
    stems = {Path(name).stem for name in found}
    rivals = [name for name in files if found and is_image_name(name) and name.rpartition(".")[0] in stems]
    if len(found) > 1 or rivals:
        raise UserError(
            f"{folder} has {listing([*found, *rivals])}, so it is unclear what holds the captions. "
            "Point --data at the list of captions, or rename these."
        )
    return found


def _passing_over(source: Source, others: Finder) -> Source:
    def read(split: str) -> Table:
        return source.splits[split]().passing_over(others)

    return replace(source, splits={split: partial(read, split) for split in source.splits})


def _data_files(folder: Path, but: Sequence[Path], also: Sequence[Path] = ()) -> list[Path]:
    """Whatever could be read as the folder's data."""
    files = folders.files_below(folder)
    found = [folder / name for name in (*filter(_is_table, files), *folders.images_among(folder, files))]
    return [file for file in (*found, *also) if file not in but]


def _is_table(name: str) -> bool:
    """`.txt` and `.json` lie beside images."""
    return bool(_kind(name)) and not unpacked_name(name).lower().endswith((".txt", ".json"))


def _tables_among(files: Sequence[str]) -> list[str]:
    """Shards, else files named `metadata`, else Parquet, else other tables, compressed ones last."""
    tables = list(filter(_is_table, files))
    return (
        [name for name in tables if _kind(name) == shards.SUFFIXES]
        or [name for name in tables if Path(name).stem.lower() == "metadata"]
        or [name for name in tables if _kind(name) == parquet.SUFFIXES]
        or [name for name in tables if unpacked_name(name) == name]
        or tables
    )


def _common_kind(files: Sequence[Path]) -> tuple[str, ...]:
    kind = _kind(files[0].name)
    if kind is None:
        raise UserError(f"Cannot read {str(files[0])!r}: that kind of file is not supported. Give {_FORMS}.")
    if other := next((file for file in files if _kind(file.name) != kind), None):
        raise UserError(f"{str(files[0])!r} and {str(other)!r} are of different kinds. Name files of one kind.")
    return kind


def _read(files: Sequence[Path], split: str, roots: tuple[Path, ...], cache_dir: Path | None) -> Table:
    kind = _common_kind(files)
    if len({file.parent for file in files}) == 1:  # else one file's rows could find another's images
        roots = (files[0].parent, *roots)
    if kind == shards.SUFFIXES:
        return Deferred(partial(shards.read, files, cache_dir))
    if kind == parquet.SUFFIXES:
        return parquet.read(files, roots, cache_dir)
    if kind == _JSON:
        return Deferred(partial(json_lines.read, files, roots))
    if kind == xlsx.SUFFIXES:
        return Deferred(partial(read_grids, partial(xlsx.open_grid, split=split), "row", files, roots))
    return Deferred(partial(delimited.read, files, roots))
