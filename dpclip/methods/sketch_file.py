"""A released sketch on disk, so that a resumed run need not pay for it again."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dpclip.errors import UserError, first_line
from dpclip.files import replacing
from dpclip.privacy.sketch import Sketch

FORMAT_VERSION = 1
NAME = "sketch.safetensors"


def save(sketches: Mapping[str, Sketch], path: Path) -> None:
    tensors = {f"{side}/{name}": part for side, sketch in sketches.items() for name, part in vars(sketch).items()}
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, {"format_version": str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(first_line(error)) from error


def load_into(sketches: Mapping[str, Sketch], path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            if file.metadata()["format_version"] != str(FORMAT_VERSION):
                raise UserError(f"{path} is from a later dpclip. Upgrade to resume it.")
            for side, sketch in sketches.items():
                for name, part in vars(sketch).items():
                    part.copy_(file.get_tensor(f"{side}/{name}"))
    except (SafetensorError, OSError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(
            f"Cannot read the sketch {path} ({first_line(error)}). Restore it from a copy, or delete it to pay for "
            "another with some of the remaining steps."
        ) from error
