"""A data set's images and texts, their embeddings, and the scores of retrieval and zero-shot classification."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import compress, islice

import torch
from torch.nn import functional

from dpclip.data.keys import first_places
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.errors import UserError
from dpclip.evaluation.metrics import RetrievalRecall, Scores, ZeroShotAccuracy
from dpclip.models.embedder import Embedder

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
        first_rows = first_places(records.image_keys)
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

    def embed(self, embedder: Embedder) -> Embeddings:
        """Each process encodes a share, and all get the whole."""
        images, readable = embedder.images(self.records, self._image_rows)
        if not readable.any() or (self._links and not self._texts):
            raise UserError("The evaluation data has no readable image, or no caption. Check its columns.")
        if unreadable := int((~readable).sum()):
            logger.warning("The scores leave out %d unreadable images.", unreadable)
        return Embeddings(images[readable], readable, embedder.texts(self.records, self.texts))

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
