"""A run on disk: `model/` is safe to publish, and `private/` is not."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dpclip.errors import UserError
from dpclip.files import make_private_folder


class RunFolder:
    def __init__(self, output: str) -> None:
        """Checks that the folder is free. Nothing is written until `claim`."""
        self.root = Path(output).expanduser()
        self.model, self.private = self.root / "model", self.root / "private"
        self.ledger = self.private / "ledger.json"
        self.config = self.private / "config.yaml"
        self.scratch = self.private / f"cache-{os.getpid()}"
        existing = next(path for path in (self.root, *self.root.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write the run: {existing} is no writable folder. Choose another --output.")
        if os.path.lexists(self.model) or any(self._private_files()):
            raise self._taken()

    def _private_files(self) -> Iterator[Path]:
        return (path for path in self.private.glob("*") if not path.name.startswith("cache-"))

    def _taken(self) -> UserError:
        return UserError(f"{self.root} already holds a run, and nothing is overwritten. Choose another --output.")

    def claim(self) -> None:
        """Of two runs that were given one folder, only the first gets past this."""
        make_private_folder(self.private)
        try:
            self.config.touch(exist_ok=False)
        except FileExistsError:
            raise self._taken() from None

    def remove_scratch(self) -> None:
        """Delete copies of the data, and the folders that were made only for them."""
        if self.scratch.exists():
            shutil.rmtree(self.scratch, ignore_errors=True)
            with suppress(OSError):
                self.private.rmdir()
                self.root.rmdir()

    @contextmanager
    def staging_model(self) -> Iterator[Path]:
        """`model/` appears whole or not at all."""
        draft = self.private / "model-draft"
        draft.mkdir(exist_ok=True)
        yield draft
        draft.rename(self.model)
