"""A frozen encoder's embeddings, through the cache that training uses."""

import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version

import torch
from torch.nn import functional
from tqdm.auto import tqdm

from dpclip import __version__
from dpclip.config import DPConfig, EvalConfig, Lines
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.units import Pair
from dpclip.device import default_micro_batch, exact_float32
from dpclip.distributed import World
from dpclip.models.dual import DualEncoder, Inputs
from dpclip.models.dual_tuning import DualTuning
from dpclip.models.frozen import FrozenLayers, content_key, frozen_layers, pieces, try_device
from dpclip.models.image_encoder import Encoder, ImageEncoder
from dpclip.models.made_up import made_up_image
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Decoder, PixelFeed
from dpclip.models.state_store import StateStore
from dpclip.models.tuning import fingerprint


class DualEmbedder:
    """Embeddings are float32, on the CPU, and NaN for an unreadable image. Every process makes the same calls."""

    def __init__(self, encoder: DualEncoder, config: EvalConfig, world: World) -> None:
        towers_frozen = DPConfig(tune="head", cache_dir=config.cache_dir)
        self._tuning = DualTuning(encoder, towers_frozen)
        self.fingerprint = content_key(self._tuning.base_fingerprint, encoder.image_processor.to_json_string()).hex()
        self._world, self._at_once = world, config.micro_batch_size or default_micro_batch(world.device)
        self._frozen = frozen_layers(self._tuning, towers_frozen, bf16=False, at_once=self._at_once)

    def images(self, records: Records, rows: Sequence[int]) -> torch.Tensor:
        return self._survey(records, "image", [Pair(0, row, "", 0) for row in rows])

    def classes(self, records: Records, names: Lines) -> torch.Tensor | None:
        """The direction of each class's prompts, as zero-shot classification has it."""
        texts = [Pair(0, 0, text, 0) for name in names for text in prompts(name, records.templates)]
        by_class = functional.normalize(self._survey(records, "text", texts), dim=1).unflatten(0, (len(names), -1))
        return functional.normalize(by_class.mean(1), dim=1)

    def _survey(self, records: Records, side: str, pairs: Sequence[Pair]) -> torch.Tensor:
        feed = PixelFeed(Decoder(records, self._tuning.encoder.image_processor))
        encoder = PairEncoder(self._tuning, feed, self._frozen, nullcontext, self._at_once)
        with exact_float32(self._world.device):
            return encoder.survey(pairs, [side], self._world, f"Encoding {side}s")[side].cpu()


class ImageEmbedder:
    """The same for an encoder with no text tower."""

    def __init__(self, encoder: ImageEncoder, config: EvalConfig, world: World) -> None:
        self._encoder, self._world = encoder, world
        self._at_once = config.micro_batch_size or default_micro_batch(world.device)
        self.fingerprint = _fingerprint(encoder)
        made_up = encoder.image_inputs([*map(made_up_image, range(self._at_once + 1))])
        steady, bits = try_device(self._embed, made_up)
        folder = config.cache_folder
        store = StateStore(folder, content_key(self.fingerprint, bits).hex()[:32]) if folder else None
        self._frozen = FrozenLayers(None, store, steady=steady)

    @torch.no_grad()
    def images(self, records: Records, rows: Sequence[int]) -> torch.Tensor:
        self._frozen.refresh()
        passes = pieces(rows[self._world.share(len(rows))], self._at_once)
        shown = tqdm(passes, "Encoding images", leave=False, delay=2, disable=not self._world.is_main)
        parts = [embedding.cpu() for some in shown for embedding in self._one_pass(records, some)]
        return self._world.gather(torch.cat([torch.zeros(0, self._encoder.width), *parts]))

    def classes(self, records: Records, names: Lines) -> torch.Tensor | None:
        return None

    def _one_pass(self, records: Records, rows: Sequence[int]) -> list[torch.Tensor]:
        decoder = Decoder(records, self._encoder.image_processor)

        def compute(places: Sequence[int]) -> Sequence[torch.Tensor]:
            return self._embed(decoder[tuple(Pair(0, rows[place], "", 0) for place in places)][1])

        # A missing file might turn up, so its key must mean nothing to other rows.
        keys = [content_key(records.image_digest(row) or uuid.uuid4()) for row in rows]
        return self._frozen.states(keys, compute, self._at_once)

    def _embed(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        with exact_float32(self._world.device):
            embeddings = self._encoder.embed_images(inputs).cpu()
        embeddings[inputs["pixel_values"].flatten(1)[:, 0].isnan()] = torch.nan  # a kernel may swallow a NaN
        return embeddings.split(1)


Embedder = DualEmbedder | ImageEmbedder


def embedder_of(encoder: Encoder, config: EvalConfig, world: World) -> Embedder:
    encoder.model.to(world.device)
    if isinstance(encoder, DualEncoder):
        return DualEmbedder(encoder, config, world)
    return ImageEmbedder(encoder, config, world)


def _fingerprint(encoder: ImageEncoder) -> str:
    """Of everything that an embedding depends on, the image aside."""
    weights = fingerprint([], encoder.model.state_dict().items())
    settings = (encoder.model.config.to_json_string(), type(encoder.processor), encoder.processor.to_json_string())
    libraries = (__version__, *map(version, ("transformers", "torch", "pillow")))
    return content_key(weights, settings, libraries).hex()[:32]
