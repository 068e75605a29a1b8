"""Float32 matrices by key, in files that any number of processes may share.

Each writer appends to a pair of files of its own, so nothing is locked. An entry carries a checksum, so one
that a crash or a full disk cut short is simply missing. The files are not mapped: one that was cut in mid-run would
then end the process with SIGBUS.
"""

import hashlib
import logging
import math
import shutil
import struct
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from io import FileIO
from pathlib import Path
from typing import TypeVar

import torch
from xxhash import xxh3_64_intdigest

from dpclip.config import DPConfig
from dpclip.data.keys import first_places
from dpclip.gradients.fast_path import alike, filled
from dpclip.models import towers
from dpclip.models.encoder import Inputs
from dpclip.models.fingerprints import fingerprint
from dpclip.models.synthetic import WORDS, synthetic_inputs
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import default_micro_batch, exact_float32
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder
from dpclip.version import __version__

logger = logging.getLogger(__name__)
_FORMAT = "states-v2"  # the bits of a v1 entry depended on the inputs that shared its pass
_ENTRY = struct.Struct("<32sQIIQ")  # key, offset, rows, width, checksum
_MOST_HELD = 1 << 29  # bytes of whole embeddings, which stay in memory once read


class StateStore:
    """Keys are 32 bytes. Writing stops for good when less than `keep_free` bytes of the disk would be left, or when
    all the stores in `cache_dir` would pass `limit` bytes.
    """

    def __init__(self, cache_dir: Path, namespace: str, keep_free: int = 0, limit: float = math.inf) -> None:
        self._cache_dir, self._folder = cache_dir, cache_dir / _FORMAT / namespace
        self._keep_free, self._limit = keep_free, limit
        self._own_file: Path | None = self._folder / f"{uuid.uuid4().hex}.data"
        self._places: dict[bytes, tuple[str, int, int, int, int]] = {}
        self._held: dict[bytes, bytes] = {}
        self._indexed_bytes: dict[Path, int] = {}
        self._open_files: dict[str, FileIO] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def lacking(self, keys: Iterable[bytes]) -> set[bytes]:
        return {key for key in keys if key not in self._places}

    @property
    def entries(self) -> int:
        return len(self._places)

    @property
    def room(self) -> float:
        """The bytes that it may still take."""
        used, folder = 0, next(filter(Path.exists, self._folder.absolute().parents))
        for file in self._folder.parent.glob("*/*.data"):
            with suppress(OSError):  # deleted meanwhile
                used += file.stat().st_size
        return min(self._limit - used, shutil.disk_usage(folder).free - self._keep_free)

    @property
    def is_growing(self) -> bool:
        return self._own_file is not None

    def refresh(self) -> None:
        """Take in what other processes have added."""
        for index in self._folder.glob("*.index"):
            try:
                self._read_index(index)
            except OSError:  # deleted meanwhile, which must not end a run
                continue

    def get(self, *keys: bytes) -> torch.Tensor | None:
        """Their rows in one matrix. None if any is missing."""
        held = self._held.get
        parts = [held(key) or self._read(key) for key in keys]
        if not all(parts):
            return None
        return torch.frombuffer(bytearray().join(parts), dtype=torch.float32).view(-1, self._places[keys[0]][3])

    def put(self, matrices: Mapping[bytes, torch.Tensor]) -> None:
        if self._own_file is None or not matrices:
            return
        try:
            self._append(self._own_file, matrices)
        except (OSError, UserError) as error:
            logger.warning("The cache in %s stops growing, so the run is slower: %s", self._cache_dir, error)
            self._own_file = None

    def forget(self) -> None:
        """Free the memory of what was read."""
        self._held.clear()

    def seal(self) -> None:
        """Write no more."""
        self._own_file = None

    def _append(self, file: Path, matrices: Mapping[bytes, torch.Tensor]) -> None:
        if not file.exists():
            make_private_folder(self._cache_dir)
            self._folder.mkdir(parents=True, exist_ok=True)
        if 4 * sum(map(torch.numel, matrices.values())) > self.room:
            raise OSError("it has reached --cache-limit, or the rest of the disk is kept for checkpoints.")
        entries = bytearray()
        with file.open("ab") as data_file:
            for key, matrix in matrices.items():
                data, (rows, width) = matrix.float().cpu().numpy().tobytes(), matrix.shape
                entries += _ENTRY.pack(key, data_file.tell(), rows, width, _checksum(key, data, width))
                data_file.write(data)
        with file.with_suffix(".index").open("ab") as index_file:
            index_file.write(entries)
        self._read_index(file.with_suffix(".index"))

    def _read_index(self, index: Path) -> None:
        known, file = self._indexed_bytes.get(index, 0), index.with_suffix(".data")
        with index.open("rb") as index_file:
            index_file.seek(known)
            entries = index_file.read()
        entries, size = entries[: len(entries) - len(entries) % _ENTRY.size], file.stat().st_size
        name = str(file)  # a path is slow to hash
        for key, offset, rows, width, checksum in _ENTRY.iter_unpack(entries):
            if 0 < 4 * rows * width <= size - offset:  # a damaged entry could ask for any amount of memory
                self._places[key] = (name, offset, rows, width, checksum)
        self._indexed_bytes[index] = known + len(entries)

    def _read(self, key: bytes) -> bytes:
        """Empty if the entry is missing or damaged."""
        if key not in self._places:
            return b""
        file, offset, rows, width, checksum = self._places[key]
        data = b""
        with suppress(OSError):
            if (stream := self._open_files.get(file)) is None:
                stream = self._open_files[file] = FileIO(file)
                weakref.finalize(self, stream.close)
            stream.seek(offset)
            data = stream.read(4 * rows * width)
        if len(data) != 4 * rows * width or _checksum(key, data, width) != checksum:
            del self._places[key]
            return b""
        if rows == 1 and len(self._held) * len(data) < _MOST_HELD:
            self._held[key] = data
        return data


def _checksum(key: bytes, data: bytes, width: int) -> int:
    return xxh3_64_intdigest(data, seed=xxh3_64_intdigest(key, seed=width))


Item = TypeVar("Item")
Compute = Callable[[Sequence[int]], Sequence[torch.Tensor]]  # the states of the inputs at these places
KindOf = Callable[[int], Hashable]  # inputs of one kind may share a pass
_MODELS_KEPT_FREE = 8  # two checkpoints of weights and AdamW's moments, and the export
SHARE_FOR_LAYERS = 0.8  # of --cache-limit; the rest is kept for whole embeddings, which save far more a byte


def content_key(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def pieces(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class FrozenLayers:
    """The first `depth` layers of a tower, or with a depth of None all of it.

    Unless the device is `batch_invariant`, an input's bits depend on its place in a pass, and so each input goes alone.
    """

    def __init__(self, depth: int | None, store: StateStore | None = None, *, batch_invariant: bool = True) -> None:
        self.depth, self.store, self.batch_invariant = depth, store, batch_invariant
        # Never stored: the cause may pass, and the owner of an unreadable image has to hear of it.
        self.unusable: dict[bytes, torch.Tensor] = {}

    def refresh(self) -> None:
        self.unusable.clear()
        if self.store is not None:
            self.store.refresh()

    def states(
        self, keys: Sequence[bytes], compute: Compute, at_once: int, kind_of: KindOf = lambda _: None
    ) -> list[torch.Tensor]:
        """One matrix for each key. `compute` gets the places of `at_once` inputs of one kind that are not stored."""
        places = first_places(keys)
        known = {key: self._stored(key) for key in places}
        found = {key: state for key, state in known.items() if state is not None}
        for missing in self.passes([place for key, place in places.items() if key not in found], at_once, kind_of):
            found |= self.encode(keys, missing, compute)
        return [found[key] for key in keys]

    def stacked(self, keys: Sequence[bytes]) -> torch.Tensor | None:
        """All of their rows in one matrix, if all are stored."""
        return self.store.get(*keys) if self.store is not None else None

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        lacking = (self.store.lacking(keys) if self.store is not None else set(keys)) - self.unusable.keys()
        return [place for key, place in first_places(keys).items() if key in lacking] if lacking else []

    def passes(self, places: Sequence[int], at_once: int, kind_of: KindOf = lambda _: None) -> list[list[int]]:
        size = at_once if self.batch_invariant else 1
        return [filled(some, size) for kind in alike(places, kind_of) for some in pieces(kind, size)]

    @torch.no_grad()
    def encode(self, keys: Sequence[bytes], places: Sequence[int], compute: Compute) -> dict[bytes, torch.Tensor]:
        """One of `passes`, which is stored too."""
        computed = dict(zip((keys[place] for place in places), compute(places), strict=True))
        if self.store is not None:
            states = list(computed.values())
            on_host = dict(zip(computed, torch.cat(states).cpu().split(list(map(len, states))), strict=True))
            for key in [key for key, state in on_host.items() if not state.isfinite().all()]:
                self.unusable[key] = torch.tensor(torch.nan).expand(on_host.pop(key).shape)
            self.store.put(on_host)
        return computed

    def _stored(self, key: bytes) -> torch.Tensor | None:
        return self.unusable.get(key) if self.store is None or key in self.unusable else self.store.get(key)


def tower_states(tuning: Tuning, side: str, depth: int | None, inputs: Inputs) -> Sequence[torch.Tensor]:
    """Of one pass, with a matrix for each input."""
    if depth is not None:
        return towers.lower_states(tuning.encoder, side, depth, inputs)
    with tuning.cheaper_pass(side, inputs if side == "text" else None):
        return tuning.encoder.embed(side, inputs).split(1)


@torch.no_grad()
def _try_device(tuning: Tuning, side: str, depth: int | None, rows: int, bf16: bool) -> tuple[bool, str]:
    """Made-up inputs go through two passes of each kind, in different places.

    Gives whether they kept their bits, and a hash of those bits, which tells these kernels and hooks from others.
    """
    encoder, states = tuning.encoder, partial(tower_states, tuning, side, depth)
    every = (synthetic_inputs(encoder, side, rows + 1, words) for words in (WORDS if side == "text" else [0]))
    batch_invariant, bits = True, ""
    with exact_float32(encoder.device), torch.autocast(encoder.device.type, torch.bfloat16, enabled=bf16):
        for inputs in {side == "text" and encoder.text_kind(some): some for some in every}.values():
            passes = ({name: x[some] for name, x in inputs.items()} for some in (slice(-1), slice(1, None)))
            first, second = map(states, passes)
            batch_invariant = batch_invariant and all(map(torch.equal, first[1:], second[:-1]))
            bits += fingerprint([batch_invariant, rows], (("", state.float()) for state in first))
    return batch_invariant, bits


def frozen_layers(
    tuning: Tuning,
    config: DPConfig,
    bf16: bool,
    run_cache: Path | None = None,
    at_once: int | None = None,
    *,
    frozen_towers: bool = False,
) -> dict[str, FrozenLayers]:
    """For each side, and passes of `at_once` pairs.

    `run_cache` is for what is not kept in `--cache-dir`, and goes when the run ends. With `frozen_towers`, this gives the
    towers that train, whole and as they stand now.
    """
    encoder = tuning.encoder
    keep_free = _MODELS_KEPT_FREE * sum(parameter.nbytes for parameter in encoder.model.parameters())
    libraries = (__version__, *map(version, ("transformers", "torch", "pillow")))
    users_own = tuning.state.items() if tuning.users_adapter else ()  # dpclip's own is never in a frozen layer
    adapters = fingerprint([], (named for named in users_own if not named[1].requires_grad))
    shared, pairs = config.cache_folder or run_cache, at_once or default_micro_batch(encoder.device)
    if frozen_towers:  # only lora+head reads them twice, and only while its adapter is zero can other runs use them
        adapters = fingerprint([], tuning.tower_parameters.items())
        is_changed = any(tensor.any() for tensor in tuning.tower_parameters.values())
        shared = None if not config.trains_head else run_cache if is_changed else shared
    folders = {"image": shared, "text": shared}
    if config.views:  # drawn in secret: once a run for `head`, and otherwise every step
        folders["image"] = run_cache if config.tune == "head" else None
        if config.tune != "head" and tuning.frozen_depth["image"] != 0 and config.cache and not frozen_towers:
            logger.info("--views makes new images every step, so the frozen layers are cached for text only.")

    def build(side: str) -> FrozenLayers:
        depth, folder = None if frozen_towers else tuning.frozen_depth[side], folders[side] if config.cache else None
        # With no cache, equal captions still share a state, and whole embeddings may enter a sketch.
        if depth == 0 or side not in encoder.sides or (folder is None and side == "image" and depth is not None):
            return FrozenLayers(depth)
        trial = (side, depth, pairs * (1 + config.views if side == "image" else 1), bf16)
        # A caption's key is its tokens, which covers the tokenizer.
        images = encoder.image_processor
        preprocessing = (type(images).__name__, images.to_json_string()) if side == "image" else ()
        name = content_key(trial, tuning.base_fingerprint[side], adapters, preprocessing, libraries)
        name = name if encoder.saved_eos is None else content_key(name, "pooled at the end token")
        if (state := content_key(name, _try_device(tuning, side, depth, 1, bf16))) not in encoder.trials:  # new hooks
            encoder.trials[state] = _try_device(tuning, *trial)
        batch_invariant, bits = encoder.trials[state]
        limit = config.cache_limit * 1e9 * (1 if depth is None else SHARE_FOR_LAYERS)
        store = StateStore(folder, content_key(name, bits).hex()[:32], keep_free, limit) if folder else None
        return FrozenLayers(depth, store, batch_invariant=batch_invariant)

    return {side: build(side) for side in folders if not (frozen_towers and tuning.frozen_depth[side] is None)}
