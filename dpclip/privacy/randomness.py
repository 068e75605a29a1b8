"""Cryptographic randomness: batches, groups and noise. A CPU `torch.Generator` keeps only 32 bits of its seed."""

import hashlib
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

Units = NDArray[np.int64]  # indices of units
_NOISE_CHUNK = 1 << 18  # bounds the float64 scratch space on a CPU
_LANES, _LEAST_FOR_LANES, _LANE_PIECE = 8, 1 << 24, 1 << 22  # threads for much noise, and sizes in entries
_ZEROS = memoryview(bytes(8 * _LANE_PIECE))  # which take no memory while they are only read


def _keystream(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


class RandomStream:
    """Random numbers from the AES-256-CTR keystream, under a key from the operating system that is never written.

    Args:
        purpose: Tells apart the streams of one `insecure_seed`.
        insecure_seed: Derives the key from this seed instead. Nothing is private then.
    """

    def __init__(self, purpose: str, insecure_seed: int | None = None) -> None:
        if insecure_seed is None:
            key = os.urandom(32)
        else:
            key = hashlib.sha256(f"{purpose}:{insecure_seed}".encode()).digest()
        self._keystream = _keystream(key)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A random stream cannot be saved or copied: its state would reveal the noise.")

    def _words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._keystream.update(bytes(8 * count)), dtype="<u8")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Return `count` independent draws from the 2⁵³ evenly spaced values in (0, 1]."""
        return ((self._words(count) >> 11).view(np.int64) + 1).astype(np.float64) / 2.0**53

    def integers(self, count: int, below: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `count` independent draws from range(below), uniform to within below / 2⁶⁴."""
        return (self._words(count) % np.asarray(below, np.uint64)).astype(np.int64)

    def add_gaussian_to_all_(self, tensors: Sequence[torch.Tensor], std: float) -> None:
        """Add N(0, std²) to every entry of each tensor. Much noise is made in threads, each keyed from this stream."""
        # A GPU would wait for the host if each of hundreds of small tensors had its own calls.
        if small := [tensor.view(-1) for tensor in tensors if tensor.numel() < _NOISE_CHUNK]:
            self.add_gaussian_(joined := torch.cat(small), std)
            torch._foreach_copy_(small, joined.split(list(map(len, small))))
        large = [tensor for tensor in tensors if tensor.numel() >= _NOISE_CHUNK]
        if sum(map(torch.numel, large)) < _LEAST_FOR_LANES:
            for tensor in large:
                self.add_gaussian_(tensor, std)
            return
        pieces = sorted((piece for tensor in large for piece in tensor.view(-1).split(_LANE_PIECE)), key=len)
        streams = [RandomStream("lane") for _ in range(_LANES)]
        for stream in streams:
            stream._keystream = _keystream(self._keystream.update(bytes(32)))

        def fill(lane: int) -> None:
            for piece in pieces[lane::_LANES]:
                streams[lane].add_gaussian_(piece, std)

        with ThreadPoolExecutor(min(_LANES, os.cpu_count() or 1)) as threads:
            list(threads.map(fill, range(_LANES)))  # raises whatever a lane did

    def add_gaussian_(self, tensor: torch.Tensor, std: float) -> None:
        """Add N(0, std²) to every entry of a contiguous tensor, in place.

        The sum is formed in float64 and rounded once, which discards the low bits where a sampler's gaps would show.
        """
        for chunk in tensor.view(-1).split(_NOISE_CHUNK if tensor.is_cpu else _LANE_PIECE):
            half = (len(chunk) + 1) // 2
            # Pinned memory reaches a GPU without a stall. The cipher wants a block to spare.
            words = torch.empty(2 * half + 2, dtype=torch.int64, device="cpu", pin_memory=chunk.is_cuda)
            self._keystream.update_into(_ZEROS[: 16 * half], words.numpy().view(np.uint8).data)
            words = words[:-2].to(chunk.device, non_blocking=True)
            noise = words.bitwise_and_(2**53 - 1).add_(1).double()  # 2⁵³ × uniform on (0, 1]
            radius = noise[:half].mul_(2.0**-53).log().mul_(-2).sqrt_().mul_(std)  # Box-Muller
            angle = noise[half:].mul_(2 * math.pi / 2**53)
            torch.cos(angle, out=noise[:half]).mul_(radius)
            angle.sin_().mul_(radius)
            chunk.copy_(noise[: len(chunk)].add_(chunk))

    def noisy(self, value: float, std: float) -> float:
        """Return `value` + N(0, std²)."""
        cell = torch.tensor([value], dtype=torch.float64)
        self.add_gaussian_(cell, std)
        return float(cell)


def poisson_sample(units: int, rate: float, random: RandomStream) -> Units:
    """Return a batch that each of range(units) joins by its own coin, with probability `rate`. It may be empty."""
    return np.flatnonzero(random.uniform(units) <= rate)


def independent_groups(sample: Units, groups: int, random: RandomStream) -> list[Units]:
    """Let each unit of `sample` draw one of `groups` groups, and return the groups that are not empty.

    Sizes vary, and must: capping or balancing them would let one unit move others between groups.
    """
    drawn = random.integers(len(sample), groups)
    order = np.argsort(drawn, kind="stable")
    starts = np.flatnonzero(np.diff(drawn[order])) + 1
    return np.split(sample[order], starts) if len(sample) else []
