"""A data set's images and texts, their embeddings, and the scores of retrieval and zero-shot classification."""

import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import compress, islice

import torch
from torch.nn import functional
from tqdm.auto import tqdm

from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.units import Pair
from dpclip.distributed import World
from dpclip.errors import UserError
from dpclip.evaluation.metrics import RetrievalRecall, Scores, ZeroShotAccuracy
from dpclip.models.encoder import Encoder, concatenate
from dpclip.models.pairs import PairEncoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embeddings:
    images: torch.Tensor
    readable: torch.Tensor
    texts: torch.Tensor

    def mapped(self, through: Callable[[str, torch.Tensor], torch.Tensor]) -> "Embeddings":
        with torch.no_grad():
            return Embeddings(through("image", self.images), self.readable, through("text", self.texts))


class EvalSet:
    """The distinct images and texts of a data set, and how the tasks link them."""

    def __init__(
        self, records: Records, tasks: Collection[str], limit: int | None = None, *, present_classes_only: bool = False
    ) -> None:
        self.records = records
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(records.image_keys):
            first_rows.setdefault(key, row)
        image_of = {key: index for index, key in enumerate(islice(first_rows, limit))}
        self._image_rows = [first_rows[key] for key in image_of]
        rows = [(row, image_of[key]) for row, key in enumerate(records.image_keys) if key in image_of]
        self._texts: dict[str, int] = {}
        self._links: dict[str, list[tuple[int, int]]] = {}  # (image, caption) or (image, class)
        if "retrieval" in tasks:
            links = [(image, self._text(caption)) for row, image in rows for caption in records.captions[row]]
            self._links["retrieval"] = links
        if "zeroshot" in tasks:
            names, labels = records.classes(from_rows_if_unnamed=True)
            if present_classes_only:
                places = {label: place for place, label in enumerate(sorted({x for x in labels if x is not None}))}
                names = tuple(names[label] for label in places)
                labels = [None if label is None else places[label] for label in labels]
            self.class_names = names
            self._prompts = torch.tensor([list(map(self._text, prompts(n, records.templates))) for n in names])
            labelled = ((image, label) for row, image in rows if (label := labels[row]) is not None)
            self._links["zeroshot"] = list(dict.fromkeys(labelled))

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of images and of texts."""
        return len(self._image_rows), len(self._texts)

    @property
    def texts(self) -> list[str]:
        """In the order of their embeddings."""
        return list(self._texts)

    def contents(self) -> list[object]:
        """What the scores depend on, the images aside."""
        return [self._image_rows, self.texts, self._links]

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    @torch.no_grad()
    def embed(self, encoder: Encoder, micro_batch: int, world: World) -> Embeddings:
        """Each process encodes a share, and all get the whole."""
        images, texts, readable = [torch.zeros(0)], [torch.zeros(0)], []
        own_rows = self._image_rows[world.share(len(self._image_rows))]
        captions = self.texts[world.share(len(self._texts))]
        total = len(own_rows) + len(captions)
        with tqdm(desc="Scoring", total=total, leave=False, delay=2, disable=not world.is_main) as bar:
            for start in range(0, len(own_rows), micro_batch):
                rows, inputs = own_rows[start : start + micro_batch], []
                for image in map(self.records.image, rows):
                    readable.append(image is not None)
                    if image is not None:
                        inputs.append(encoder.image_inputs([image]))
                if inputs:
                    images.append(encoder.embed("image", concatenate(inputs)).cpu())
                bar.update(len(rows))
            for start in range(0, len(captions), micro_batch):
                texts.append(encoder.embed("text", encoder.text_inputs(captions[start : start + micro_batch])).cpu())
                bar.update(len(texts[-1]))
        parts = (torch.cat(images), torch.tensor(readable, dtype=torch.bool), torch.cat(texts))
        return self._checked(Embeddings(*map(world.gather, parts)))

    def embed_by(self, encoder: PairEncoder, world: World) -> Embeddings:
        """The same through `encoder`, which reads `records`, and so through its cache."""
        by_row, by_text = (
            [Pair(0, row, "", 0) for row in self._image_rows],
            [Pair(0, 0, text, 0) for text in self._texts],
        )
        images = encoder.survey(by_row, ["image"], world, "Scoring images")["image"].cpu()
        texts = encoder.survey(by_text, ["text"], world, "Scoring texts")["text"].cpu()
        unreadable = world.gather(torch.tensor(list(encoder.feed.unreadable_rows), dtype=torch.long))
        readable = ~torch.isin(torch.tensor(self._image_rows), unreadable)
        return self._checked(Embeddings(images[readable], readable, texts))

    def _checked(self, embeddings: Embeddings) -> Embeddings:
        if not len(embeddings.images) or (self._links and not len(embeddings.texts)):
            raise UserError("The evaluation data has no readable image, or no caption. Check its columns.")
        if unreadable := int((~embeddings.readable).sum()):
            logger.warning("The scores leave out %d unreadable images.", unreadable)
        return embeddings

    def readable_rows(self, embeddings: Embeddings) -> list[int]:
        """The row of `records` behind each image embedding."""
        return list(compress(self._image_rows, embeddings.readable.tolist()))

    def links(self, embeddings: Embeddings) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """For each task, places among the image embeddings, and the text or class that belongs to each."""
        place_among_readable, usable_links = embeddings.readable.cumsum(0) - 1, {}
        for task, links in self._links.items():
            images, targets = torch.tensor(links, dtype=torch.long).reshape(-1, 2).T
            usable = embeddings.readable[images]
            if not usable.any():
                raise UserError(f"No readable image has a caption or label to score {task} by. Check the data.")
            usable_links[task] = place_among_readable[images[usable]], targets[usable]
        return usable_links

    def class_embeddings(self, embeddings: Embeddings) -> torch.Tensor:
        return functional.normalize(embeddings.texts, dim=1)[self._prompts].mean(1)

    def score(self, embeddings: Embeddings) -> Scores:
        scores: Scores = {}
        for task, (images, targets) in self.links(embeddings).items():
            if task == "retrieval":
                scores |= RetrievalRecall().compute(
                    predictions=embeddings.texts[targets].numpy(),
                    references=images.numpy(),
                    images=embeddings.images,
                )
            else:
                scores |= ZeroShotAccuracy().compute(
                    predictions=embeddings.images[images].numpy(),
                    references=targets.numpy(),
                    classes=self.class_embeddings(embeddings),
                )
        return scores
