"""A transformers model with its processor: inputs in, embeddings out, by the model's own forward pass."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from xxhash import xxh3_128

from dpclip.config import Lines
from dpclip.data.captions import Windows, whole
from dpclip.models.families import FAMILIES
from dpclip.utils.errors import UserError

Inputs = dict[str, torch.Tensor]
ADAPTER_TENSOR = re.compile(r"\b(lora_|modules_to_save\.)")  # found in the name of a tensor that peft added
_BLOCK = re.compile(r".*?\b(layers?|blocks)\.\d+\b")
_MAX_CAPTION_CHARACTERS = 10_000  # far past any context length; spares the tokenizer a huge cell
_BUCKETS = (32, 128)  # tokens; most captions fit the first, and each costs a step one more part-filled pass
_IMAGE_ONLY_TEMPERATURE = 0.2
_USUAL_PIXELS, _MOST_BATCH_MULTIPLIER = 224 * 224, 8


def concatenate(batches: Iterable[Inputs]) -> Inputs:
    """Join batches of inputs into one."""
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def bucket(length: int) -> int:
    """Return the length that a caption of `length` tokens is padded to, unless the model's window is shorter."""
    return next((size for size in _BUCKETS if length < size), sys.maxsize)


def fingerprint(settings: list[object], tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Return a digest of some settings and named tensors."""
    digest = xxh3_128(repr(settings).encode())
    for name, tensor in tensors:
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _is_training(module: nn.Module) -> bool:
    """Several times as quick as walking `modules`, which builds each one's name. Every pass asks."""
    return module.training or any(map(_is_training, module.children()))


@dataclass
class Encoder:
    """A model as `load_encoder` gives it. A dual encoder has the sides "image" and "text", a vision model the first."""

    model: Any
    processor: Any
    name: str  # the Hub id or folder that it came from
    peft_model: Any = None  # the wrapper of `model`, if the user gave one
    is_untrained: bool = False
    commit: str | None = None  # of `name`, if dpclip fetched it from the Hub
    is_converted: bool = False  # whether it differs from what AutoModel makes of `name`
    saved_eos: int | None = None  # the `eos_token_id` that it came with, if that was replaced
    is_resized: bool = False  # whether --image-size changed its preprocessing
    at_own_size: "Encoder | None" = None  # as it was before --image-size changed it; it shares the weights
    trials: dict[bytes, tuple[bool, str]] = field(default_factory=dict)  # the cache's trials of the device's rounding

    def __post_init__(self) -> None:
        self.family = FAMILIES[self.model.config.model_type]
        self.has_text = self.family.text is not None
        self.sides = ("image", "text") if self.has_text else ("image",)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def width(self) -> int:
        """The length of an embedding."""
        if self.has_text:
            return self.model.get_submodule(self.family.projections["text"]).out_features
        return getattr(self.model.config, "hidden_size", None) or self.model.config.hidden_sizes[-1]

    @property
    def scale(self) -> torch.Tensor:
        """The tensor that sets the logits' scale, through `family.log_scale`."""
        if self.has_text:
            return getattr(self.model, self.family.scale)
        return torch.tensor(-math.log(_IMAGE_ONLY_TEMPERATURE), device=self.device)

    @property
    def image_processor(self) -> Any:
        return self.processor.image_processor if self.has_text else self.processor

    @property
    def needs_lower_case(self) -> bool:
        """Whether those who use the model must lower-case their text themselves."""
        return self.family.lower_case and self.processor.tokenizer("A Cat") != self.processor.tokenizer("a cat")

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height that every image is brought to."""
        wide, tall = (self.image_inputs([Image.new("RGB", size)])["pixel_values"] for size in ((48, 32), (32, 48)))
        if wide.shape != tall.shape:
            raise UserError("The image processor must give all images one size. Turn on its resizing and cropping.")
        return wide.shape[-1], wide.shape[-2]

    @property
    def batch_multiplier(self) -> int:
        """By how much the default micro-batch grows because the inputs are small."""
        return 1 if self.has_text else max(1, min(_MOST_BATCH_MULTIPLIER, _USUAL_PIXELS // math.prod(self.input_size)))

    def usual_tokens(self, side: str) -> int | None:
        """Return about how many tokens an input has in a pass of a fixed shape, or None if the tower reads none."""
        if side == "text":
            window = self.processor.tokenizer.model_max_length
            return window if self.family.text == "padded" else min(window, _BUCKETS[0])
        if self.family.masks_patches:
            return self.image_processor.max_num_patches
        patch = getattr(self.tower(side).config, "patch_size", None)
        return math.prod(self.input_size) // patch**2 if isinstance(patch, int) else None

    def tower(self, side: str) -> Any:
        """Return one side's transformers model, without its projection."""
        if not self.has_text:
            return self.model
        return self.model.text_model if side == "text" else self.model.vision_model

    def blocks(self, side: str) -> dict[str, nn.Module]:
        """Return a tower's transformer layers or residual blocks, lowest first, by their names in it."""
        named = self.tower(side).named_modules()
        return {name: block for name, block in named if (found := _BLOCK.match(name)) and found[0] == name}

    def fingerprints(self) -> dict[str, str]:
        """Return a digest of each tower's base weights and settings. An adapter changes none of them."""
        return {side: self._fingerprint(side) for side in self.sides}

    def _fingerprint(self, side: str) -> str:
        """Stored runs and indexes hold this digest, so what it covers must never change."""
        names = ["model_type", "hidden_act", "layer_norm_eps", "num_attention_heads"]
        names += ["eos_token_id"] if self.has_text else ["downsample_in_first_stage", "downsample_in_bottleneck"]
        settings = {name: getattr(self.tower(side).config, name, None) for name in names}
        if side == "text" and self.saved_eos is not None:
            settings["eos_token_id"] = self.saved_eos
        tensors = list(self.tower(side).state_dict().items())
        if side in self.family.projections:
            tensors += self.model.get_submodule(self.family.projections[side]).state_dict().items()
        wrapper = re.compile(r"\b(base_layer|original_module)\.")
        base = ((wrapper.sub("", name), tensor) for name, tensor in tensors if not ADAPTER_TENSOR.search(name))
        return fingerprint(list(settings.values()), base)

    def image_inputs(self, images: Sequence[Image.Image]) -> Inputs:
        """Return the image tower's inputs, as its own processor makes them."""
        return dict(self.image_processor(list(images), return_tensors="pt"))

    def text_inputs(self, captions: Sequence[str], *, to_bucket: bool = False) -> Inputs:
        """Return the text tower's inputs, as short as the family allows or padded to the longest one's `bucket`."""
        inputs = self.tokenised(captions)
        length = max(1, *self.lengths(inputs))
        return {name: x[:, : bucket(length) if to_bucket else length].contiguous() for name, x in inputs.items()}

    def tokenised(self, captions: Sequence[str]) -> Inputs:
        """Return the captions' tokens, padded to the model's whole window."""
        texts = [caption[:_MAX_CAPTION_CHARACTERS] for caption in captions]
        encoded = self.processor.tokenizer(
            [text.lower() for text in texts] if self.family.lower_case else texts,
            padding="max_length",
            truncation=True,
            return_attention_mask=None if self.family.text == "padded" else True,
            return_tensors="np",
        )
        inputs = {name: torch.tensor(encoded[name]) for name in ("input_ids", "attention_mask") if name in encoded}
        # A caption can spell an added token that has no embedding, and must not crash the run.
        inputs["input_ids"].masked_fill_(inputs["input_ids"] >= self.model.config.text_config.vocab_size, 0)
        return inputs

    def splitter(self, long_text: str) -> Callable[[str], Lines]:
        """Return the function that cuts a text into the windows that the tower reads, as `--long-text` says."""
        if long_text == "cut" or not self.has_text:
            return whole
        tokenizer, lower_case = self.processor.tokenizer, self.family.lower_case

        def count_tokens(word: str) -> int:
            return len(tokenizer.tokenize(f" {word.lower() if lower_case else word}", verbose=False))

        return Windows(count_tokens, tokenizer.model_max_length - tokenizer.num_special_tokens_to_add())

    def lengths(self, inputs: Inputs) -> list[int]:
        """Return how many tokens each caption's embedding depends on."""
        if self.family.text == "padded":
            return [inputs["input_ids"].shape[1]] * len(inputs["input_ids"])
        return inputs["attention_mask"].sum(1).tolist()

    def text_kind(self, inputs: Inputs) -> tuple[int, bool]:
        """Return what decides a pass's kernels: its length, and whether it has a mask that is not all ones."""
        is_masked = self.family.text != "causal" and "attention_mask" in inputs and not inputs["attention_mask"].all()
        return inputs["input_ids"].shape[1], is_masked

    def embed(self, side: str, inputs: Inputs) -> torch.Tensor:
        """Return a tower's unnormalised embeddings of `inputs`, which may be on any device. NaN pixels give NaN."""
        if _is_training(self.model):  # BatchNorm would mix these inputs, and store them
            self.model.eval()
        inputs = {name: tensor.to(self.device, non_blocking=True) for name, tensor in inputs.items()}
        if side == "text":
            if self.family.text == "causal":
                del inputs["attention_mask"]
            return self.family.pooled(self.model.get_text_features(**inputs, return_dict=True))
        if self.family.masks_patches:  # one more hidden patch, or the neighbours would decide whether there is a mask
            inputs["pixel_values"] = functional.pad(inputs["pixel_values"], (0, 0, 0, 1))
            inputs["pixel_attention_mask"] = functional.pad(inputs["pixel_attention_mask"], (0, 1))
        forward = self.model.get_image_features if self.has_text else self.model
        pixels = inputs["pixel_values"]
        unreadable = pixels.movedim(0, -1)[(0,) * (pixels.dim() - 1)].isnan()  # by each image's first value
        return self.family.pooled(forward(**inputs, return_dict=True)).masked_fill(unreadable[:, None], torch.nan)
