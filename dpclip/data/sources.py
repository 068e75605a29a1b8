"""Finding the right reader for what the user named."""

import glob
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from datasets import Dataset

from dpclip.data import coco, hub, parquet
from dpclip.data.table import Source, Table
from dpclip.errors import UserError
from dpclip.hub import is_hub_id

Data: TypeAlias = str | Path | Dataset | Mapping[str, Dataset]
_FORMS = "a Hub id, Parquet files (one, a glob or a folder), or COCO captions (a JSON file or its folder)"


def open_source(data: Data, cache_dir: Path | None = None) -> Source:
    """Copies of the data are kept in memory or under `cache_dir`, and nowhere else."""
    if isinstance(data, Dataset):
        return Source("The dataset", {"train": partial(Table, data)}, own_split="train")
    if isinstance(data, Mapping) and all(isinstance(rows, Dataset) for rows in data.values()):
        return Source("The dataset", {str(name): partial(Table, rows) for name, rows in data.items()})
    if not isinstance(data, str | Path):
        raise UserError(
            f"Cannot read a {type(data).__name__}: sampling needs every row to be reachable. "
            f"Pass a datasets.Dataset, or {_FORMS}."
        )
    name, path = str(data), Path(data).expanduser()
    if path.is_dir():
        if annotations := coco.caption_files(path):
            return coco.open_files(name, annotations)
        if files := parquet.files_below(path):
            return parquet.open_folder(path, files, cache_dir)
        raise UserError(f"The folder {name} holds no Parquet files and no COCO captions. Give {_FORMS}.")
    if path.is_file():
        if path.suffix.lower() == ".json":
            return coco.open_file(path)
        if path.suffix.lower() in parquet.SUFFIXES:
            return parquet.open_files(name, [path], cache_dir)
        raise UserError(f"Cannot read {name}: that kind of file is not supported. Give {_FORMS}.")
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 (the pattern may be absolute)
        return parquet.open_files(name, [Path(match) for match in matches], cache_dir)
    if is_hub_id(name):
        return hub.open_dataset(name, cache_dir)
    raise UserError(f"There is no file or folder {name}. Give {_FORMS}.")
