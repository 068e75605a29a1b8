"""A run on disk: `model/` is safe to publish, and `private/` is not."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dpclip.utils.errors import UNREADABLE, UserError
from dpclip.utils.files import flush, make_private_folder

_CACHES = "cache-*"
_KEPT = "kept"  # marks the scratch folder of a run that has begun


def read_own(path: Path, format_version: int, run_id: str) -> dict[str, Any]:
    """A JSON file that is missing, damaged, in another format or another run's has nothing."""
    with suppress(*UNREADABLE):
        stored = json.loads(path.read_bytes())
        if (stored["format_version"], stored["run_id"]) == (format_version, run_id):
            return dict(stored)
    return {}


def scratch_name(output: str) -> str:
    """That of the run in `output`, so that --resume finds its copies and notes. Otherwise one that no other has."""
    kept = Path(output).expanduser().glob(f"private/{_CACHES}/{_KEPT}")
    return next((mark.parent.name.removeprefix("cache-") for mark in kept), uuid.uuid4().hex)


class RunFolder:
    """Nothing is written until `claim`, copies of the data in `scratch` aside."""

    def __init__(self, output: str, scratch_name: str) -> None:
        self.root = Path(output).expanduser()
        self.model, self.private = self.root / "model", self.root / "private"
        self.ledger = self.private / "ledger.json"
        self.held_out_ledger = self.private / "held-out-ledger.json"
        self.scores = self.private / "scores.json"
        self.cosines = self.private / "cosines.json"
        self.config = self.private / "config.yaml"
        self.fingerprints = self.private / "fingerprints.json"
        self.checkpoint = self.private / "checkpoint.safetensors"
        self.previous_checkpoint = self.private / "checkpoint.previous.safetensors"
        self.steps = self.private / "steps.jsonl"
        self.result = self.private / "result.json"
        self.scratch = self.private / f"cache-{scratch_name}"
        self.layer_cache = self.private / "cache-layers"
        self.room = self.private / "cache-room"
        self._lock = self.private / "lock"

    @property
    def checkpoints(self) -> list[Path]:
        """Those that exist, latest first."""
        return [path for path in (self.checkpoint, self.previous_checkpoint) if path.is_file()]

    def check(self, *, resume: bool) -> None:
        """Say early what `claim` would refuse."""
        existing = next(path for path in (self.root, *self.root.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write the run: {existing} is no writable folder. Choose another --output.")
        if self._lock.exists():
            self.lock().release()
        self._require_usable(resume)

    def claim(self, *, resume: bool) -> FileLock:
        """Of several runs that were given one folder, one at a time gets past this. The lock dies with its holder."""
        make_private_folder(self.private)
        lock = self.lock()
        try:
            self._require_usable(resume)
        except UserError:
            lock.release()
            raise
        return lock

    def lock(self) -> FileLock:
        lock = FileLock(self._lock, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.root} now. Stop it, or choose another --output.") from None
        return lock

    def _require_usable(self, resume: bool) -> None:
        files = {path for path in self.private.glob("*") if not path.match(_CACHES) and path != self._lock}
        finished = os.path.lexists(self.model)
        if not resume and (finished or files):
            remedy = "Choose another --output" + ("." if finished else ", or continue this one with --resume.")
            raise UserError(f"{self.root} already holds a run, and nothing is overwritten. {remedy}")
        set_up = {self.config, self.fingerprints}
        if not self.ledger.exists() and (finished or any(p not in set_up and p.suffix != ".draft" for p in files)):
            raise UserError(
                f"{self.ledger} is missing, so what this run has spent is unknown. Restore it, or choose "
                "another --output."
            )

    def keep_scratch(self) -> None:
        """Until `remove_caches`, at the run's end."""
        with suppress(OSError):  # it may have none
            (self.scratch / _KEPT).touch()

    def remove_scratch(self) -> None:
        """Delete this sitting's copies of the data, and the folders that were made only for them."""
        if self.scratch.exists() and not (self.scratch / _KEPT).exists():
            shutil.rmtree(self.scratch, ignore_errors=True)
            with suppress(OSError):
                self.private.rmdir()
                self.root.rmdir()

    def remove_leftovers(self) -> None:
        """Delete the copies of the data, and the half-written files, of sittings that were killed."""
        of_old_sweeps = self.private.glob("scratch-*")  # as dpclip 0.1 named them
        for cache in {*self.private.glob(_CACHES), *of_old_sweeps} - {self.scratch, self.layer_cache}:
            shutil.rmtree(cache, ignore_errors=True)
        for file in self.private.glob(".tmp*"):  # safetensors writes through these
            file.unlink()

    def remove_caches(self) -> None:
        for cache in self.private.glob(_CACHES):
            shutil.rmtree(cache, ignore_errors=True)

    def staging_model(self) -> AbstractContextManager[Path]:
        return staging(self.private / "model-draft", self.model)


@contextmanager
def staging(draft: Path, target: Path) -> Iterator[Path]:
    """Yields `draft` to be filled. `target` appears whole or not at all."""
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            flush(file)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def require_empty(target: Path) -> None:
    if target.is_file() or any(target.glob("*")):
        raise UserError(f"{target} is not empty, and nothing is overwritten. Choose a new folder.")
