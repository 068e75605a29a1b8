"""COCO captions, in the official JSON and in Karpathy's."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from dpclip.data.keys import key_text
from dpclip.data.names import CAPTION_COLUMNS, COCO_ID_COLUMNS, IMAGE_COLUMNS, LABEL_COLUMNS, canonical_split, folded
from dpclip.data.readers.fields import Fields, tabulate
from dpclip.data.readers.text import Text, reading, storable
from dpclip.data.table import Source, Table, in_memory, sharing
from dpclip.utils.errors import UserError, first_line

_PREFIX = "captions_"
_TAKEN = frozenset(map(folded, (*IMAGE_COLUMNS, *CAPTION_COLUMNS, *LABEL_COLUMNS, *COCO_ID_COLUMNS)))
_Image = tuple[Any, str, list[Any], Mapping[str, Any]]  # COCO id, path, captions, and its entry


def caption_files(folder: Path) -> list[Path]:
    """Those that are named as COCO's."""
    official = sorted([*folder.glob(f"{_PREFIX}*.json"), *folder.glob(f"annotations/{_PREFIX}*.json")])
    return official or sorted(folder.glob("dataset_coco.json"))


def open_files(name: str, files: Sequence[Path], text: Text) -> Source:
    """A folder's files. `train` and `validation` come from one year: the years' splits overlap."""
    if not files[0].name.startswith(_PREFIX):
        return open_file(files[0], text)
    years = sorted({_split_and_year(file)[1] for file in files})
    if len(years) > 1:
        raise UserError(
            f"{name} holds captions of several editions ({', '.join(years)}), whose splits overlap. "
            f"Name one file, such as {files[-1]}."
        )
    return Source(name, {_split_and_year(file)[0]: partial(_read_official, file, text) for file in files})


def open_file(path: Path, text: Text) -> Source:
    document = _parse(path, text)
    if "annotations" not in document:
        return _karpathy(path, document)
    split, year = _split_and_year(path)
    splits = {split: partial(_read_official, path, text, document)}
    sibling = path.with_name(f"{_PREFIX}val{year}.json")
    if split == "train" and path.name.startswith(_PREFIX) and sibling.is_file():
        splits["validation"] = partial(_read_official, sibling, text)
    return Source(str(path), splits, own_split=split)


def _split_and_year(path: Path) -> tuple[str, str]:
    name = path.stem.removeprefix(_PREFIX)
    split = name.rstrip("0123456789")
    return canonical_split(split) or "train", name[len(split) :]


def _parse(path: Path, text: Text) -> dict[str, Any]:
    whole = "".join(text.pieces(path))
    with reading(path, "JSON", "Mend it, or export it again", (ValueError, RecursionError)):
        document = json.loads(whole)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise UserError(
            f"{path} has no list of 'images'. Give COCO's captions_*.json, Karpathy's file, or one record a line."
        )
    return document


@contextmanager
def _expecting(path: Path, layout: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        fault = f"an entry has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path} is not a COCO captions file: {fault}. It needs {layout}.") from error


def _read_official(path: Path, text: Text, document: Mapping[str, Any] | None = None) -> Table:
    document = document or _parse(path, text)
    with _expecting(path, "'images' with id and file_name, and 'annotations' with image_id and caption"):
        ids = [key_text(image["id"]) for image in document["images"]]
        captions: dict[str, list[Any]] = {key: [] for key in ids}
        for annotation in document["annotations"]:
            if (key := key_text(annotation["image_id"])) not in captions:
                raise UserError(
                    f"{path} has a caption for image_id {annotation['image_id']!r}, which is not among "
                    "its 'images'. Add the image, or remove the caption."
                )
            captions[key].append(annotation["caption"])
        entries = zip(ids, document["images"], strict=True)
        images = [(image["id"], image["file_name"], captions[key], image) for key, image in entries]
        shared = sharing(enumerate(ids), "the captions of one image id")
        unread = frozenset(("annotations", field) for annotation in document["annotations"] for field in annotation)
        return replace(_table(images, path, path.stem.removeprefix(_PREFIX)), shared=shared, inner_fields=unread)


def _karpathy(path: Path, document: Mapping[str, Any]) -> Source:
    splits: dict[str, list[_Image]] = {}
    layout = "'annotations', or 'images' with filename, split and sentences"
    with _expecting(path, layout):
        for image in document["images"]:
            split = canonical_split(image["split"]).replace("restval", "train")
            file = str(Path(image.get("filepath", ""), image["filename"]))
            captions = [sentence["raw"] for sentence in image["sentences"]]
            splits.setdefault(split, []).append((image.get("cocoid", file), file, captions, image))
        tables = {split: _table(images, path, "") for split, images in splits.items()}
    if "train" in tables:  # without it, a lone split would be trained on
        tables["train"] = tables["train"].passing_over(partial(list, sorted(tables.keys() - {"train"})))
    return Source(str(path), {split: partial(tables.__getitem__, split) for split in tables})


def _table(images: Sequence[_Image], path: Path, subfolder: str) -> Table:
    columns = {
        "cocoid": pa.array([key_text(key) for key, *_ in images], pa.string()),
        "image": pa.array([_storable(file) for _, file, *_ in images], pa.string()),
        "caption": pa.array([list(map(_storable, texts)) for *_, texts, _ in images], pa.list_(pa.string())),
    }
    others = tabulate(_other_fields(entry) for *_, entry in images)
    columns |= dict(zip(others.rows.column_names, others.rows.data.columns, strict=True))
    folder = path.absolute().parent
    places = (folder.parent, folder.parent / "images", folder, folder / "images")
    return replace(others, rows=in_memory(pa.table(columns)), image_roots=places, image_subfolder=subfolder)


def _other_fields(entry: Mapping[str, Any]) -> Fields:
    """One of them may hold a person's id."""
    return {
        name: str(cell) if isinstance(cell, str | int | float) else None
        for name, cell in entry.items()
        if folded(name) not in _TAKEN
    }


def _storable(text: str | None) -> str | None:
    return None if text is None else storable(text)
