"""The cache of frozen layers: what lies below the first trainable layer is computed once for each distinct input.

Many clipped terms may share one such state, and all would repeat its rounding error. So a state's bits must follow
from its own input alone, in any precision: every pass has one shape, and the device is tried first.
"""

import hashlib
import logging
import math
import shutil
import sqlite3
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from dpclip.config import DPConfig
from dpclip.config.model import SHARE_FOR_LAYERS
from dpclip.data.keys import first_places
from dpclip.gradients.fast_path import group_by, pad_with_dummies
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.encoder import Encoder, Inputs, fingerprint
from dpclip.models.synthetic import WORDS, synthetic_inputs
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import exact_float32
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder
from dpclip.version import __version__

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Compute = Callable[[Sequence[int]], Sequence[torch.Tensor]]  # gives the states of the inputs at these places
KindOf = Callable[[int], Hashable]  # of the input at a place; only inputs of one kind may share a pass
_MODELS_KEPT_FREE = 8  # on the disk: two checkpoints of weights and AdamW's moments, and the export
_MOST_BYTES_IN_MEMORY = 1 << 29
_KEYS_A_QUERY = 900
_TOKENS_A_THREAD = 256
_LIBRARIES = (__version__, version("transformers"), version("torch"), version("pillow"))
# Not WAL, which fails on a network's file system. Nothing is synced, since checksums show what a power cut damaged.
# SQLite's temporary files would put private data outside the cache's folder.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA synchronous = OFF;
    PRAGMA temp_store = MEMORY;
    CREATE TABLE IF NOT EXISTS states (key BLOB PRIMARY KEY, width INTEGER, checksum BLOB, data BLOB);
"""


def content_key(*parts: object) -> bytes:
    """Return a SHA-256 digest of the parts' `repr`."""
    return hashlib.sha256(repr(parts).encode()).digest()


def pieces(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Cut `items` into slices of `size`, of which the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


class StateStore:
    """Float32 matrices of one width by key, in an SQLite file that any number of processes may share.

    No fault of the file ends a run. An entry that cannot be read, or fails its checksum, counts as missing.

    Args:
        cache_dir: Gets mode 0700 before the first write.
        name: Names the file. It must change with anything besides the key that changes a matrix.
        keep_free: Writing stops for good when fewer bytes of the disk would be left.
        limit: Writing also stops when all the stores in `cache_dir` would pass this many bytes.
    """

    def __init__(self, cache_dir: Path, name: str, keep_free: int = 0, limit: float = math.inf) -> None:
        self.is_growing = True
        self._cache_dir = cache_dir
        self._file = cache_dir.absolute() / "states-v3" / f"{name}.sqlite"
        self._keep_free, self._limit = keep_free, limit
        self._seconds_to_wait = 60
        self._width = 0  # known from the first entry that is read
        self._in_memory: dict[bytes, bytes] = {}  # whole embeddings, which every step reads again

    @property
    def entries(self) -> int:
        """How many matrices are stored."""
        with suppress(sqlite3.Error), self._open("rw") as database:
            return database.execute("SELECT count(*) FROM states").fetchone()[0]
        return 0

    @property
    def room(self) -> float:
        """The bytes that it may still take."""
        used = 0
        for file in self._file.parent.glob("*.sqlite"):
            with suppress(OSError):  # deleted meanwhile
                used += file.stat().st_size
        free = shutil.disk_usage(next(filter(Path.exists, self._file.parents))).free
        return min(self._limit - used, free - self._keep_free)

    def lacking(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return the keys that have no entry."""
        unread = [key for key in keys if key not in self._in_memory]
        return set(unread).difference(key for (key,) in self._select("key", unread))

    def get(self, keys: Sequence[bytes]) -> dict[bytes, torch.Tensor]:
        """Return the matrix of each key that has one."""
        return {key: self._matrix([data]) for key, data in zip(keys, self._read(keys), strict=True) if data}

    def stacked(self, keys: Sequence[bytes]) -> torch.Tensor | None:
        """Return all the keys' rows in one matrix, or None if a key has no entry."""
        found = self._read(keys)
        return self._matrix(found) if all(found) else None

    def put(self, matrices: Mapping[bytes, torch.Tensor]) -> None:
        """Store matrices that are on the CPU. If that fails, warn and write no more."""
        if not (self.is_growing and matrices):
            return
        try:
            make_private_folder(self._cache_dir)
            self._file.parent.mkdir(exist_ok=True)
            if 4 * sum(map(torch.numel, matrices.values())) > self.room:
                raise OSError("it has reached --cache-limit, or the rest of the disk is kept for checkpoints.")
            rows = [_row(key, matrix) for key, matrix in matrices.items()]
            with self._open("rwc") as database:
                database.executescript(_SCHEMA)
                database.executemany("REPLACE INTO states VALUES (?, ?, ?, ?)", rows)
                database.commit()
        except (OSError, UserError, sqlite3.Error) as error:
            logger.warning("The cache in %s stops growing, so the run is slower: %s", self._cache_dir, error)
            self.seal()

    def forget(self) -> None:
        """Free the memory of what was read."""
        self._in_memory.clear()

    def seal(self) -> None:
        """Write no more."""
        self.is_growing = False

    def _matrix(self, parts: Sequence[bytes]) -> torch.Tensor:
        return torch.frombuffer(bytearray().join(parts), dtype=torch.float32).view(-1, self._width)

    def _read(self, keys: Sequence[bytes]) -> list[bytes]:
        """Each key's data, which is empty if it is missing or damaged."""
        in_memory, from_disk = self._in_memory, {}
        with suppress(KeyError):
            return [in_memory[key] for key in keys]
        unread = [key for key in keys if key not in in_memory]
        for key, width, checksum, data in self._select("key, width, checksum, data", unread):
            if isinstance(data, bytes) and checksum == _checksum(key, width, data):
                self._width = width
                from_disk[key] = data
                if len(data) == 4 * width and len(in_memory) * len(data) < _MOST_BYTES_IN_MEMORY:
                    in_memory[key] = data
        return [in_memory.get(key) or from_disk.get(key, b"") for key in keys]

    def _select(self, columns: str, keys: Sequence[bytes]) -> Iterator[Any]:
        if not keys:
            return
        with suppress(sqlite3.Error), self._open("rw") as database:
            for some in pieces(keys, _KEYS_A_QUERY):
                marks = ", ".join("?" * len(some))
                yield from database.execute(f"SELECT {columns} FROM states WHERE key IN ({marks})", some)

    @contextmanager
    def _open(self, mode: str) -> Iterator[sqlite3.Connection]:
        """Connect for one call, so that the file may be deleted at any time and no worker inherits it."""
        address = f"{self._file.as_uri()}?mode={mode}"
        try:
            with closing(sqlite3.connect(address, self._seconds_to_wait, uri=True)) as database:
                yield database
        except sqlite3.OperationalError as error:
            if "locked" in str(error):  # by a suspended process, which would stall every later call too
                self._seconds_to_wait = 0
            raise
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # a message may quote the damaged bytes
            logger.warning("The cache's file %s is damaged, so it starts again.", self._file)
            with suppress(OSError):
                self._file.unlink()
            raise sqlite3.DatabaseError("its file was damaged.") from error


def _row(key: bytes, matrix: torch.Tensor) -> tuple[object, ...]:
    width, data = matrix.shape[1], matrix.float().contiguous().numpy().data
    return key, width, _checksum(key, width, data), data


def _checksum(key: bytes, width: int, data: Any) -> bytes:
    return xxh3_64_digest(data, seed=xxh3_64_intdigest(repr((key, width)).encode()))


class FrozenLayers:
    """The first `depth` blocks of a tower (all of it for None), and the `store` of their output, if that is kept.

    They are `batch_invariant` if an input has the same bits at any place in a pass. If not, each input goes alone.
    Their passes have at most `most_rows` inputs.
    """

    def __init__(
        self,
        depth: int | None,
        store: StateStore | None = None,
        *,
        batch_invariant: bool = True,
        most_rows: int = sys.maxsize,
    ) -> None:
        self.depth, self.store, self.batch_invariant, self.most_rows = depth, store, batch_invariant, most_rows
        # States that are not finite are never stored: the cause may pass, and an unreadable image must be reported.
        self.unusable: dict[bytes, torch.Tensor] = {}

    def states(self, keys: Sequence[bytes], compute: Compute, at_once: int, kind_of: KindOf) -> list[torch.Tensor]:
        """Return one matrix for each key. Those that are not stored are computed, in passes of `at_once`."""
        found = self.store.get(keys) if self.store else {}
        found |= {key: self.unusable[key] for key in keys if key in self.unusable}
        missing = [place for key, place in first_places(keys).items() if key not in found]
        for places in self.passes(missing, at_once, kind_of):
            found |= self.encode(keys, places, compute)
        return [found[key] for key in keys]

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        """Return the first place of each key whose state has yet to be computed."""
        lacking = (self.store.lacking(keys) if self.store else set(keys)) - self.unusable.keys()
        return [place for key, place in first_places(keys).items() if key in lacking] if lacking else []

    def passes(self, places: Sequence[int], at_once: int, kind_of: KindOf) -> list[list[int]]:
        """Deal places into passes of one kind and one size. Short passes are filled with dummies."""
        size = min(at_once, self.most_rows) if self.batch_invariant else 1
        return [pad_with_dummies(some, size) for kind in group_by(places, kind_of) for some in pieces(kind, size)]

    @torch.no_grad()
    def encode(self, keys: Sequence[bytes], places: Sequence[int], compute: Compute) -> dict[bytes, torch.Tensor]:
        """Compute one of `passes`, store it, and return its states by key."""
        computed = dict(zip((keys[place] for place in places), compute(places), strict=True))
        if self.store:
            states = list(computed.values())
            on_host = dict(zip(computed, torch.cat(states).cpu().split(list(map(len, states))), strict=True))
            for key in [key for key, state in on_host.items() if not state.isfinite().all()]:
                self.unusable[key] = torch.tensor(torch.nan).expand(on_host.pop(key).shape)
            self.store.put(on_host)
        return computed


def enough_rows(encoder: Encoder, side: str) -> int:
    """Return the size past which a frozen pass gets no faster on a CPU. A larger one wastes dummies and trials."""
    if encoder.device.type != "cpu" or side not in encoder.sides or not (tokens := encoder.usual_tokens(side)):
        return sys.maxsize
    return 1 << max(2, math.ceil(math.log2(_TOKENS_A_THREAD * max(2, torch.get_num_threads()) / tokens)))


def frozen_layers(
    tuning: Tuning, config: DPConfig, bf16: bool, run_cache: Path | None, at_once: int, *, frozen_towers: bool = False
) -> dict[str, FrozenLayers]:
    """Return each side's frozen layers, with any store, and try the device's rounding on passes of `at_once` pairs.

    `run_cache` goes when the run ends, and takes what `--cache-dir` does not keep. With `frozen_towers`, return only
    the towers that train, whole and with their present weights.
    """
    encoder, shared = tuning.encoder, config.cache_folder or run_cache
    if frozen_towers:
        depths: dict[str, int | None] = {side: None for side, depth in tuning.frozen_depth.items() if depth is not None}
        adapter = tuning.tower_parameters
        if not config.trains_head:  # only lora+head reads these embeddings twice
            shared = None
        elif any(tensor.any() for tensor in adapter.values()):  # no other run has these weights
            shared = run_cache
    else:
        depths = tuning.frozen_depth
        # dpclip's own adapter is never in a frozen layer.
        adapter = {name: p for name, p in tuning.state.items() if tuning.users_adapter and not p.requires_grad}
    folders = {"image": shared, "text": shared}
    if config.views:  # drawn in secret: once a run for `head`, and otherwise every step
        folders["image"] = run_cache if config.tune == "head" else None
        if config.tune != "head" and depths.get("image") != 0 and config.cache and not frozen_towers:
            logger.info("--views makes new images every step, so the frozen layers are cached for text only.")
    keep_free = _MODELS_KEPT_FREE * sum(parameter.nbytes for parameter in encoder.model.parameters())

    def build(side: str, depth: int | None) -> FrozenLayers:
        folder = folders[side] if config.cache else None
        # With no folder, equal captions still share a state, and whole embeddings may enter a sketch.
        if depth == 0 or side not in encoder.sides or (folder is None and side == "image" and depth is not None):
            return FrozenLayers(depth)
        # A power of two: kernels round what is left after their whole vectors otherwise, too seldom for a trial.
        pairs = min(1 << (at_once.bit_length() - 1), enough_rows(encoder, side))
        rows = pairs * (1 + config.views) if side == "image" else pairs
        name, batch_invariant = _identify(tuning, adapter, side, depth, rows, bf16)
        limit = config.cache_limit * 1e9 * (1 if depth is None else SHARE_FOR_LAYERS)
        store = StateStore(folder, name, keep_free, limit) if folder else None
        return FrozenLayers(depth, store, batch_invariant=batch_invariant, most_rows=pairs)

    return {side: build(side, depth) for side, depth in depths.items()}


def _identify(
    tuning: Tuning, adapter: Mapping[str, torch.Tensor], side: str, depth: int | None, rows: int, bf16: bool
) -> tuple[str, bool]:
    """Return a digest of all that decides a state besides its input, and whether the layers are batch-invariant."""
    encoder, images = tuning.encoder, tuning.encoder.image_processor
    # A caption's key is its tokens, which covers the tokenizer.
    preprocessing = (type(images).__name__, images.to_json_string()) if side == "image" else ()
    weights = tuning.base_fingerprint[side], fingerprint([], adapter.items())
    name = content_key((side, depth, rows, bf16), *weights, preprocessing, _LIBRARIES)
    if encoder.saved_eos is not None:
        name = content_key(name, "pooled at the end token")
    # A new hook calls for the full trial again, and so does whatever else shows in a cheap trial of one row.
    hooks = towers.hooks_on(encoder.model.modules())
    trial = content_key(name, hooks, _try_device(tuning, side, depth, 1, bf16))
    if trial not in encoder.trials:
        encoder.trials[trial] = _try_device(tuning, side, depth, rows, bf16)
    batch_invariant, bits = encoder.trials[trial]
    return content_key(name, bits).hex()[:32], batch_invariant


@torch.no_grad()
def _try_device(tuning: Tuning, side: str, depth: int | None, rows: int, bf16: bool) -> tuple[bool, str]:
    """Run synthetic inputs at two places in each kind of pass, the second time beside an unreadable image.

    Return whether they kept their bits, and a digest of those bits, which tells these kernels and hooks from others.
    """
    encoder = tuning.encoder
    if side == "text":
        texts = [synthetic_inputs(encoder, side, rows + 1, words) for words in WORDS]
        kinds = list({encoder.text_kind(inputs): inputs for inputs in texts}.values())
    else:
        kinds = [synthetic_inputs(encoder, side, rows + 1)]
    batch_invariant, bits = True, ""
    with exact_float32(encoder.device), torch.autocast(encoder.device.type, torch.bfloat16, enabled=bf16):
        for inputs in kinds:
            first = tower_states(tuning, side, depth, {name: x[:-1] for name, x in inputs.items()})
            if rows > 1:
                if side == "image":
                    inputs["pixel_values"][-1] = torch.nan
                shifted = tower_states(tuning, side, depth, {name: x[1:] for name, x in inputs.items()})
                batch_invariant = batch_invariant and all(map(torch.equal, first[1:], shifted[:-1]))
            bits += fingerprint([batch_invariant, rows], (("", state.float()) for state in first))
    return batch_invariant, bits


def tower_states(tuning: Tuning, side: str, depth: int | None, inputs: Inputs) -> Sequence[torch.Tensor]:
    """Run one pass through the first `depth` blocks, or the whole tower, and return a matrix for each input."""
    with tuning.cheaper_pass(side, Tape(), inputs if side == "text" else None):
        if depth is not None:
            return towers.lower_states(tuning.encoder, side, depth, inputs)
        return tuning.encoder.embed(side, inputs).split(1)
