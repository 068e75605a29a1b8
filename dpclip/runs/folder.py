"""A run on disk: `model/` is safe to publish, and `private/` is not."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.utils.errors import UNREADABLE, UserError, explaining, first_line
from dpclip.utils.files import flush, make_private_folder, write_json
from dpclip.utils.hub import UNFINISHED, has_cut_download
from dpclip.utils.processes import World

FORMAT_VERSION = 1  # of accepted.json, steps.jsonl, and the files of `write_own`
_CACHES = "cache-*"
_KEPT = "kept"  # marks the scratch folder of a run that has begun


class RunFolder:
    """The paths of a run's files. Nothing is written until `claim`, copies of the data in `scratch` aside.

    Args:
        output: The folder.
        scratch_name: Tells this process's copies of the data from those of others that were given the folder.
        resume: Whether to go on with a run that is there. None for a kind of job that cannot.
    """

    def __init__(self, output: str | Path, scratch_name: str = "", resume: bool | None = False) -> None:
        self.root, self.resume = Path(output).expanduser(), resume
        self.model, self.private = self.root / "model", self.root / "private"
        self.ledger = self.private / "ledger.json"
        self.held_out_ledger = self.private / "held-out-ledger.json"
        self.eval_ledger = self.private / "eval-ledger.json"  # the scores of its model that no account paid for
        self.exports = self.private / "exports.json"  # the releases that `dpclip export` wrote
        self.payers = self.private / "payers.json"  # the accounts that paid for later scores of its model
        self.members = self.private / "members.npz"
        self.adopted = self.private / "adopted.json"
        self.scores = self.private / "scores.json"
        self.cosines = self.private / "cosines.json"
        self.config = self.private / "config.yaml"
        self.fingerprints = self.private / "fingerprints.json"
        self.checkpoint = self.private / "checkpoint.safetensors"
        self.previous_checkpoint = self.private / "checkpoint.previous.safetensors"
        self.steps = self.private / "steps.jsonl"
        self.result = self.private / "result.json"
        self.comparison = self.private / "comparison.json"
        self.scratch = self.private / f"cache-{scratch_name}"
        self.layer_cache = self.private / "cache-layers"
        self.room = self.private / "cache-room"
        self._lock = self.private / "lock"

    @classmethod
    def checked(cls, output: str, world: World, resume: bool | None = False) -> "RunFolder":
        """Return the folder, and refuse early what `claim` would. Every process calls it."""
        folder = cls(output, world.on_main(lambda: _scratch_name(output)), resume)
        world.on_main(folder._check)
        for cut in filter(has_cut_download, folder.private.glob(_CACHES)):
            with suppress(OSError):  # as when another process of this run came first
                cut.rename(folder.scratch)  # out of reach of the job that left it
        return folder

    def _check(self) -> None:
        existing = next(path for path in (self.root, *self.root.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write the run: {existing} is no writable folder. Choose another --output.")
        if self._lock.exists():
            self.lock().release()
        self._require_usable()

    def claim(self) -> FileLock:
        """Lock the folder for this run, and refuse it if it holds another. The lock dies with its holder."""
        lock = self.lock()
        try:
            self._require_usable()
            if self.model.exists():
                raise UserError(f"Another run has just finished in {self.root}.")
        except UserError:
            lock.release()
            raise
        return lock

    def lock(self) -> FileLock:
        """Create `private/` and lock it, whatever it holds."""
        make_private_folder(self.private)
        lock = FileLock(self._lock, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.root} now. Stop it, or choose another --output.") from None
        return lock

    def _require_usable(self) -> None:
        files = {path for path in self.private.glob("*") if not path.match(_CACHES) and path != self._lock}
        finished = os.path.lexists(self.model)
        if not self.resume and (finished or files):
            remedy = "Choose another --output" + ("." if finished else ", or continue this one with --resume.")
            if self.resume is None:
                remedy = "Another --output would spend the budget again, and the two ε add up."
            raise UserError(f"{self.root} already holds a run, and nothing is overwritten. {remedy}")
        set_up = {self.config, self.fingerprints}
        if not self.ledger.exists() and (finished or any(p not in set_up and p.suffix != ".draft" for p in files)):
            raise UserError(
                f"{self.ledger} is missing, so what this run has spent is unknown. Restore it, or choose "
                "another --output."
            )

    @property
    def checkpoints(self) -> list[Path]:
        """Those that exist, latest first."""
        return [path for path in (self.checkpoint, self.previous_checkpoint) if path.is_file()]

    def exported(self) -> Path:
        """Return the model's folder, and refuse if there is none yet."""
        if not self.model.is_dir():
            raise UserError("There is no tuned model yet. Call train() first, or see `dpclip export` for a checkpoint.")
        return self.model

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a fault of the disk or the ledger into a `UserError` that says what is safe."""
        try:
            yield
        except PlanError as error:
            raise UserError(str(error)) from error
        except (OSError, SafetensorError) as error:
            remedy = "The ledger and the last checkpoint are whole: free some space, then add --resume."
            if self.resume is None:
                remedy = "So nothing was released. Free some space, and choose another --output."
            raise UserError(f"Cannot write to {self.root} ({first_line(error)}). {remedy}") from error

    @contextmanager
    def explaining_format_1(self) -> Iterator[None]:
        """If dpclip 0.1 began this run, add to a refusal of its data why that may be."""
        try:
            yield
        except UserError as error:
            with suppress(OSError, PlanError):
                if Ledger(self.ledger, resume=True).count is None:
                    raise UserError(
                        f"{error}\ndpclip 0.1 started this run. It let one unit change how the others were read, so "
                        "some data is now read differently, or refused. If nothing was changed, that is why the run "
                        f"cannot go on. `dpclip export {self.root} --output FOLDER` still gives its checkpoint."
                    ) from error
            raise

    def keep_scratch(self) -> None:
        """Keep the copies of the data for --resume, until `remove_caches`."""
        with suppress(OSError):  # it may have none
            (self.scratch / _KEPT).touch()

    def remove_scratch(self) -> None:
        """Delete the copies of the data and the folders made only for them, unless they are kept or half fetched."""
        is_kept = (self.scratch / _KEPT).exists() or any(self.scratch.glob(f"*{UNFINISHED}"))
        if self.scratch.exists() and not is_kept:
            shutil.rmtree(self.scratch, ignore_errors=True)
            with suppress(OSError):
                self.private.rmdir()
                self.root.rmdir()

    def remove_leftovers(self) -> None:
        """Delete the copies of the data, and the half-written files, of processes that were killed."""
        of_old_sweeps = self.private.glob("scratch-*")  # as dpclip 0.1 named them
        for cache in {*self.private.glob(_CACHES), *of_old_sweeps} - {self.scratch, self.layer_cache}:
            shutil.rmtree(cache, ignore_errors=True)
        for file in self.private.glob(".tmp*"):  # safetensors writes through these
            file.unlink()

    def remove_caches(self) -> None:
        """Delete all that only a run that is going on needs."""
        for cache in self.private.glob(_CACHES):
            shutil.rmtree(cache, ignore_errors=True)


def _scratch_name(output: str) -> str:
    """That of the run in `output`, so that --resume finds its copies. Otherwise one that no other has."""
    kept = Path(output).expanduser().glob(f"private/{_CACHES}/{_KEPT}")
    return next((mark.parent.name.removeprefix("cache-") for mark in kept), uuid.uuid4().hex)


def write_own(path: Path, run_id: str, values: dict[str, Any]) -> None:
    """Write `values` as JSON, marked as this run's."""
    write_json(path, values | {"format_version": FORMAT_VERSION, "run_id": run_id})


def read_own(path: Path, run_id: str) -> dict[str, Any]:
    """Return what `write_own` wrote. A file that is missing, damaged, later or another run's has nothing."""
    with suppress(*UNREADABLE):
        stored = json.loads(path.read_bytes())
        if (stored["format_version"], stored["run_id"]) == (FORMAT_VERSION, run_id):
            return dict(stored)
    return {}


def add_own(path: Path, run_id: str, values: dict[str, Any]) -> None:
    """Add `values` to what `write_own` wrote."""
    write_own(path, run_id, read_own(path, run_id) | values)


def logged_steps(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each step's raw values from steps.jsonl.

    After a crash, a line may be cut short and have the next one joined to it.
    """
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                if (log := json.loads(line[line.rindex('{"format_version"') :]))["format_version"] == FORMAT_VERSION:
                    yield log


def record_accepted(private: Path, codes: Collection[str]) -> None:
    """Add the `codes` of --accept to the list in a run's `private` folder."""
    if codes:
        path = private / "accepted.json"
        with explaining(UNREADABLE, f"Cannot record --accept in {path}", "Restore that file, or free some space."):
            earlier = json.loads(path.read_bytes())["accepted"] if path.exists() else []
            write_json(path, {"format_version": FORMAT_VERSION, "accepted": sorted({*earlier, *codes})})


@contextmanager
def staging(draft: Path, target: Path) -> Iterator[Path]:
    """Yield the folder `draft` to be filled, and then rename it, so that `target` appears whole or not at all."""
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
    """Refuse a `target` that is a file, or a folder with something in it."""
    if target.is_file() or any(target.glob("*")):
        raise UserError(f"{target} is not empty, and nothing is overwritten. Choose a new folder.")
