"""From pairs to the image tower's inputs, in this process or ahead of time in workers."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing import RawValue
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dpclip.data.images import augment
from dpclip.data.units import Pair
from dpclip.data.views import paired_views
from dpclip.errors import UserError
from dpclip.models.encoder import Encoder, Inputs, concatenate

Pairs = tuple[Pair, ...]
_SMALL_PIXELS, _MOST_SMALL_IMAGES = 32 * 32, 100_000  # about 500 MB


class RowImages(Protocol):
    def image(self, row: int) -> Image.Image | None: ...

    def image_digest(self, row: int) -> bytes | None: ...


class Decoder(Dataset[tuple[Pairs, Inputs]]):
    """Holds no randomness: a pair names its views."""

    def __init__(self, rows: RowImages, image_processor: Any) -> None:
        self.rows, self._image_processor = rows, image_processor

    def __getitem__(self, pairs: Pairs) -> tuple[Pairs, Inputs]:
        decoded = {pair: self.inputs(pair) for pair in dict.fromkeys(pairs)}  # dummies repeat a pair
        return pairs, concatenate(decoded[pair] for pair in pairs)

    def inputs(self, pair: Pair) -> Inputs:
        """The image and then its views. An unreadable one is all NaN, and so is dropped from its group."""
        image = self.rows.image(pair.row)
        shown = Image.new("RGB", (32, 32)) if image is None else image
        images = [shown, *(augment(shown, view) for view in pair.views)]
        inputs = dict(self._image_processor(images, return_tensors="pt"))
        if image is None:
            inputs["pixel_values"] = torch.full_like(inputs["pixel_values"], torch.nan)
        return inputs


class ViewDecoder(Decoder):
    """Gives a pair's views alone. They are cut to size, so of the processor's work only the scaling is left."""

    def __init__(self, rows: RowImages, image_processor: Any, size: tuple[int, int]) -> None:
        super().__init__(rows, image_processor)
        self._size = size
        self._small_images: dict[int, Image.Image] = {}

    def __getitem__(self, pairs: Pairs) -> tuple[Pairs, Inputs]:
        processor = self._image_processor
        pixels = paired_views(((self._image(pair.row), pair.views) for pair in pairs), self._size)
        if processor.do_rescale:
            pixels *= processor.rescale_factor
        if processor.do_normalize:
            pixels -= torch.tensor(processor.image_mean).view(-1, 1, 1)
            pixels /= torch.tensor(processor.image_std).view(-1, 1, 1)
        return pairs, {"pixel_values": pixels.contiguous(memory_format=torch.channels_last)}  # as convolutions like it

    def inputs(self, pair: Pair) -> Inputs:
        return self[(pair,)][1]

    def _image(self, row: int) -> Image.Image | None:
        """Opening a thumbnail costs as much as a small network's pass, so it is kept. Workers hide that cost."""
        image = self._small_images.get(row) or self.rows.image(row)
        has_room = len(self._small_images) < _MOST_SMALL_IMAGES and get_worker_info() is None
        if has_room and image is not None and image.width * image.height <= _SMALL_PIXELS:
            self._small_images[row] = image
        return image


def training_decoder(rows: RowImages, encoder: Encoder) -> Decoder:
    images = encoder.image_processor
    return Decoder(rows, images) if encoder.has_text else ViewDecoder(rows, images, encoder.input_size)


class PixelFeed:
    """Workers stay a few passes ahead within one step, and so never touch a step that is not yet charged."""

    def __init__(self, decoder: Decoder, workers: int = 0, pin_memory: bool = False) -> None:
        self.decoder, self.workers = decoder, workers
        self.unreadable_rows: set[int] = set()
        self._passes: list[Pairs] = []
        self._arrivals: Iterator[tuple[Pairs, Inputs]] = iter(())
        self._pin_memory = pin_memory
        self._dismiss: Callable[[], object] = lambda: None
        self._loader: DataLoader[tuple[Pairs, Inputs]] | None = None

    def expect(self, passes: Sequence[Pairs]) -> None:
        """Announce a step's calls of `take`, in order. A call that was not announced is decoded here."""
        if not self.workers or not passes:
            return
        self._passes[:] = passes
        if self._loader is None:
            dismissed = RawValue("b", 0)
            # At the latest on exit, where multiprocessing would wait for ever on workers that ignore SIGTERM.
            self._dismiss = Finalize(self, setattr, (dismissed, "value", 1), exitpriority=0)
            self._loader = DataLoader(
                self.decoder,
                batch_size=None,
                sampler=self._passes,
                collate_fn=tuple,  # as it is
                num_workers=self.workers,
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",  # each a direct child
                persistent_workers=True,
                pin_memory=self._pin_memory,
                worker_init_fn=partial(_serve_the_trainer, dismissed),
            )
        self._arrivals = iter(self._loader)

    def take(self, pairs: Pairs) -> Inputs:
        try:
            announced, inputs = next(self._arrivals, ((), {}))
        except UserError:  # torch puts the worker's traceback in the message, so meet the same fault here
            announced, inputs = (), {}
        if tuple(announced) != pairs:
            _, inputs = self.decoder[pairs]
        unreadable = inputs["pixel_values"].reshape(len(pairs), -1)[:, 0].isnan().tolist()
        self.unreadable_rows.update(pair.row for pair, bad in zip(pairs, unreadable, strict=True) if bad)
        return inputs

    def close(self) -> None:
        self._loader, self._arrivals = None, iter(())
        self._dismiss()


def _serve_the_trainer(dismissed: Any, worker: int) -> None:
    """A worker outlasts a signal, since the trainer finishes its step, but never outlasts the trainer."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()

    def leave_with_it() -> None:  # an orphan would keep its peers' sockets and the folder's lock open
        while os.getppid() == parent and not dismissed.value:
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=leave_with_it, daemon=True).start()
