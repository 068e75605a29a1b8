"""A release's files, in a folder or at one commit on the Hub."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, ModelInfo

from dpclip.release.record import FILE_NAME
from dpclip.utils.errors import UserError
from dpclip.utils.hub import fetching, is_hub_id

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf"}
_LOADED_SUFFIXES = {*_WEIGHT_SUFFIXES, ".json", ".model", ".py"}


@dataclass(frozen=True)
class Release:
    name: str
    files: Collection[str]  # less hidden ones, such as .gitattributes
    path_of: Callable[[str], Path]
    commit: str | None = None


def may_be_loaded(name: str) -> bool:
    """Whether a library could take this file for a part of the model."""
    return PurePosixPath(name).suffix.lower() in _LOADED_SUFFIXES


def open_release(name: str | Path, revision: str | None = None) -> Release:
    if isinstance(name, Path) or not is_hub_id(name):
        if revision is not None:
            raise UserError(f"--revision is for a Hub id, and {name} is a path. Leave it out.")
        return in_folder(name)
    api = HfApi()
    with fetching("model", name):
        release = on_hub(api, name, api.model_info(name, revision=revision))
    if FILE_NAME not in release.files:
        raise UserError(f"{name} has no {FILE_NAME}, so it is no dpclip release and states no ε.")
    return release


def in_folder(name: str | Path) -> Release:
    folder = Path(name).expanduser()
    if not (folder / FILE_NAME).is_file():
        if (folder / "model" / FILE_NAME).is_file():
            remedy = f"Did you mean {folder / 'model'}?"
        elif runs := [run for run in (folder, *folder.parents[:2]) if (run / "private/ledger.json").is_file()]:
            remedy = f"To release that run's latest checkpoint, first run `dpclip export {runs[0]} --output FOLDER`."
        else:
            remedy = "Give a run's model folder."
        raise UserError(f"There is no dpclip release at {folder}: it has no {FILE_NAME}. {remedy}")
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return Release(str(folder), _visible(names), folder.joinpath)


def on_hub(api: HfApi, repo: str, info: ModelInfo) -> Release:
    """Every file comes from `info`'s commit, so a push in the meantime cannot mix two releases."""

    def download(name: str) -> Path:
        with fetching("model", repo):
            return Path(str(api.hf_hub_download(repo, name, revision=info.sha)))

    return Release(repo, _visible(file.rfilename for file in info.siblings or ()), download, info.sha)


def _visible(names: Iterator[str]) -> set[str]:
    return {name for name in names if not any(part.startswith(".") for part in name.split("/"))}
