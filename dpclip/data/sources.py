"""Finding the right reader for what the user named."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse, groupby, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from braceexpand import braceexpand
from datasets import ClassLabel, Dataset, Features, Image, load_from_disk

from dpclip.config.data import DataSettings, IndexedImages, SourceSettings
from dpclip.data.image_rows import excluding, with_image_rows
from dpclip.data.joins import join
from dpclip.data.names import by_name, is_image_name, split_named_in
from dpclip.data.paths import fields_of
from dpclip.data.readers import fields, folders, hub, json_files, parquet, shards, spreadsheets
from dpclip.data.readers.text import Text, reading, uncompressed_name
from dpclip.data.row_checks import require_no_lone_choice
from dpclip.data.split_column import split_by_column
from dpclip.data.table import Source, Table
from dpclip.utils.errors import UserError, explaining, listing
from dpclip.utils.files import private_subfolder
from dpclip.utils.hub import is_hub_id

logger = logging.getLogger(__name__)
Data: TypeAlias = str | Path | Dataset | Mapping[str, Dataset] | pd.DataFrame | list[dict[str, Any]]
_FORMS = (
    "a table (CSV, TSV, xlsx, JSON or Parquet), a folder of images, WebDataset shards, "
    "a save_to_disk folder, COCO captions or a Hub id"
)
_BINARY_FORMATS = {"shards": shards.SUFFIXES, "parquet": parquet.SUFFIXES, "xlsx": spreadsheets.XLSX_SUFFIXES}
_TEXT_FORMATS = {"csv": spreadsheets.CSV_SUFFIXES, "json": json_files.SUFFIXES}  # which may be compressed
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".zip", ".gz")
_CAPTION_FILE = re.compile(r"(captions?|[^/]*\.token)\.(txt|json)", re.IGNORECASE)
_RANGE = re.compile(r"(-?[0-9]+)\.\.(-?[0-9]+)")
_EXCLUDES_NOTHING = "--exclude matches nothing. Write it as the paths are in the table, or below the data's folder."
_MOST_FILES = 100_000


def open_source(
    data: Data,
    cache_dir: Path | None = None,
    config: SourceSettings | None = None,
    *,
    to_train: bool = False,
    needs_join: bool = True,
    joined_tables: dict[object, Table] | None = None,
) -> Source:
    """Open any kind of data as named splits.

    Args:
        data: A path, a pattern, a Hub id, or rows that are already in Python.
        cache_dir: Where copies of the data may go. Without it they stay in memory.
        config: The flags that say how to read it. By default, none are set.
        to_train: Whether a guarantee will rest on these rows, so that no row may change how another is read.
        needs_join: Whether to refuse rows that lack the key of --join. If not, they are read without it.
        joined_tables: Keeps the tables of --join, for other sources that are opened with the same flags.

    Returns:
        The source. Its choice of a split is refused wherever one unit could have made it.
    """
    config = config or SourceSettings()
    settings = config.as_a(IndexedImages if getattr(config, "side", None) == "image" else DataSettings)
    cache_dir = cache_dir and private_subfolder(cache_dir)
    headers = [tuple(names) for is_mark, names in groupby(config.columns, "/".__eq__) if not is_mark]
    source = _open(data, cache_dir, replace(settings, columns=headers[0]) if headers else settings, to_train)
    is_folder = isinstance(data, str | Path) and os.path.isdir(data)  # noqa: PTH112
    given = config.caption_column or ()
    captions = [given, *given.split(",")] if isinstance(given, str) else given
    paths = [*captions, config.label_column, settings.unit_column, config.split_column, getattr(config, "by", None)]
    paths += [*getattr(config, "keep", ()), *getattr(config, "keep_numbers", ()), getattr(config, "id_column", None)]

    others = {} if joined_tables is None else joined_tables

    def read(split: str) -> Table:
        table = source.splits[split]()
        unused = [names for names in headers if list(names) != table.rows.column_names]
        for name, ours, theirs in config.joins:
            if needs_join or by_name(table.rows.column_names, [ours, *fields_of(ours)]):
                columns = next((names for names in unused if by_name(names, [theirs, *fields_of(theirs)])), ())
                own = replace(settings, columns=columns, delimiter=settings.delimiter if columns else None)
                if (key := (name, theirs, columns)) not in others:
                    others[key] = read_table(name, replace(own, join=(name,), on=(theirs,)), cache_dir)
                table = join(table, others[key], name, ours, theirs, is_public="shared-key" in settings.accept)
        table = with_image_rows(table, config, paths)
        if config.exclude and not (table.excluded or is_folder) and split in ("train", source.own_split):
            logger.warning(_EXCLUDES_NOTHING)
        return table

    joined = replace(source, splits={split: partial(read, split) for split in source.splits})
    return replace(split_by_column(joined, settings, to_train=to_train), check=partial(require_no_lone_choice, config))


def read_table(name: str, config: DataSettings, cache_dir: Path | None = None) -> Table:
    """Return the rows of a file, a pattern of files or a `book.xlsx#Sheet`, as they are stored."""
    book, _, sheet = name.partition(".xlsx#")
    name = f"{book}.xlsx" if sheet else name
    if os.path.isdir(name) or not (_files_named(name) or _files_named(json_files.within(name)[0])):  # noqa: PTH112
        raise UserError(f"There is no table {name}. Give --join a CSV, TSV, xlsx, JSON or Parquet file.")
    source = _open(name, cache_dir, config, to_train=True)
    return source.splits[source.training_split(sheet or None)]()


def _open(data: Data, cache_dir: Path | None, config: DataSettings, to_train: bool) -> Source:
    if isinstance(data, pd.DataFrame | list):
        return Source("The dataset", {"train": partial(fields.tabulate_objects, data)}, own_split="train")
    if isinstance(data, Dataset):
        return Source("The dataset", {"train": partial(_as_shown, data)}, own_split="train")
    if isinstance(data, Mapping) and all(isinstance(rows, Dataset) for rows in data.values()):
        return Source("The dataset", {str(name): partial(_as_shown, rows) for name, rows in data.items()})
    if not isinstance(data, str | Path):
        raise UserError(
            f"Cannot read a {type(data).__name__}: sampling needs every row to be reachable. "
            f"Pass a datasets.Dataset, a DataFrame, a list of dicts, or {_FORMS}."
        )
    name = str(data)
    if os.path.isdir(path := Path(data).expanduser()):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _open_folder(path, cache_dir, config)
    if files := _files_named(name):
        return _open_files(name, files, (), cache_dir, config)
    pattern, within = json_files.within(name)
    if within and (files := _files_named(pattern)):
        split = split_named_in(Path(pattern).name) or "train"
        return Source(
            name, {split: partial(json_files.read, files, _roots(files), Text(config.encoding), within)}, split
        )
    # A mistyped path may name a patient or a project, so it is not sent to the Hub.
    if isinstance(data, Path) or format_of(name) or name.lower().endswith(_UNSUPPORTED) or not is_hub_id(name):
        raise UserError(f"There is no file or folder {name}. Give {_FORMS}.")
    if to_train and (copy := hub.download(name, cache_dir)):
        return replace(_open_download(name, copy, cache_dir, config), name=name)
    return hub.open_dataset(name, cache_dir)


def _as_shown(rows: Dataset, image_roots: tuple[Path, ...] = ()) -> Table:
    """A format only changes what the data set hands out. We read the table beneath, which holds all that it hides."""
    view = rows.format
    if view["type"] == "custom":
        raise UserError(
            "The dataset has a transform (with_transform or set_transform), which would be ignored: its rows would be "
            "read unchanged. Apply it beforehand, with dataset.with_format(None).map(...)."
        )
    if not view["output_all_columns"] and (hidden := [n for n in rows.column_names if n not in view["columns"]]):
        raise UserError(
            f"The dataset's format (with_format or set_format) hides {listing(hidden)}, which would be read anyway. "
            "Drop such columns with dataset.remove_columns(...), or show them with dataset.with_format(None)."
        )
    return Table(rows, image_roots)


def _files_named(name: str) -> list[Path]:
    """Return one file, the matches of a glob, or those of WebDataset's `shards/{000..099}.tar` and `a.tar::b.tar`."""
    if os.path.isfile(path := Path(name).expanduser()):  # noqa: PTH113
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return list(map(Path, matches))
    with explaining(ValueError, f"Cannot expand {name!r}", "Check its braces."):
        is_too_long = any(abs(int(last) - int(first)) > _MOST_FILES for first, last in _RANGE.findall(name))
        every = (own for part in name.split("::") for own in braceexpand(part, escape=False))
        if is_too_long or len(names := list(islice(every, _MOST_FILES + 1))) > _MOST_FILES:
            raise ValueError(f"the limit is {_MOST_FILES:,} files")
    files = [Path(own).expanduser() for own in dict.fromkeys(names)] if names != [name] else []
    for file in files:
        if not os.path.isfile(file):  # noqa: PTH113
            raise UserError(f"{name} names {str(file)!r}, which is no file. Check the range.")
    return files


def format_of(name: str) -> str | None:
    """Return the kind of table or shard that a file's name says it is, if any."""
    found = [kind for kind, suffixes in _BINARY_FORMATS.items() if name.lower().endswith(suffixes)]
    found += [kind for kind, suffixes in _TEXT_FORMATS.items() if uncompressed_name(name).endswith(suffixes)]
    return found[0] if found else None


def _open_files(
    name: str, files: Sequence[Path], roots: tuple[Path, ...], cache_dir: Path | None, config: DataSettings
) -> Source:
    split = split_named_in(Path(name).name) or "train"
    kind = _common_format(files)
    if len(files) == 1 and kind == "json":
        return json_files.open_file(files[0], split, (files[0].parent, *roots), Text(config.encoding))
    if len(files) == 1 and kind == "xlsx":
        return spreadsheets.open_workbook(files[0], split, (files[0].parent, *roots), config)
    own_split = None if kind == "xlsx" else split  # of one workbook, --split train would name a sheet
    return Source(name, {split: partial(_read, files, split, roots, cache_dir, config)}, own_split)


def _common_format(files: Sequence[Path]) -> str:
    if (kind := format_of(files[0].name)) is None:
        raise UserError(f"Cannot read {str(files[0])!r}: that kind of file is not supported. Give {_FORMS}.")
    if other := next((file for file in files if format_of(file.name) != kind), None):
        raise UserError(f"{str(files[0])!r} and {str(other)!r} are of different kinds. Name files of one kind.")
    return kind


def _read(
    files: Sequence[Path], split: str, roots: tuple[Path, ...], cache_dir: Path | None, config: DataSettings
) -> Table:
    kind = _common_format(files)
    roots = (*_roots(files), *roots)
    if kind == "shards":
        return shards.read(files, cache_dir, config)
    if kind == "parquet":
        return parquet.read(files, roots, cache_dir)
    if kind == "json":
        return json_files.read(files, roots, Text(config.encoding))
    if kind == "xlsx":
        return spreadsheets.read_workbooks(files, split, roots, config)
    return spreadsheets.read_csv(files, roots, config)


def _roots(files: Sequence[Path]) -> tuple[Path, ...]:
    """The files' folder, if they have but one. Otherwise one file's rows could find another's images."""
    return (files[0].parent,) if len({file.parent for file in files}) == 1 else ()


def _open_download(repo_id: str, folder: Path, cache_dir: Path | None, config: DataSettings) -> Source:
    files = folders.files_below(folder)
    if not (named := hub.files_by_card(repo_id, folder, files)):
        root = hub.root_of_splits(repo_id, _tables_among(files), folders.images_among(folder, files))
        return _open_folder(folder / root, cache_dir, config)

    def read(split: str) -> Table:
        if not named[split] or not all(format_of(name) and not name.lower().endswith(".txt") for name in named[split]):
            raise hub.cannot_train(repo_id, f"for the split {split!r}, its card does not name tables or shards alone")
        return _read([folder / name for name in named[split]], split, (folder,), cache_dir, config)

    return Source(repo_id, {split: partial(read, split) for split in named})


def _open_folder(folder: Path, cache_dir: Path | None, config: DataSettings) -> Source:
    is_one_saved_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if is_one_saved_split or (folder / "dataset_dict.json").is_file():
        return _open_saved(folder)
    if not config.sidecar and (coco := json_files.coco_files(folder)):
        source = json_files.open_coco_folder(folder, coco, Text(config.encoding))
        return _passing_over(source, folder, read=[], also=coco if len(coco) > 1 else [])
    is_excluded = excluding(config.exclude)
    joined = {file.resolve() for name in config.join for file in _files_named(name)}
    files = list(filterfalse(is_excluded, every := folders.files_below(folder)))
    if config.exclude and files == every:
        logger.warning(_EXCLUDES_NOTHING)
    files = [name for name in files if not (joined and format_of(name) and (folder / name).resolve() in joined)]
    if config.sidecar and (images := folders.open_images(folder, files, config)):
        return images
    tables = _tables_among([name for name in files if not parquet.is_index(folder / name)])
    if len(tables) == 1 and format_of(tables[0]) == "xlsx":
        book = [folder / tables[0]]
        return _passing_over(_open_files(tables[0], book, (folder,), cache_dir, config), folder, book)
    if tables:
        return _open_tables(folder, tables, cache_dir, config)
    if captions := _caption_list(folder, files):
        return _passing_over(_open_files(str(captions), [captions], (), cache_dir, config), folder, [captions])
    if images := folders.open_images(folder, files, config):
        return images
    raise UserError(f"The folder {folder} holds no images, tables or shards. Give {_FORMS}.")


def _open_saved(folder: Path) -> Source:
    """Open a `save_to_disk` folder. It is mapped where it lies, with no copy."""
    with reading(folder, "a saved data set", "Save it again"):
        saved = load_from_disk(str(folder.absolute()), keep_in_memory=False)
        own_split = (split_named_in(folder.name) or "train") if isinstance(saved, Dataset) else None
        splits = {own_split: saved} if own_split else saved
        for rows in splits.values():
            rows.data.validate(full=True)  # a damaged offset would point outside the file
    roots = (folder, folder.absolute().parent)
    return Source(
        str(folder), {str(split): partial(_as_shown, rows, roots) for split, rows in splits.items()}, own_split
    )


def _open_tables(folder: Path, tables: Sequence[str], cache_dir: Path | None, config: DataSettings) -> Source:
    """Splits follow the names, as on the Hub: `data/train-00000-of-00002.parquet` or `train/metadata.csv`."""
    has_splits = any(map(split_named_in, tables))
    splits: dict[str, list[Path]] = {}
    for table in tables:
        split = split_named_in(table) or (Path(table).stem if has_splits else "train")
        splits.setdefault(split, []).append(folder / table)
    for group in splits.values():
        # Two spreadsheets are more often two versions than two parts.
        if len({file.name for file in group}) > 1 and format_of(group[0].name) not in ("shards", "parquet"):
            raise UserError(
                f"The folder {folder} holds several tables: {listing(file.name for file in group[:10])}. "
                "Name one, stack them with a pattern such as 'part-*.csv', or give --join TABLE --on KEY."
            )

    def read(split: str) -> Table:
        table = _read(splits[split], split, (folder,), cache_dir, config)
        return table.passing_over(partial(_other_data, folder, splits[split]))

    return Source(str(folder), {split: partial(read, split) for split in splits})


def _caption_list(folder: Path, files: Sequence[str]) -> Path | None:
    """Return the folder's list of all captions, such as Flickr8k's `captions.txt`."""
    if not (found := list(filter(_CAPTION_FILE.fullmatch, files))):
        return None
    stems = {Path(name).stem for name in found}
    rivals = [name for name in files if is_image_name(name) and name.rpartition(".")[0] in stems]
    if len(found) > 1 or rivals:
        raise UserError(
            f"{folder} has {listing([*found, *rivals])}, so it is unclear what holds the captions. "
            "Point --data at the list of captions, or rename these."
        )
    return folder / found[0]


def _passing_over(source: Source, folder: Path, read: Sequence[Path], also: Sequence[Path] = ()) -> Source:
    """Note in each split that it takes precedence over the folder's other data."""

    def table(split: str) -> Table:
        return source.splits[split]().passing_over(partial(_other_data, folder, read, also))

    return replace(source, splits={split: partial(table, split) for split in source.splits})


def _other_data(folder: Path, read: Sequence[Path], also: Sequence[Path] = ()) -> list[Path]:
    """Return whatever could be read as the folder's data, and `also`, less the files that are `read`."""
    files = folders.files_below(folder)
    found = [folder / name for name in (*filter(_is_table, files), *folders.images_among(folder, files))]
    return [file for file in (*found, *also) if file not in read]


def _is_table(name: str) -> bool:
    return bool(format_of(name)) and not uncompressed_name(name).endswith((".txt", ".json"))  # which lie beside images


def _tables_among(files: Sequence[str]) -> list[str]:
    """Return the shards, else the tables named `metadata`, else Parquet, else other tables, compressed ones last."""
    tables = list(filter(_is_table, files))
    return (
        [name for name in tables if format_of(name) == "shards"]
        or [name for name in tables if Path(name).stem.lower() == "metadata"]
        or [name for name in tables if format_of(name) == "parquet"]
        or [name for name in tables if uncompressed_name(name) == name.lower()]
        or tables
    )


_HELD_OUT_SHARE = 2 / 9  # about 400 of 1,797


def load_digits() -> dict[str, Dataset]:
    """Return the demo's data, scikit-learn's copy of the UCI digits (Alpaydin and Kaynak), split by a hash of each."""
    from sklearn.datasets import load_digits as load_arrays  # slow to import

    digits = load_arrays()
    splits: dict[str, list[dict[str, object]]] = {"train": [], "test": []}
    for pixels, label in zip((digits.images * 255 / 16).round().astype(np.uint8), digits.target, strict=True):
        held_out = hashlib.sha256(pixels.tobytes()).digest()[0] < 256 * _HELD_OUT_SHARE
        splits["test" if held_out else "train"].append({"image": pixels, "label": label})
    features = Features(image=Image(), label=ClassLabel(names=[str(digit) for digit in range(10)]))
    return {name: Dataset.from_list(rows, features) for name, rows in splits.items()}
