"""A stock image processor's work in two halves: to bytes of the right size on the host, and to floats on the device."""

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
from multiprocessing import RawValue
from multiprocessing.util import Finalize
from typing import Any, Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dpclip.data.images import LEAST_VIEW_SIDE, REDUCED, augment
from dpclip.data.units import Pair, paired_views
from dpclip.models.encoder import Encoder, Inputs, concatenate
from dpclip.utils.errors import UserError, first_line

_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_TRIED_SIZES = ((37, 23), (23, 38), (301, 411))
_MOST_MEAN_ERROR = 1.0  # in levels of 255, by which the backends of transformers differ


class Preprocessing:
    def __init__(self, processor: Any) -> None:
        size, crop = processor.size, getattr(processor, "do_center_crop", False) and processor.crop_size
        self._shortest, self._resample = size.get("shortest_edge"), Image.Resampling(processor.resample)
        self._size = (self._shortest,) * 2 if self._shortest else (size["width"], size["height"])
        self._crop = (crop["width"], crop["height"]) if crop else self._size
        self._levels = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._mean, self._std = (torch.tensor(x, dtype=torch.float32).view(-1, 1, 1) for x in (mean, std))

    @classmethod
    def of(cls, processor: Any) -> Self | None:
        """None for a processor that does anything else, as a trial on noise shows, or that is the user's own class."""
        if not type(processor).__module__.startswith("transformers."):
            return None
        try:
            own = cls(processor)
            return own if all(own._agrees(processor, size) for size in _TRIED_SIZES) else None
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    def _agrees(self, processor: Any, size: tuple[int, int]) -> bool:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        found, expected = self.normalised(self.sized(image)[None]), dict(processor([image], return_tensors="pt"))
        if {name: tensor.shape for name, tensor in expected.items()} != {"pixel_values": found.shape}:
            return False
        return float(((found - expected["pixel_values"]) * self._std * self._levels).abs().mean()) < _MOST_MEAN_ERROR

    @property
    def least_side(self) -> int:
        """An image with both sides this long is not enlarged."""
        return max(self._size)

    def sized(self, image: Image.Image) -> torch.Tensor:
        """Bytes, as (3, height, width)."""
        width, height = (self._shortest * x // min(image.size) for x in image.size) if self._shortest else self._size
        if image.info.get(REDUCED) and (mode := _TORCH_MODES.get(self._resample)):  # thrice as quick, within a level
            pixels = functional.interpolate(_as_tensor(image)[None], (height, width), mode=mode, antialias=True)[0]
        else:
            pixels = _as_tensor(image.resize((width, height), self._resample))
        left, top = (width - self._crop[0]) // 2, (height - self._crop[1]) // 2
        return pixels[:, top : top + self._crop[1], left : left + self._crop[0]]

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """Each operation is rounded alone, so a pixel's bits do not depend on its place in the pass."""
        mean, std = (x.to(pixels.device, non_blocking=True) for x in (self._mean, self._std))
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(self._levels).sub_(mean).div_(std)


def _as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


Pairs = tuple[Pair, ...]
UNREADABLE = "unreadable"  # beside the decoded inputs: a flag for each
_SMALL_PIXELS, _MOST_SMALL_IMAGES = 32 * 32, 100_000  # about 500 MB


class RowImages(Protocol):
    def image(self, row: int, least_side: int | None = None) -> Image.Image | None: ...

    def image_digest(self, row: int) -> bytes | None: ...


class Decoder(Dataset[Inputs]):
    """Indexing it with pairs is the host's half of the work, and `finished` the device's. It holds no randomness.

    Only with `reduces` may the pixels differ from the processor's, and only for a large JPEG.
    """

    def __init__(self, rows: RowImages, image_processor: Any, *, reduces: bool = False) -> None:
        self.rows, self._image_processor = rows, image_processor
        self._in_halves = Preprocessing.of(image_processor) if reduces else None

    @property
    def reduces(self) -> bool:
        return self._in_halves is not None

    def __getitem__(self, pairs: Pairs) -> Inputs:
        decoded = {pair: self._decoded(pair) for pair in dict.fromkeys(pairs)}  # dummies repeat a pair
        return concatenate(decoded[pair] for pair in pairs)

    def finished(self, pairs: Pairs, decoded: Inputs) -> Inputs:
        """Each image and then its views. An unreadable one is all NaN, and so is dropped from its group."""
        inputs = {name: tensor for name, tensor in decoded.items() if name != UNREADABLE}
        if self._in_halves:
            inputs["pixel_values"] = self._in_halves.normalised(inputs["pixel_values"])
        pixels, unreadable = inputs["pixel_values"], decoded[UNREADABLE]
        if not unreadable.is_cpu or unreadable.any():  # asking a GPU would stall the host
            pixels.masked_fill_(unreadable.view(-1, *[1] * (pixels.dim() - 1)), torch.nan)
        return inputs

    def inputs(self, pair: Pair) -> Inputs:
        return self.finished((pair,), self[(pair,)])

    def _decoded(self, pair: Pair) -> Inputs:
        halves, zoom = self._in_halves, 1 / LEAST_VIEW_SIDE if pair.views else 1
        image = self.rows.image(pair.row, math.ceil(halves.least_side * zoom)) if halves else self.rows.image(pair.row)
        shown = Image.new("RGB", (32, 32)) if image is None else image
        images = [shown, *(augment(shown, view) for view in pair.views)]
        if halves:
            inputs = {"pixel_values": torch.stack([halves.sized(one).contiguous() for one in images])}
        else:
            inputs = dict(self._image_processor(images, return_tensors="pt"))
        return inputs | {UNREADABLE: torch.full([len(images)], image is None)}


class ViewDecoder(Decoder):
    """Gives a pair's views alone. They are cut to size, so of the processor's work only the scaling is left."""

    def __init__(self, rows: RowImages, image_processor: Any, size: tuple[int, int]) -> None:
        super().__init__(rows, image_processor)
        self._size = size
        self._small_images: dict[int, Image.Image] = {}

    def __getitem__(self, pairs: Pairs) -> Inputs:
        processor = self._image_processor
        pixels = paired_views(((self._image(pair.row), pair.views) for pair in pairs), self._size)
        if processor.do_rescale:
            pixels *= processor.rescale_factor
        if processor.do_normalize:
            pixels -= torch.tensor(processor.image_mean).view(-1, 1, 1)
            pixels /= torch.tensor(processor.image_std).view(-1, 1, 1)
        pixels = pixels.contiguous(memory_format=torch.channels_last)  # as convolutions like it
        return {"pixel_values": pixels, UNREADABLE: pixels[:, 0, 0, 0].isnan()}

    def _image(self, row: int) -> Image.Image | None:
        """Opening a thumbnail costs as much as a small network's pass, so it is kept. Workers hide that cost."""
        image = self._small_images.get(row) or self.rows.image(row)
        has_room = len(self._small_images) < _MOST_SMALL_IMAGES and get_worker_info() is None
        if has_room and image is not None and image.width * image.height <= _SMALL_PIXELS:
            self._small_images[row] = image
        return image


def training_decoder(rows: RowImages, encoder: Encoder, *, reduces: bool) -> Decoder:
    images = encoder.image_processor
    return Decoder(rows, images, reduces=reduces) if encoder.has_text else ViewDecoder(rows, images, encoder.input_size)


# Workers share each pass, or the device would wait at the start of every step for one of them to decode a whole one.
_PAIRS_A_TASK, _TASKS_AHEAD = 16, 8
_CPU = torch.device("cpu")


class PixelFeed:
    """Workers stay a few passes ahead within one step, and so never touch a step that is not yet charged."""

    def __init__(self, decoder: Decoder, workers: int = 0, pin_memory: bool = False) -> None:
        self.decoder, self.workers = decoder, workers
        self.unreadable_rows: set[int] = set()
        self._passes: deque[Pairs] = deque()
        self._tasks: list[Pairs] = []
        self._arrivals: Iterator[Inputs] = iter(())
        self._pin_memory = pin_memory
        self._dismiss: Callable[[], object] = lambda: None
        self._loader: DataLoader[Inputs] | None = None

    def expect(self, passes: Sequence[Pairs]) -> None:
        """Announce a step's calls of `take`, in order. A call that was not announced is decoded here."""
        if not self.workers or not passes:
            return
        self._passes = deque(passes)
        self._tasks[:] = [task for pairs in passes for task in _tasks_of(pairs)]
        if self._loader is None:
            dismissed = RawValue("b", 0)
            # At the latest on exit, where multiprocessing would wait for ever on workers that ignore SIGTERM.
            self._dismiss = Finalize(self, setattr, (dismissed, "value", 1), exitpriority=0)
            self._loader = DataLoader(
                self.decoder,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=dict,  # as it is
                num_workers=self.workers,
                prefetch_factor=_TASKS_AHEAD,
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",  # each a direct child
                persistent_workers=True,
                pin_memory=self._pin_memory,
                worker_init_fn=partial(_serve_the_trainer, dismissed),
            )
        self._arrivals = iter(self._loader)

    def take(self, pairs: Pairs, device: torch.device = _CPU) -> Inputs:
        parts = self._arrived(pairs) or [self.decoder[pairs]]
        unreadable = torch.cat([part[UNREADABLE] for part in parts]).view(len(pairs), -1)[:, 0].tolist()
        self.unreadable_rows.update(pair.row for pair, bad in zip(pairs, unreadable, strict=True) if bad)
        moved = [{name: tensor.to(device, non_blocking=True) for name, tensor in part.items()} for part in parts]
        return self.decoder.finished(pairs, concatenate(moved) if len(moved) > 1 else moved[0])

    def _arrived(self, pairs: Pairs) -> list[Inputs]:
        if self._passes and self._passes[0] == pairs:
            later, self._passes = self._passes, deque()  # after a fault, what arrives next is of no known pass
            with suppress(UserError):  # torch puts the worker's traceback in the message, so meet the same fault here
                parts = [next(self._arrivals) for _ in _tasks_of(later.popleft())]
                self._passes = later
                return parts
        return []

    def close(self) -> None:
        self._loader, self._arrivals, self._passes = None, iter(()), deque()
        self._dismiss()


@contextmanager
def explaining_dead_workers() -> Iterator[None]:
    """Torch raises from a signal handler, so wherever the main thread happens to be."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("DataLoader worker", "shared memory", "</torch_")):
            raise
        raise UserError(
            f"A process that decodes images has failed ({first_line(error)}). As a rule, memory or /dev/shm ran out. "
            "Enlarge those, or lower --workers, and repeat the command. Training continues with --resume."
        ) from error


def _tasks_of(pairs: Pairs) -> list[Pairs]:
    return [pairs[start : start + _PAIRS_A_TASK] for start in range(0, len(pairs), _PAIRS_A_TASK)]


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
