"""What trains, and how it folds back into a plain model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from xxhash import xxh3_128

from dpclip.config import DPConfig
from dpclip.gradients.tape import Tape
from dpclip.models.dual import DualEncoder
from dpclip.models.image_encoder import ImageEncoder
from dpclip.privacy.randomness import RandomStream

Tuned = TypeVar("Tuned", DualEncoder, ImageEncoder)


def fingerprint(settings: list[object], tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Of everything that an embedding depends on, wherever the model came from."""
    digest = xxh3_128(repr(settings).encode())
    for name, tensor in tensors:
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class Tuning(ABC, Generic[Tuned]):
    """Marks the trainable tensors of `encoder`, and holds the maps that `--tune head` adds."""

    base_fingerprint: dict[str, str]  # by tower
    from_scratch = False

    def __init__(self, encoder: Tuned, config: DPConfig) -> None:
        self.encoder: Tuned = encoder
        self.width: int = encoder.width  # of what the loss compares
        self.head_maps = nn.ParameterDict()  # embedding + map @ embedding, so that zero is the base model
        self._peft_model: Any = None
        self.is_merged = False  # and so no longer what `base_fingerprint` says
        encoder.model.requires_grad_(False).eval()  # no dropout
        encoder.recomputes_layers = config.gradient_checkpointing

    def to(self, device: torch.device) -> None:
        self.encoder.model.to(device)
        self.head_maps.to(device)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        named = [*self.encoder.model.named_parameters(), *self.head_maps.named_parameters("head_map")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    @abstractmethod
    def frozen_depth(self, side: str) -> int | None:
        """How many of a tower's layers the cache may hold. None for all of it."""

    def through_head(self, side: str, embeddings: torch.Tensor, tape: Tape | None = None) -> torch.Tensor:
        if side not in self.head_maps:
            return embeddings
        weight = self.head_maps[side]
        return embeddings + (tape.linear(embeddings, weight) if tape else embeddings @ weight.T.to(embeddings))

    @contextmanager
    def adapter(self) -> Iterator[Any]:
        """Yields the peft model (None for `full`) to be saved, then merges it into the plain model."""
        self._fold_head_maps()
        yield self._peft_model
        self.merge()

    def merge(self) -> None:
        self.is_merged = True
        self._fold_head_maps()
        if self._peft_model is not None:
            self.encoder.model, self._peft_model = self._peft_model.merge_and_unload(), None

    def _fold_head_maps(self) -> None:
        """Turn any head maps into a LoRA."""

    def _wrap(self, modules: list[str], rank: int, **options: Any) -> None:
        # peft matches a list by suffix and may shorten it; a pattern is exact.
        pattern = "|".join(map(re.escape, modules))
        lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern, **options)
        self._peft_model = get_peft_model(self.encoder.model, lora)
        self.encoder.model.eval()

    def _start_lora(self, modules: list[str], config: DPConfig) -> None:
        with torch.random.fork_rng(devices=[]):  # the start is public, and repeats with --insecure-seed
            torch.default_generator.manual_seed(int(RandomStream("lora", config.insecure_seed).integers(1, 2**32)[0]))
            self._wrap(modules, config.lora_rank)
