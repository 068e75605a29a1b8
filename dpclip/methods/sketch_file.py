"""A released sketch on disk, so that a resumed run need not pay for it again."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dpclip.errors import UserError, first_line
from dpclip.files import replacing
from dpclip.privacy.sketch import Sketch

FORMAT_VERSION = 1


class SketchFile:
    def __init__(self, folder: Path, run_id: str = "") -> None:
        self.path, self._run_id = folder / "sketch.safetensors", run_id

    def save(self, sketches: Mapping[str, Sketch]) -> None:
        tensors = {f"{side}/{name}": part for side, sketch in sketches.items() for name, part in vars(sketch).items()}
        with replacing(self.path) as draft:
            try:
                save_file(tensors, draft, {"format_version": str(FORMAT_VERSION), "run_id": self._run_id})
            except SafetensorError as error:
                raise OSError(first_line(error)) from error

    def load_into(self, sketches: Mapping[str, Sketch]) -> None:
        remedy = "Restore this run's own, or delete it to pay for another with some of the remaining steps."
        try:
            with safe_open(self.path, "pt") as file:
                if file.metadata()["format_version"] != str(FORMAT_VERSION):
                    raise UserError(f"{self.path} is from a later dpclip. Upgrade to resume it.")
                if file.metadata()["run_id"] != self._run_id:
                    raise UserError(f"{self.path} is another run's, so this ledger does not cover it. {remedy}")
                for side, sketch in sketches.items():
                    for name, part in vars(sketch).items():
                        part.copy_(file.get_tensor(f"{side}/{name}"))
        except (SafetensorError, OSError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"Cannot read the sketch {self.path} ({first_line(error)}). {remedy}") from error
