"""From pairs to the image tower's inputs, in this process or ahead of time in workers."""

import signal
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from dpclip.data.images import augment
from dpclip.data.units import Pair
from dpclip.models.dual import Inputs, concatenate

Pairs = tuple[Pair, ...]


class RowImages(Protocol):
    def image(self, row: int) -> Image.Image | None: ...

    def image_digest(self, row: int) -> bytes | None: ...


class Decoder(Dataset[tuple[Pairs, Inputs]]):
    """Holds no randomness: a pair names its views."""

    def __init__(self, rows: RowImages, image_processor: Any) -> None:
        self.rows, self._image_processor = rows, image_processor

    def __getitem__(self, pairs: Pairs) -> tuple[Pairs, Inputs]:
        return pairs, concatenate(map(self.inputs, pairs))

    def inputs(self, pair: Pair) -> Inputs:
        """The image and then its views. An unreadable one is all NaN, and so is dropped from its group."""
        image = self.rows.image(pair.row)
        shown = Image.new("RGB", (32, 32)) if image is None else image
        images = [shown, *(augment(shown, view) for view in pair.views)]
        inputs = dict(self._image_processor(images, return_tensors="pt"))
        if image is None:
            inputs["pixel_values"] = torch.full_like(inputs["pixel_values"], torch.nan)
        return inputs


class PixelFeed:
    """Workers stay a few passes ahead within one step, and so never touch a step that is not yet charged."""

    def __init__(self, decoder: Decoder, workers: int = 0, pin_memory: bool = False) -> None:
        self.decoder, self.workers = decoder, workers
        self.unreadable_rows: set[int] = set()
        self._passes: list[Pairs] = []
        self._arrivals: Iterator[tuple[Pairs, Inputs]] = iter(())
        self._pin_memory = pin_memory
        self._loader: DataLoader[tuple[Pairs, Inputs]] | None = None

    def expect(self, passes: Sequence[Pairs]) -> None:
        """Announce a step's calls of `take`, in order. A call that was not announced is decoded here."""
        if not self.workers or not passes:
            return
        self._passes[:] = passes
        if self._loader is None:
            self._loader = DataLoader(
                self.decoder,
                batch_size=None,
                sampler=self._passes,
                collate_fn=_unchanged,
                num_workers=self.workers,
                persistent_workers=True,
                pin_memory=self._pin_memory,
                worker_init_fn=_leave_signals_to_the_trainer,
            )
        self._arrivals = iter(self._loader)

    def take(self, pairs: Pairs) -> Inputs:
        announced, inputs = next(self._arrivals, ((), {}))
        if tuple(announced) != pairs:
            _, inputs = self.decoder[pairs]
        unreadable = inputs["pixel_values"].reshape(len(pairs), -1)[:, 0].isnan().tolist()
        self.unreadable_rows.update(pair.row for pair, bad in zip(pairs, unreadable, strict=True) if bad)
        return inputs

    def close(self) -> None:
        self._loader, self._arrivals = None, iter(())  # its workers end with it


def _unchanged(item: Any) -> Any:
    return item


def _leave_signals_to_the_trainer(worker: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # it still needs the workers to finish its step
        signal.signal(number, signal.SIG_IGN)
