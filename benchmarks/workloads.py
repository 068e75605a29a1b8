"""Models and pairs for the benchmarks. Random weights and pixels cost the same as real ones, and need no network."""

import io
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import transformers
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.data.table import Table
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder

SIGLIP = "google/siglip-base-patch16-224"
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
# Changes to each tower of the default configs, which are SigLIP B/16 and CLIP B/32.
SHAPES = {"siglip-b16": {}, "clip-b32": {}, "siglip-tiny": _TINY, "siglip-tiny-32": _TINY | {"patch_size": 32}}


def random_model(shape: str) -> tuple[Any, Any]:
    """Return a transformers model of one of the `SHAPES`, with random weights, and its processor."""
    tower = SHAPES[shape]
    towers = {"text_config": tower | {"eos_token_id": 1, "bos_token_id": 0}, "vision_config": dict(tower)}
    if shape.startswith("clip"):
        model = transformers.CLIPModel(transformers.CLIPConfig(**towers))
        return model, transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), _word_tokenizer())
    model = transformers.SiglipModel(transformers.SiglipConfig(**towers))
    return model, transformers.SiglipProcessor(transformers.SiglipImageProcessorPil(), _word_tokenizer())


@dataclass(frozen=True)
class Workload:
    """A model and the pairs to train it on, which each contender's process loads for itself."""

    model: str  # a Hub id, a folder, or one of SHAPES
    pairs: int
    data: str | None = None  # real pairs, with embedded images
    captions: str | None = None  # a source of real captions, for random pixels

    def encoder(self, config: DPConfig) -> Encoder:
        """Load or build the model."""
        if self.model in SHAPES:
            model, processor = random_model(self.model)
            return load_encoder(model, processor, config.image_size)
        return load_encoder(self.model, image_size=config.image_size)

    def records(self, config: DPConfig) -> Records:
        """Read or make up the pairs."""
        if self.data:
            return Records(_training_table(self.data), config).subset(range(self.pairs))
        if self.captions:
            real = Records(_training_table(self.captions), config).captions
            captions = list(islice(cycle(text for texts in real for text in texts), self.pairs))
        else:
            captions = [f"a photo of item {i} on a table" for i in range(self.pairs)]
        images = [_random_jpeg(seed) for seed in range(self.pairs)]
        return Records(Table(Dataset.from_dict({"image": images, "caption": captions})), config)


def _random_jpeg(seed: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (80, 60, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def _training_table(data: str) -> Table:
    source = open_source(data)
    return source.splits[source.training_split(None)]()


def _word_tokenizer() -> Any:
    """One token a word or mark, about as CLIP's gives for plain English. Only numbers are told apart."""
    vocabulary = {word: i for i, word in enumerate(["<start>", "<end>", "<word>", *map(str, range(20_000))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<word>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<start>", 0), ("<end>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<end>", model_input_names=["input_ids"]
    )
