"""The settings of `dpclip export`."""

from dataclasses import dataclass

from dpclip.config.base import option
from dpclip.config.model import LoadingSettings
from dpclip.config.output import CardSettings
from dpclip.config.privacy import AcceptSettings
from dpclip.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ExportConfig(LoadingSettings, CardSettings, AcceptSettings):
    """The settings of `dpclip export`."""

    model: str | None = option("the run's base model, if it has moved (default: the run's --model)")
    output: str | None = option("a new folder for the release", common=True)
    format: str = option(
        "onnx adds both towers for ONNX Runtime and transformers.js; RUN may then be a release",
        "safetensors",
        choices=("safetensors", "onnx"),
        common=True,
    )
    blend: float | None = option("export base + F × (tuned − base) (default: the run's own F)", common=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blend is not None and not 0 <= self.blend <= 1:
            raise UserError(f"--blend must be a number from 0 to 1, but is {self.blend!r}.")
