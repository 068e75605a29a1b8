"""Where a model's files come from: a folder, or one commit on the Hub.

transformers is only ever handed the folder. Given a Hub id that has no safetensors, it asks a Space to convert it.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import RevisionNotFoundError

from dpclip.config.model import LoadingSettings
from dpclip.models import open_clip
from dpclip.utils.errors import UserError, first_line
from dpclip.utils.hub import MODEL_PREFIX, download_failure, fetching, is_commit, is_hub_id

logger = logging.getLogger(__name__)
MODULES = "modules.json"
# A whole file, the index of its shards, and the shards.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
BIN = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")
_CONFIGS = ("config.json", MODULES, open_clip.CONFIG)  # every layout has one of them
_CHECKPOINTS = (".pt", ".pth", ".bin", ".safetensors")
_SMALL_FILES = ("*.json", "*.txt", "*.model")


@dataclass(frozen=True)
class Origin:
    given: str  # the name, with open_clip's prefix if the user wrote that
    allow_bin: bool
    commit: str | None = None
    folder: Path | None = None  # None while the files are on the Hub
    listing: Collection[str] = ()  # of those
    hub_failure: Exception | None = None  # why the cache stands in
    checkpoint: Path | None = None  # the file of open_clip's weights, if the user named that and not its folder

    @property
    def name(self) -> str:
        return self.given.removeprefix(MODEL_PREFIX)

    def has(self, *files: str) -> bool:
        """Any of them."""
        return any((self.folder / file).is_file() if self.folder else file in self.listing for file in files)

    def fetch(self, *weights: str, part: str = "") -> Path:
        """The subfolder `part`, with its small files and those that match `weights`."""
        if self.folder:
            return self.folder / part
        paths = (path for path in map(PurePosixPath, self.listing) if path.parent == PurePosixPath(part))
        with fetching("model", self.name):
            for path in paths:
                if any(fnmatchcase(path.name, pattern) for pattern in (*_SMALL_FILES, *weights)):
                    hf_hub_download(self.name, str(path), revision=self.commit)
            return Path(hf_hub_download(self.name, _config_among(self.listing), revision=self.commit)).parent / part

    def weights(self, safe: tuple[str, ...], pickled: tuple[str, ...], part: str = "") -> tuple[Path, bool]:
        """The folder with the weights, and whether they are the `safe` ones."""
        has_safe, has_bin = (self.has(*(str(PurePosixPath(part, f)) for f in kind)) for kind in (safe, pickled))
        if has_safe or (has_bin and self.allow_bin):
            return self.fetch(*(safe if has_safe else pickled), part=part), has_safe
        if has_bin:
            other = "a --revision that has safetensors, such as a pull request's refs/pr/N" if self.commit else ""
            raise UserError(
                f"{self.name} has its weights only in {pickled[0]}, and a pickle is never opened unasked. Add "
                "--allow-bin to read it with torch's weights_only, which takes tensors and runs no code of the "
                f"file's. Or name {other or 'a copy in safetensors'}."
            )
        if self.hub_failure:
            raise UserError(download_failure("model", self.name, self.hub_failure))
        raise unloadable(self.name, f"it has no {safe[0]}")


def locate(given: str, how: LoadingSettings | None = None) -> Origin:
    """The cache stands in for a Hub that is out of reach."""
    name, how = given.removeprefix(MODEL_PREFIX), how or LoadingSettings()
    if not is_hub_id(name):
        require_no_revision(how, f"{name} is a local folder")
        folder = Path(name).expanduser()
        given = given.removesuffix(name) + str(folder)
        if folder.suffix in _CHECKPOINTS and folder.is_file() and folder.with_name(open_clip.CONFIG).is_file():
            return Origin(given, how.allow_bin, folder=folder.parent, checkpoint=folder)
        return Origin(given, how.allow_bin, folder=folder)
    try:
        info = model_info(name, revision=how.revision, timeout=10)
    except Exception as error:  # the classes of network errors change with the client's version
        return _from_cache(given, how, error)
    listing = sorted(file.rfilename for file in info.siblings or ())
    if not set(listing).intersection(_CONFIGS):
        raise UserError(f"There is no model in {name}: its commit {info.sha} has no config.json. Check the name.")
    with fetching("model", name):  # a download by the branch's name lets the cache answer to that name offline
        hf_hub_download(name, _config_among(listing), revision=how.revision)
    return Origin(given, how.allow_bin, info.sha, listing=listing)


def _from_cache(given: str, how: LoadingSettings, error: Exception) -> Origin:
    name, is_unknown = given.removeprefix(MODEL_PREFIX), isinstance(error, RevisionNotFoundError)
    with fetching("model", name):
        cached = [try_to_load_from_cache(name, file, revision=how.revision) for file in _CONFIGS]
    folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
    if is_unknown and not (folder and is_commit(how.revision)):
        raise UserError(
            f"{name} has no branch, tag or commit {how.revision!r}. Check --revision, or pass a folder with that model."
        ) from error
    if folder is None:
        raise UserError(download_failure("model", name, error)) from error
    logger.info("Using the cache's commit %s of %s (%s).", folder.name, name, first_line(error))
    return Origin(given, how.allow_bin, folder.name, folder, hub_failure=error)


def _config_among(listing: Collection[str]) -> str:
    return next(file for file in _CONFIGS if file in listing)


def require_no_revision(how: LoadingSettings | None, reason: str) -> None:
    if how and how.revision:
        raise UserError(f"--revision is for a model on the Hub, and {reason}. Drop it, or give --model a Hub id.")


@contextmanager
def tensors_only(name: str) -> Iterator[None]:
    """Around a load with `weights_only`. torch's own message would advise turning that off."""
    try:
        yield
    except (UnpicklingError, EOFError) as error:
        raise UserError(
            f"The .bin of {name} is damaged, or holds more than tensors and could run code, so it is not loaded. "
            "Download it again, or use a copy in safetensors."
        ) from error


def unloadable(name: str, cause: str) -> UserError:
    return UserError(
        f"Cannot load {name} ({cause}). It needs its processor's files and whole weights: a pickled .bin is never "
        "opened without --allow-bin. Download it again, or convert it with save_pretrained."
    )
