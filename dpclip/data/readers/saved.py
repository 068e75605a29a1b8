"""Folders that `save_to_disk` wrote. They are mapped where they lie, with no copy."""

from functools import partial
from pathlib import Path

import datasets

from dpclip.data.names import split_named_in
from dpclip.data.readers.text import reading
from dpclip.data.table import Source, Table


def is_saved_dataset(folder: Path) -> bool:
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()


def open_saved(folder: Path) -> Source:
    with reading(folder, "a saved data set", "Save it again"):
        saved = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
        for rows in [saved] if isinstance(saved, datasets.Dataset) else saved.values():
            rows.data.validate(full=True)  # a damaged offset would point outside the file
    roots = (folder, folder.absolute().parent)
    if isinstance(saved, datasets.Dataset):
        split = split_named_in(folder.name) or "train"
        return Source(str(folder), {split: partial(Table, saved, roots)}, own_split=split)
    return Source(str(folder), {str(split): partial(Table, rows, roots) for split, rows in saved.items()})
