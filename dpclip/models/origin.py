"""Where a model's files come from, a folder or one commit on the Hub, and which library's layout they have.

transformers is only ever handed a folder. Given a Hub id that has no safetensors, it asks a Space to convert it.
"""

import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError
from typing import Any

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import RevisionNotFoundError, StrictDataclassError
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError

from dpclip.config.model import LoadingSettings
from dpclip.utils.errors import UserError, explaining, first_line
from dpclip.utils.hub import MODEL_PREFIX, download_failure, fetching, is_commit, is_hub_id

logger = logging.getLogger(__name__)
# A whole file, the index of its shards, and the shards.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
BIN = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")
OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_CONFIGS = ("config.json", "modules.json", OPEN_CLIP_CONFIG)  # of transformers, sentence-transformers and open_clip
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_SMALL_FILES = ("*.json", "*.txt", "*.model")


class _Module(BaseModel):
    """An entry of sentence-transformers' modules.json."""

    path: str
    type: str


@dataclass(frozen=True)
class Origin:
    """The files of one model. Those on the Hub are downloaded as they are needed."""

    name: str  # the Hub id or the path
    allow_bin: bool
    folder: Path | None = None  # None while the files are on the Hub
    commit: str | None = None
    listing: Collection[str] = ()  # of the files on the Hub
    hub_failure: Exception | None = None  # why the cache stands in for the Hub
    checkpoint: Path | None = None  # open_clip's weights, if the user named that file and not its folder

    def has(self, *files: str) -> bool:
        """Return whether it has any of these files."""
        return any((self.folder / file).is_file() if self.folder else file in self.listing for file in files)

    def fetch(self, *weights: str, part: str = "") -> Path:
        """Return the subfolder `part` on this machine, with its small files and those that match `weights`."""
        if self.folder:
            return self.folder / part
        paths = (path for path in map(PurePosixPath, self.listing) if path.parent == PurePosixPath(part))
        with fetching("model", self.name):
            for path in paths:
                if any(fnmatchcase(path.name, pattern) for pattern in (*_SMALL_FILES, *weights)):
                    hf_hub_download(self.name, str(path), revision=self.commit)
            config = next(filter(self.has, _CONFIGS))
            return Path(hf_hub_download(self.name, config, revision=self.commit)).parent / part

    def fetch_weights(self, safe: tuple[str, ...], pickled: tuple[str, ...], part: str = "") -> tuple[Path, bool]:
        """Fetch the `safe` weights, or else the `pickled` ones if allowed. Return the folder, and whether safe."""
        has_safe, has_bin = (self.has(*(str(PurePosixPath(part, f)) for f in kind)) for kind in (safe, pickled))
        if has_safe or (has_bin and self.allow_bin):
            return self.fetch(*(safe if has_safe else pickled), part=part), has_safe
        if has_bin:
            revision = "a --revision that has safetensors, such as a pull request's refs/pr/N"
            raise UserError(
                f"{self.name} has its weights only in {pickled[0]}, and a pickle is never opened unasked. Add "
                "--allow-bin to read it with torch's weights_only, which takes tensors and runs no code of the "
                f"file's. Or name {revision if self.commit else 'a copy in safetensors'}."
            )
        if self.hub_failure:
            raise UserError(download_failure("model", self.name, self.hub_failure))
        raise FileNotFoundError(f"it has no {safe[0]}")

    def read_json(self, file: Path, shape: Any = dict[str, Any], remedy: str = "Mend it, or download it again.") -> Any:
        """Return the contents of one of its files, as the type or pydantic model `shape`."""
        with explaining((OSError, ValueError), f"{file} is not readable JSON", "Mend it, or download it again."):
            contents = json.loads(file.read_bytes())
        try:
            return TypeAdapter(shape).validate_python(contents)
        except ValidationError as error:
            faults = "; ".join(map(_describe, error.errors()))
            raise UserError(f"The {file.name} of {self.name} is damaged or unsupported ({faults}). {remedy}") from error

    def is_open_clip(self) -> bool:
        """Return whether it has open_clip's layout, and not also one that AutoModel opens."""
        if self.checkpoint or not self.has(OPEN_CLIP_CONFIG):
            return self.checkpoint is not None
        has_weights = self.has(*SAFETENSORS) or (self.has(*BIN) and not self.has(OPEN_CLIP_WEIGHTS))
        config = self.read_json(self.fetch() / "config.json") if has_weights and self.has("config.json") else {}
        # timm's repositories have a config.json too, and some have one for remote code.
        return "model_type" not in config or "vision_config" not in config or "auto_map" in config

    def model_subfolder(self) -> str:
        """Return where sentence-transformers keeps the two towers, or "" for the root. Refuse its other modules."""
        if self.checkpoint or not self.has("modules.json"):
            return ""
        folder = self.fetch().resolve()
        modules = self.read_json(folder / "modules.json", list[_Module])
        first = (folder / modules[0].path).resolve() if modules else folder
        if not first.is_relative_to(folder):
            raise UserError(f"The modules.json of {self.name} points outside its folder. Move {first} inside.")
        part = "/".join(first.relative_to(folder).parts)
        if "vision_config" not in self.read_json(self.fetch(part=part) / "config.json"):
            return ""
        known = r"sentence_transformers\..*\.(CLIPModel|Transformer)", r"sentence_transformers\..*\.Normalize"
        extras = [each.type for place, each in enumerate(modules) if not re.fullmatch(known[place > 0], each.type)]
        if (file := folder / "config_sentence_transformers.json").is_file():
            extras += [key for key in ("default_prompt_name", "truncate_dim") if self.read_json(file).get(key)]
        if extras:
            raise UserError(
                f"In {self.name}, {extras[0]} would change the embeddings, and dpclip cannot apply it. To train the "
                "towers alone, save them with save_pretrained into a new folder, and pass that."
            )
        return part

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        """Turn the errors of libraries that read these files into a `UserError`."""
        faults = OSError, RuntimeError, SafetensorError, StrictDataclassError, TypeError, ValueError
        remedy = (
            "It needs its processor's files and whole weights: a pickled .bin is never opened without --allow-bin. "
            "Download it again, or convert it with save_pretrained."
        )
        with explaining(faults, f"Cannot load {self.name}", remedy):
            try:
                yield
            except KeyError as error:
                raise ValueError(f"it lacks {error}") from error
            except (UnpicklingError, EOFError) as error:  # torch's own message would advise turning weights_only off
                raise UserError(
                    f"The .bin of {self.name} is damaged, or holds more than tensors and could run code, so it is not "
                    "loaded. Download it again, or use a copy in safetensors."
                ) from error


def _describe(fault: Any) -> str:
    reason = "Not supported" if fault["type"] == "extra_forbidden" else fault["msg"].partition(" or instance of")[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'the whole file'}: {reason}"


def locate(given: str, how: LoadingSettings) -> Origin:
    """Find a folder, a checkpoint of open_clip, or the commit of a Hub id. The cache stands in for an absent Hub."""
    name = given.removeprefix(MODEL_PREFIX)
    if not is_hub_id(name):
        require_no_revision(how, f"{name} is a local folder")
        path = Path(name).expanduser()
        if path.suffix in _CHECKPOINT_SUFFIXES and path.is_file() and path.with_name(OPEN_CLIP_CONFIG).is_file():
            return Origin(str(path), how.allow_bin, path.parent, checkpoint=path)
        return Origin(str(path), how.allow_bin, path)
    try:
        info = model_info(name, revision=how.revision, timeout=10)
    except Exception as error:  # the classes of network errors change with the client's version
        return _from_cache(name, how, error)
    listing = sorted(file.rfilename for file in info.siblings or ())
    if not (configs := [file for file in _CONFIGS if file in listing]):
        raise UserError(f"There is no model in {name}: its commit {info.sha} has no config.json. Check the name.")
    with fetching("model", name):  # a download by the branch's name lets the cache answer to that name offline
        hf_hub_download(name, configs[0], revision=how.revision)
    return Origin(name, how.allow_bin, commit=info.sha, listing=listing)


def _from_cache(name: str, how: LoadingSettings, error: Exception) -> Origin:
    with fetching("model", name):
        cached = [try_to_load_from_cache(name, file, revision=how.revision) for file in _CONFIGS]
    folder = next((Path(file).parent for file in cached if isinstance(file, str)), None)
    if isinstance(error, RevisionNotFoundError) and not (folder and is_commit(how.revision)):
        raise UserError(
            f"{name} has no branch, tag or commit {how.revision!r}. Check --revision, or pass a folder with that model."
        ) from error
    if folder is None:
        raise UserError(download_failure("model", name, error)) from error
    logger.info("Using the cache's commit %s of %s (%s).", folder.name, name, first_line(error))
    return Origin(name, how.allow_bin, folder, commit=folder.name, hub_failure=error)


def require_no_revision(how: LoadingSettings, reason: str) -> None:
    """Refuse --revision for a model that is not on the Hub, for this `reason`."""
    if how.revision:
        raise UserError(f"--revision is for a model on the Hub, and {reason}. Drop it, or give --model a Hub id.")
