"""Data sets on the Hugging Face Hub. Any of them may be private, so none goes to a default cache.

Parquet is copied a file at a time, and each is deleted once its rows are stored. Any other repository is downloaded
for our own readers if it is trained on, since `datasets` reads each of its rows by what the others hold, and is
otherwise left to `datasets`.
"""

import glob
import hashlib
import io
import json
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import datasets
import pyarrow as pa
from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS, sanitize_patterns
from datasets.exceptions import DatasetNotFoundError
from filelock import FileLock
from huggingface_hub import DatasetCard, HfApi, HfFileSystem, constants, snapshot_download
from pyarrow.parquet import read_schema

from dpclip.data.names import SPLIT_WORDS, canonical_split, is_image_name, split_named_in
from dpclip.data.readers import parquet, shards, storage
from dpclip.data.readers.downloads import fetch
from dpclip.data.readers.text import reading
from dpclip.data.table import Source, Table, in_memory
from dpclip.utils import progress
from dpclip.utils.errors import UNREADABLE, UserError, first_line, listing
from dpclip.utils.files import hold, make_private_folder, remove_unless_held, write_json
from dpclip.utils.hub import download_failure, fetching, status_of

logger = logging.getLogger(__name__)
_LISTING_VERSION = 1
_REFUSED = (401, 403, 404)  # its owners may have withdrawn the data, so no earlier copy is used
_PARQUET = {"parquet", "geoparquet", "gpq"}  # as `datasets` knows it
_OTHER_DATA = {"tar", "tgz", "csv", "tsv", "jsonl", "ndjson", "xlsx", "arrow"}
_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".lz4")
_PLAIN_SETTINGS = {"config_name", "default", "description", "version", "drop_labels", "data_files"}
_HUB_SPLITS = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
_HUB_WORD = re.compile(rf"(?<![^{NON_WORDS_CHARS}/])({'|'.join(_HUB_SPLITS)})(?=[{NON_WORDS_CHARS}/])")
_BLOCKS: dict[str, Any] = {"block_size": 16 << 20, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}


class NoCacheFolder(UserError):
    """The files must be downloaded, and no private folder was given."""


def open_dataset(repo_id: str, cache_dir: Path | None) -> Source:
    """Open a data set in the splits that `datasets` finds. What is read goes into `cache_dir`, else into memory."""
    if found := _listing(repo_id, cache_dir):
        return Source(repo_id, {name: partial(_read_parquet, repo_id, found, name, cache_dir) for name in found.files})
    with _fetching(repo_id, cache_dir):
        if cache_dir is None:
            splits = datasets.load_dataset(repo_id, streaming=True)
        else:
            splits = datasets.load_dataset(repo_id, cache_dir=str(cache_dir / "datasets"))
    return Source(repo_id, {split: partial(_read_loaded, repo_id, rows, cache_dir) for split, rows in splits.items()})


@dataclass(frozen=True)
class _Listing:
    """The Parquet files of a data set. With this and the copies, a cache needs no network."""

    files: dict[str, list[str]]  # each split's, as addresses that name their commit
    features: dict[str, Any]
    is_declared: bool  # whether the features are the card's, and not the first file's


def _listing(repo_id: str, cache_dir: Path | None) -> _Listing | None:
    """Return the Hub's listing, or the last one if the Hub is out of reach. None if it is not plain Parquet."""
    saved = cache_dir and _home(repo_id, cache_dir) / "parquet.json"
    with _fetching(repo_id, cache_dir):
        try:
            found = _fetch_listing(repo_id, cache_dir)
        except Exception as error:
            if not saved or isinstance(error, DatasetNotFoundError) or status_of(error) in _REFUSED:
                raise
            if found := _load_listing(saved):
                logger.warning("Cannot reach the Hub, so %s is read as it was last time.", repo_id)
            elif not (cache_dir and (cache_dir / "datasets").exists()):  # where `datasets` may have a copy of its own
                raise
            return found
        if saved and found:
            with FileLock(make_private_folder(saved.parent) / "lock"):
                write_json(saved, {"format_version": _LISTING_VERSION, **asdict(found)})
        elif saved:
            saved.unlink(missing_ok=True)
    return found


def _fetch_listing(repo_id: str, cache_dir: Path | None) -> _Listing | None:
    builder = _builder(repo_id, cache_dir)
    config = builder.config
    if builder.name != "parquet" or config.columns or config.filters or config.on_bad_files != "error":
        return None
    files = {str(split): list(urls) for split, urls in config.data_files.items()}
    urls = [url for own in files.values() for url in own]
    if not urls or not all(url.startswith("hf://") and url.rpartition(".")[2] in _PARQUET for url in urls):
        return None
    features = builder.info.features or datasets.Features.from_arrow_schema(_schema(urls[0]))
    return _Listing(files, features.to_dict(), builder.info.features is not None)


def _load_listing(path: Path) -> _Listing | None:
    with suppress(*UNREADABLE):
        stored = json.loads(path.read_bytes())
        if stored.pop("format_version") == _LISTING_VERSION:
            return _Listing(**stored)
    return None


def _read_parquet(repo_id: str, found: _Listing, split: str, cache_dir: Path | None) -> Table:
    urls = found.files[split]
    schema = datasets.Features.from_dict(found.features).arrow_schema

    bar = progress.bar(desc=f"Reading {repo_id}", total=len(urls), unit="file", leave=False, delay=2)

    def part(place: int, packer: storage.Packer, copy: Path | None) -> Iterator[pa.RecordBatch]:
        url = urls[place]
        with (
            fetching("data set", repo_id),
            reading(url, "Parquet", "Ask the data set's owners to mend it", faults=pa.ArrowException),
            fetch(url, copy).open("rb") if copy else HfFileSystem().open(url, "rb", **_BLOCKS) as file,
        ):
            yield from parquet.packed_batches(file, url, file.seek(0, io.SEEK_END), schema, packer)
        bar.update(place + 1 - bar.n)

    parts, identity = [partial(part, place) for place in range(len(urls))], json.dumps([urls, found.features])
    with bar:
        if cache_dir:
            table = storage.store_in_parts(parts, schema, identity, cache_dir, f"{repo_id} {split}")
        else:
            table = storage.store(lambda packer: chain(*(each(packer, None) for each in parts)), schema, identity, None)
    if not found.is_declared:
        name = hashlib.sha256(json.dumps(found.files).encode()).hexdigest()[:32]
        passed = cache_dir and cache_dir / f"{name}.columns-checked"
        table = replace(table, unfit_for_training=partial(_differing_columns, repo_id, found.files, passed, cache_dir))
    return _passing_over_the_rest(table, repo_id)


def _read_loaded(repo_id: str, rows: datasets.Dataset | datasets.IterableDataset, cache_dir: Path | None) -> Table:
    with _fetching(repo_id, cache_dir):
        if cache_dir is None:
            rows = _collected(rows)
        storage.require_intact(rows)
    if (kind := rows.info.builder_name) == "parquet":
        passed = Path(rows.cache_files[0]["filename"]).with_name("columns-checked") if rows.cache_files else None
        unfit = partial(_differing_columns, repo_id, None, passed, cache_dir)
    else:
        cause = f"it is not in Parquet throughout, and the {kind} loader reads each row by what the others hold"
        unfit = partial(str, cannot_train(repo_id, cause))
    return _passing_over_the_rest(Table(rows, unfit_for_training=unfit), repo_id)


def _collected(stream: datasets.IterableDataset) -> datasets.Dataset:
    if stream.info.builder_name == "webdataset":  # its fields come in no fixed order, which Arrow batches need
        table = pa.Table.from_pylist(list(stream.decode(False)), stream.features.arrow_schema)
    else:
        table = pa.concat_tables(stream.with_format("arrow").iter(batch_size=256))
    if stream.features is not None:
        table = table.replace_schema_metadata(stream.features.arrow_schema.metadata)
    rows = in_memory(table)
    rows.info.builder_name = stream.info.builder_name  # tells whether class names come from folders
    return rows


def _passing_over_the_rest(table: Table, repo_id: str) -> Table:
    return table.passing_over(partial(list, [f"the rest of {repo_id}"]))  # `datasets` finds splits by files' names


def _differing_columns(
    repo_id: str, files: dict[str, list[str]] | None, passed: Path | None, cache_dir: Path | None
) -> str:
    """Say if the first Parquet file would decide how the others are read, else return "".

    Without `files`, it asks `datasets` for them. The file `passed` records a pass, so that a cache needs no network.
    """
    if passed and passed.exists():
        return ""
    with _fetching(repo_id, cache_dir):
        if files is None:
            builder = _builder(repo_id, cache_dir)
            files = builder.config.data_files if builder.info.features is None else {}
        schemas = [_schema(url) for urls in files.values() for url in urls]
        if not all(parquet.are_alike(schemas[0], other) for other in schemas[1:]):
            return f"The files of {repo_id} differ in their columns or classes. Give its features in its card."
        if passed:
            passed.touch()
    return ""


def _schema(url: str) -> pa.Schema:
    with HfFileSystem().open(url, "rb") as file:
        return read_schema(file)


def _builder(repo_id: str, cache_dir: Path | None) -> datasets.DatasetBuilder:
    """With no cached copy and no guess from the Hub's viewer, any features are those of the data set's card."""
    with _configured(datasets.config, USE_PARQUET_EXPORT=False), TemporaryDirectory(dir=cache_dir) as empty:
        return datasets.load_dataset_builder(repo_id, cache_dir=empty)


def download(repo_id: str, cache_dir: Path | None) -> Path | None:
    """Return a copy of the repository for our own readers, or None if it has a Parquet file.

    `datasets` goes by the commonest suffix, which one unit can sway. A unit that brings the only Parquet file is read
    alone, or not as Parquet, and training refuses both.
    """
    home = cache_dir and _home(repo_id, cache_dir)
    try:
        info = HfApi().dataset_info(repo_id)
    except Exception as error:  # with no earlier copy, `datasets` tries its own and reports the failure
        if not (home and (home / "latest").exists()):
            return None
        if status_of(error) in _REFUSED:
            raise UserError(download_failure("data set", repo_id, error)) from error
        with FileLock(home / "lock"):
            commit = (home / "latest").read_text()
            hold(home / f"{commit}.held")
        logger.warning("Cannot reach the Hub, so %s is read as it was at commit %s.", repo_id, commit)
        return home / commit
    names = [file.rfilename for file in info.siblings or ()]
    suffixes = {suffix for name in names for suffix in Path(name).name.lower().split(".")[1:]}
    if suffixes & _PARQUET:
        if home:
            (home / "latest").unlink(missing_ok=True)
        return None
    if f"{repo_id.rpartition('/')[2]}.py" in names and not (suffixes & _OTHER_DATA or any(map(is_image_name, names))):
        raise _only_a_script(repo_id)
    if home is None:
        raise NoCacheFolder(f"{repo_id} is not in Parquet, so it must be downloaded. Give a folder with --cache-dir.")
    with _fetching(repo_id, cache_dir), FileLock(make_private_folder(home) / "lock"):
        folder = home / str(info.sha)  # one for each commit, so that deleted files stay deleted
        snapshot_download(repo_id, repo_type="dataset", revision=info.sha, local_dir=folder)
        (home / "latest").write_text(folder.name)
        hold(folder.with_suffix(".held"))  # until the process ends, since its images are read where they lie
        for old in set(home.glob("*/")) - {folder}:
            if remove_unless_held(old.with_suffix(".held")):
                shutil.rmtree(old, ignore_errors=True)
    return folder


def files_by_card(repo_id: str, folder: Path, files: Sequence[str]) -> dict[str, list[str]]:
    """Return those of a download's `files` that its card names for each split, if it names any.

    It refuses a repository of which the Hub shows other data than our readers would find.
    """
    try:
        card = DatasetCard.load(folder / "README.md").data.to_dict() if "README.md" in files else {}
        configs = card.get("configs") or [{}]
        defaults = [c for c in configs if len(configs) == 1 or c.get("default") or c["config_name"] == "default"]
        config: dict[str, Any] = defaults[0] if len(defaults) == 1 else {}
        patterns = sanitize_patterns(config["data_files"]) if "data_files" in config else {}
        named = {str(split): _matching(globs, folder, files) for split, globs in patterns.items()}
    except Exception as error:  # from YAML, or from a value of the wrong type
        raise cannot_train(repo_id, f"its card cannot be read ({first_line(error)})") from error
    if len(defaults) != 1:
        raise cannot_train(repo_id, "its card has several configs, and no one default")
    if settings := sorted(config.keys() - _PLAIN_SETTINGS):
        raise cannot_train(repo_id, f"its card sets {listing(settings)}, which dpclip does not follow")
    if (folder / ".huggingface.yaml").exists():
        raise cannot_train(repo_id, "it has a .huggingface.yaml, which dpclip does not follow")
    if "'class_label'" in repr(card.get("dataset_info")) and (named or not any(map(is_image_name, files))):
        # Integers would count the lines of --labels, which may be in another order.
        remedy = "pass it with --labels, listing all of the card's classes in their order"
        raise cannot_train(repo_id, "its class names are in its card alone", remedy)
    for name in (name for names in named.values() for name in names) if named else files:
        if name.lower().endswith(_ARCHIVES) and not name.lower().endswith(shards.SUFFIXES):
            raise cannot_train(repo_id, f"dpclip cannot read the archive {name!r}", "unpack it, and pass that")
    return named


def _matching(patterns: Sequence[str], folder: Path, files: Sequence[str]) -> list[str]:
    matches = (glob.glob(pattern, root_dir=folder, recursive=True) for pattern in patterns)  # noqa: PTH207
    found = {Path(match).as_posix() for some in matches for match in some}
    return [name for name in files if name in found]


def root_of_splits(repo_id: str, tables: Sequence[str], images: Sequence[str]) -> str:
    """Return the subfolder of a download to read, and refuse one that the Hub would split otherwise than we do."""
    ours = {table: split_named_in(table) for table in tables}
    root = ""
    if not tables:
        places = {name: _split_folder(name) for name in images}
        root, *rivals = sorted({above for above, _ in places.values()}) or [""]
        if rivals:  # so one more image can bring a refusal, but never another root
            raise cannot_train(repo_id, f"it has splits in {rivals[0]!r}, and images outside them")
        ours = {name: split for name, (_, split) in places.items()}
    elif not any(ours.values()) and Path(tables[0]).stem == "metadata":  # the Hub then goes by the images' names
        ours |= dict.fromkeys(images)
    for name, split in ours.items():
        if (theirs := {_HUB_SPLITS[word] for word in _HUB_WORD.findall(name)}) and split not in theirs:
            raise cannot_train(repo_id, f"the Hub puts {name!r} in the split {min(theirs)!r}, and dpclip would not")
    return root


def _split_folder(name: str) -> tuple[str, str | None]:
    """Return the path above the first folder that names a split, and that split."""
    parents = name.split("/")[:-1]
    for depth, split in enumerate(map(canonical_split, parents)):
        if split in SPLIT_WORDS:
            return "/".join(parents[:depth]), split
    return "", None


def cannot_train(repo_id: str, cause: str, remedy: str = "pass the folder or files that are meant") -> UserError:
    """Return the error for a repository that the user must download first."""
    return UserError(
        f"Cannot train on {repo_id} as it is: {cause}. "
        f"Download it (hf download {repo_id} --repo-type dataset --local-dir FOLDER), and {remedy}."
    )


def _only_a_script(repo_id: str) -> UserError:
    return UserError(
        f"The data set {repo_id} is a loading script, and dpclip runs no code from the Hub. If the Hub has converted "
        f"it, run `hf download {repo_id} --repo-type dataset --revision refs/convert/parquet --local-dir FOLDER`, and "
        "pass those Parquet files. Otherwise fetch the files that the script names, and pass their folder."
    )


def _home(repo_id: str, cache_dir: Path) -> Path:
    return cache_dir / "repositories" / repo_id.replace("/", "--")


@contextmanager
def _fetching(repo_id: str, cache_dir: Path | None) -> Iterator[None]:
    """Keep downloads out of the default caches, and explain a failure."""
    # The `cache_dir` of `datasets` covers only what it converts. Its downloads follow this constant.
    downloads = constants.HF_HUB_CACHE if cache_dir is None else str(make_private_folder(cache_dir) / "hub")
    with (
        fetching("data set", repo_id),
        _configured(constants, HF_HUB_CACHE=downloads, HF_HUB_DISABLE_XET=True),  # Xet has a cache of its own
        _configured(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False),  # would send the name elsewhere
    ):
        try:
            yield
        except RuntimeError as error:
            if "scripts are no longer supported" in str(error):
                raise _only_a_script(repo_id) from error
            raise


@contextmanager
def _configured(settings: ModuleType, **values: object) -> Iterator[None]:
    """Set options that `datasets` and the Hub's client take only from their modules of settings."""
    before = {name: getattr(settings, name) for name in values}
    vars(settings).update(values)
    try:
        yield
    finally:
        vars(settings).update(before)
