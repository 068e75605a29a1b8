"""From pairs to the image tower's inputs: decoding and preprocessing, also ahead of time in workers."""

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, compress
from multiprocessing import RawValue
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dpclip.data.images import LEAST_VIEW_SIDE, augment
from dpclip.data.units import Pair, paired_views
from dpclip.encoding.preprocessing import Preprocessing
from dpclip.models.encoder import Encoder, Inputs, concatenate
from dpclip.utils.errors import UserError, first_line

Pairs = tuple[Pair, ...]
Decoded = dict[str, Any]  # the inputs so far, and `UNREADABLE`
UNREADABLE = "unreadable"  # the key, among decoded inputs, of a list with a flag for each pair
_THUMBNAIL_PIXELS, _MOST_THUMBNAILS = 32 * 32, 100_000  # about 500 MB
_LEAST_PAIRS_A_TASK, _TASKS_AHEAD = 16, 4


class RowImages(Protocol):
    """A source of images by row, such as `Records`. Both methods give None for an image that cannot be read."""

    def image(self, row: int, least_side: int | None = None) -> Image.Image | None: ...

    def image_digest(self, row: int) -> bytes | None: ...


class Decoder(Dataset[Decoded]):
    """Decodes each pair's image and its views. Indexing is the host's half of the work, and `finished` the device's.

    With `reduces`, a large JPEG is decoded at near the model's size. No other pixels differ from the processor's.
    """

    def __init__(self, rows: RowImages, image_processor: Any, *, reduces: bool = False) -> None:
        self.rows, self._image_processor = rows, image_processor
        self._halves = Preprocessing.of(image_processor) if reduces else None
        self.reduces = self._halves is not None

    def __getitem__(self, pairs: Pairs) -> Decoded:
        decoded = {pair: self._decode(pair) for pair in dict.fromkeys(pairs)}  # dummies repeat a pair
        inputs = concatenate(part for pair in pairs for part in decoded[pair][0])
        return inputs | {UNREADABLE: [decoded[pair][1] for pair in pairs]}

    def finished(self, pairs: Pairs, decoded: Decoded) -> Inputs:
        """Return the model's inputs. An unreadable image is all NaN, and so is dropped from its group."""
        inputs = {name: tensor for name, tensor in decoded.items() if name != UNREADABLE}
        if self._halves:
            inputs["pixel_values"] = self._halves.normalised(inputs["pixel_values"])
        if any(decoded[UNREADABLE]):
            pixels = inputs["pixel_values"].unflatten(0, (len(pairs), -1))
            unreadable = torch.tensor(decoded[UNREADABLE]).to(pixels.device, non_blocking=True)
            pixels.masked_fill_(unreadable.view(-1, *[1] * (pixels.dim() - 1)), torch.nan)
        return inputs

    def inputs(self, pair: Pair) -> Inputs:
        """Do both halves for one pair, on the CPU."""
        return self.finished((pair,), self[(pair,)])

    def _decode(self, pair: Pair) -> tuple[list[Inputs], bool]:
        zoom = 1 / LEAST_VIEW_SIDE if pair.views else 1
        image = self.rows.image(pair.row, math.ceil(self._halves.least_side * zoom) if self._halves else None)
        shown = Image.new("RGB", (32, 32)) if image is None else image
        images = [shown, *(augment(shown, view) for view in pair.views)]
        if self._halves:
            return [{"pixel_values": self._halves.resized(one)} for one in images], image is None
        return [dict(self._image_processor(images, return_tensors="pt"))], image is None


class ViewDecoder(Decoder):
    """Decodes a pair's views without its image, for training on images alone. They are cut to `size` at once."""

    def __init__(self, rows: RowImages, image_processor: Any, size: tuple[int, int]) -> None:
        super().__init__(rows, image_processor)
        self._size = size
        self._thumbnails: dict[int, Image.Image] = {}

    def __getitem__(self, pairs: Pairs) -> Decoded:
        processor = self._image_processor
        pixels = paired_views(((self._image(pair.row), pair.views) for pair in pairs), self._size)
        if processor.do_rescale:
            pixels *= processor.rescale_factor
        if processor.do_normalize:
            pixels -= torch.tensor(processor.image_mean).view(-1, 1, 1)
            pixels /= torch.tensor(processor.image_std).view(-1, 1, 1)
        pixels = pixels.contiguous(memory_format=torch.channels_last)  # quicker for convolutions
        return {"pixel_values": pixels, UNREADABLE: pixels[:: len(pairs[0].views), 0, 0, 0].isnan().tolist()}

    def _image(self, row: int) -> Image.Image | None:
        """Opening a thumbnail costs as much as a small network's pass, so it is kept. Workers hide that cost."""
        image = self._thumbnails.get(row) or self.rows.image(row)
        has_room = len(self._thumbnails) < _MOST_THUMBNAILS and get_worker_info() is None
        if has_room and image is not None and image.width * image.height <= _THUMBNAIL_PIXELS:
            self._thumbnails[row] = image
        return image


def training_decoder(rows: RowImages, encoder: Encoder, *, reduces: bool) -> Decoder:
    """Return the decoder for training this model: a `Decoder`, or a `ViewDecoder` if it has no text tower."""
    if encoder.has_text:
        return Decoder(rows, encoder.image_processor, reduces=reduces)
    return ViewDecoder(rows, encoder.image_processor, encoder.input_size)


class PixelFeed:
    """Decodes passes in `workers` processes (0 for this one), ahead of the model but never past the charged step.

    The decoder holds no randomness, so a worker gives the same pixels as this process would.
    """

    def __init__(self, decoder: Decoder, workers: int = 0, pin_memory: bool = False) -> None:
        self.decoder, self.workers, self._pin_memory = decoder, workers, pin_memory
        self.unreadable_rows: set[int] = set()
        self._passes: deque[tuple[Pairs, int]] = deque()  # each with its number of tasks
        self._tasks: list[Pairs] = []  # the loader's sampler, which changes in place
        self._arrivals: Iterator[Decoded] = iter(())
        self._stop_workers: Callable[[], object] = lambda: None
        self._loader: DataLoader[Decoded] | None = None

    def prefetch(self, passes: Sequence[Pairs]) -> None:
        """Start decoding for the coming calls of `take`, in their order."""
        if not self.workers or not passes:
            return
        # The device waits for the first pass, so every worker takes a share. Later, fewer tasks cost this process less.
        shares = [_shares(pairs, self.workers, _LEAST_PAIRS_A_TASK if at else 1) for at, pairs in enumerate(passes)]
        self._passes = deque(zip(passes, map(len, shares), strict=True))
        self._tasks[:] = chain.from_iterable(shares)
        if self._loader is None:
            stop = RawValue("b", 0)
            # At the latest on exit, where multiprocessing would wait for ever on workers that ignore SIGTERM.
            self._stop_workers = Finalize(self, setattr, (stop, "value", 1), exitpriority=0)
            self._loader = DataLoader(
                self.decoder,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=dict,
                num_workers=self.workers,
                prefetch_factor=_TASKS_AHEAD,
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",  # each a direct child
                persistent_workers=True,
                pin_memory=self._pin_memory,
                worker_init_fn=partial(_start_worker, stop),
            )
        self._arrivals = iter(self._loader)

    def take(self, pairs: Pairs, device: torch.device | str = "cpu") -> Inputs:
        """Return one pass's inputs on `device`. A pass that was not expected is decoded here."""
        parts = self._from_workers(pairs) or [self.decoder[pairs]]
        unreadable = list(chain.from_iterable(part.pop(UNREADABLE) for part in parts))
        self.unreadable_rows.update(pair.row for pair in compress(pairs, unreadable))
        moved = [{name: tensor.to(device, non_blocking=True) for name, tensor in part.items()} for part in parts]
        inputs = concatenate(moved) if len(moved) > 1 else moved[0]
        return self.decoder.finished(pairs, inputs | {UNREADABLE: unreadable})

    def close(self) -> None:
        """End the workers."""
        self._loader = None
        self._arrivals = iter(())
        self._passes.clear()
        self._stop_workers()

    def _from_workers(self, pairs: Pairs) -> list[Decoded]:
        if self._passes and self._passes[0][0] == pairs:
            later, self._passes = self._passes, deque()  # after a fault, what arrives next is of no known pass
            with suppress(UserError):  # torch puts the worker's traceback in the message, so meet the same fault here
                parts = [next(self._arrivals) for _ in range(later.popleft()[1])]
                self._passes = later
                return parts
        return []


@contextmanager
def explaining_dead_workers() -> Iterator[None]:
    """Turn a worker's death into a `UserError`. Torch raises from a signal handler, so wrap all of the work."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("DataLoader worker", "shared memory", "</torch_")):
            raise
        raise UserError(
            f"A process that decodes images has failed ({first_line(error)}). As a rule, memory or /dev/shm ran out. "
            "Enlarge those, or lower --workers, and repeat the command. Training continues with --resume."
        ) from error


def _shares(pairs: Pairs, workers: int, least: int) -> list[Pairs]:
    size = max(least, math.ceil(len(pairs) / workers))
    return [pairs[start : start + size] for start in range(0, len(pairs), size)]


def _start_worker(stop: Any, worker: int) -> None:
    """A worker outlasts a signal, since the trainer finishes its step, but never outlasts the trainer."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()

    def exit_with_parent() -> None:  # an orphan would keep its peers' sockets and the folder's lock open
        while os.getppid() == parent and not stop.value:
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
