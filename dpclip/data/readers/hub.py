"""Data sets on the Hugging Face Hub. Any of them may be private, so none goes to a default cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetNotFoundError
from filelock import FileLock
from huggingface_hub import HfApi, constants, snapshot_download

from dpclip.data.names import is_image_name
from dpclip.data.readers import hub_parquet, storage
from dpclip.data.readers.hub_layout import refusal
from dpclip.data.readers.hub_parquet import Listing
from dpclip.data.table import Finder, Source, Table, in_memory
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder
from dpclip.utils.hub import download_failure, fetching, status_of

logger = logging.getLogger(__name__)
_REFUSED = (401, 403, 404)  # its owners may have withdrawn the data, so no earlier copy is used
_DATA_SUFFIXES = {"tar", "tgz", "csv", "tsv", "jsonl", "ndjson", "xlsx", "arrow"}


class NoCacheFolder(UserError):
    """The files must be downloaded, and no private folder was given."""


def download(repo_id: str, cache_dir: Path | None) -> Path | None:
    """A copy of the repository for our own readers, or None if it has a Parquet file and so is left to `datasets`.

    That library goes by the commonest suffix, which one unit can sway. A unit that brings the only Parquet file is
    read alone, or not as Parquet, and training refuses both.
    """
    home = cache_dir and _home(repo_id, cache_dir)
    try:
        info = HfApi().dataset_info(repo_id)
    except Exception as error:  # with no earlier copy, `datasets` tries its own and reports the failure
        if not (home and (home / "latest").exists()):
            return None
        if status_of(error) in _REFUSED:
            raise UserError(download_failure("data set", repo_id, error)) from error
        commit = (home / "latest").read_text()
        logger.warning("Cannot reach the Hub, so %s is read as it was at commit %s.", repo_id, commit)
        return home / commit
    names = [file.rfilename for file in info.siblings or ()]
    suffixes = {suffix for name in names for suffix in Path(name).name.lower().split(".")[1:]}
    if suffixes & hub_parquet.SUFFIXES:
        if home:
            (home / "latest").unlink(missing_ok=True)
        return None
    if f"{repo_id.rpartition('/')[2]}.py" in names and not (
        suffixes & _DATA_SUFFIXES or any(map(is_image_name, names))
    ):
        raise _only_a_script(repo_id)
    if home is None:
        raise NoCacheFolder(f"{repo_id} is not in Parquet, so it must be downloaded. Give a folder with --cache-dir.")
    with _fetching(repo_id, cache_dir):
        folder = make_private_folder(home) / str(info.sha)  # one for each commit, so that deleted files stay deleted
        with FileLock(home / "lock"):
            snapshot_download(repo_id, repo_type="dataset", revision=info.sha, local_dir=folder)
            (home / "latest").write_text(folder.name)
    return folder


def open_dataset(repo_id: str, cache_dir: Path | None) -> Source:
    """The chosen split goes into `cache_dir` or, without one, into memory."""
    if (listing := _listing(repo_id, cache_dir)) is None:
        return _open_through_datasets(repo_id, cache_dir)

    def mismatch() -> str:
        with _fetching(repo_id, cache_dir):
            return "" if listing.has_one_header(cache_dir) else _differing(repo_id)

    def read(split: str) -> Table:
        table = listing.read(repo_id, split, cache_dir)
        return replace(table, passed_over=(_rest_of(repo_id),), unfit_for_training=mismatch)

    return Source(repo_id, {split: partial(read, split) for split in listing.files})


def _home(repo_id: str, cache_dir: Path) -> Path:
    return cache_dir / "repositories" / repo_id.replace("/", "--")


def _listing(repo_id: str, cache_dir: Path | None) -> Listing | None:
    note = cache_dir and _home(repo_id, cache_dir) / "parquet.json"
    with _fetching(repo_id, cache_dir):
        try:
            listing = Listing.of(_builder(repo_id, cache_dir))
        except Exception as error:
            if not note or isinstance(error, DatasetNotFoundError) or status_of(error) in _REFUSED:
                raise
            if listing := Listing.load(note):
                logger.warning("Cannot reach the Hub, so %s is read as it was last time.", repo_id)
            elif not (cache_dir and (cache_dir / "datasets").exists()):  # where `datasets` may have a copy of its own
                raise
            return listing
        if note and listing:
            listing.save(note)
        elif note:
            note.unlink(missing_ok=True)
    return listing


def _builder(repo_id: str, cache_dir: Path | None) -> datasets.DatasetBuilder:
    """With no cached copy and no guess from the Hub's viewer, any features are those of the data set's card."""
    with _configured(datasets.config, USE_PARQUET_EXPORT=False), TemporaryDirectory(dir=cache_dir) as empty:
        return datasets.load_dataset_builder(repo_id, cache_dir=empty)


def _rest_of(repo_id: str) -> Finder:
    return partial(list, [f"the rest of {repo_id}"])  # `datasets` finds the splits by the files' names


def _differing(repo_id: str) -> str:
    return f"The files of {repo_id} differ in their columns or classes. Give its features in its card."


def _only_a_script(repo_id: str) -> UserError:
    return UserError(
        f"The data set {repo_id} is a loading script, and dpclip runs no code from the Hub. If the Hub has converted "
        f"it, run `hf download {repo_id} --repo-type dataset --revision refs/convert/parquet --local-dir FOLDER`, and "
        "pass those Parquet files. Otherwise fetch the files that the script names, and pass their folder."
    )


def _open_through_datasets(repo_id: str, cache_dir: Path | None) -> Source:
    with _fetching(repo_id, cache_dir):
        if cache_dir is None:
            splits = datasets.load_dataset(repo_id, streaming=True)
        else:
            splits = datasets.load_dataset(repo_id, cache_dir=str(cache_dir / "datasets"))

    def read(split: str) -> Table:
        with _fetching(repo_id, cache_dir):
            rows = _collected(splits[split]) if cache_dir is None else _checked(splits[split])
        unfit = partial(_inference_in, repo_id, rows, cache_dir)
        return Table(rows, passed_over=(_rest_of(repo_id),), unfit_for_training=unfit)

    return Source(repo_id, {split: partial(read, split) for split in splits})


def _inference_in(repo_id: str, rows: datasets.Dataset, cache_dir: Path | None) -> str:
    """Why some rows may have decided how `datasets` read the others. Empty if none can have."""
    if (kind := rows.info.builder_name) != "parquet":
        return refusal(
            repo_id, f"it is not in Parquet throughout, and the {kind} loader reads each row by what the others hold"
        )
    passed = Path(rows.cache_files[0]["filename"]).with_name("columns-checked") if rows.cache_files else None
    if passed and passed.exists():  # so that a cached copy needs no network
        return ""
    with _fetching(repo_id, cache_dir):
        builder = _builder(repo_id, cache_dir)
        urls = [url for files in builder.config.data_files.values() for url in files]
        if builder.info.features is None and not hub_parquet.share_a_header(urls):
            return _differing(repo_id)
        if passed:
            passed.touch()
    return ""


def _checked(rows: datasets.Dataset) -> datasets.Dataset:
    """`datasets` never checks its cache, so each file is sealed when it is first used."""
    for file in (Path(entry["filename"]) for entry in rows.cache_files):
        with FileLock(file.with_suffix(".lock")):
            if not storage.seal_of(file).exists():
                storage.seal(file)
            elif not storage.is_intact(file):
                raise UserError(f"The cached copy in {file.parent} is damaged. Delete that folder, to make it again.")
    return rows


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


@contextmanager
def _fetching(repo_id: str, cache_dir: Path | None) -> Iterator[None]:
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
    """For the options that `datasets` and the Hub's client take only from their modules of settings."""
    before = {name: getattr(settings, name) for name in values}
    vars(settings).update(values)
    try:
        yield
    finally:
        vars(settings).update(before)
