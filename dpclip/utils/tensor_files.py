"""Safetensors files with a checksum, so that a flipped bit is never taken for a weight."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_128

from dpclip.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)
Restored = TypeVar("Restored")
Tensors = Mapping[str, torch.Tensor]
CHECKSUM = "checksum"  # in the metadata. Files of format 1 have none.


class Damaged(Exception):
    """A file cannot be read, or does not hold what was written."""


def save(tensors: Tensors, path: Path, metadata: Mapping[str, str]) -> None:
    """Write `tensors` and `metadata` to `path`, with a checksum of both."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_host, path, {**metadata, CHECKSUM: _checksum(on_host, metadata)})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def save_filler(size: int, path: Path) -> None:
    """Write `size` bytes, to see that there is room. Only a real write meets quotas and limits on a file's size."""
    save({"filler": torch.zeros(size, dtype=torch.uint8)}, path, {})


def load(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors and the metadata, or raise `Damaged`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a mapping)
    except (SafetensorError, OSError, RuntimeError) as error:
        raise Damaged(first_line(error)) from error
    if CHECKSUM in metadata and metadata[CHECKSUM] != _checksum(tensors, metadata):
        raise Damaged("it does not match its checksum")
    if not_finite(tensors.items()):
        raise Damaged("it holds numbers that are not finite")
    return tensors, metadata


def load_first_intact(copies: Sequence[Path], what: str, restore: Callable[[Path], Restored], remedy: str) -> Restored:
    """Return what `restore` gives for the first of `copies` that is not damaged. The error names `what` they are."""
    faults: list[str] = []
    for path in copies:
        try:
            restored = restore(path)
        except UserError:
            raise
        except (Damaged, KeyError, TypeError, ValueError, RuntimeError) as fault:
            faults.append(f"{path} ({first_line(fault)})")
            continue
        if faults:
            logger.warning("Cannot read the %s %s, so %s is used.", what, faults[0], path.name)
        return restored
    raise UserError(f"Cannot read the {what} {', nor '.join(faults) or 'of this run'}. {remedy}")


def check_header(path: Path, header: Mapping[str, Any], metadata: Mapping[str, str], run_id: str, latest: int) -> None:
    """Refuse a file that has a format after `latest`, has lost its checksum, or is not of the run `run_id`."""
    if (version := int(header["format_version"])) > latest:
        raise UserError(f"{path} is from a later dpclip. Upgrade to resume it.")
    if version != 1 and CHECKSUM not in metadata:
        raise Damaged("its checksum is missing")
    if header["run_id"] != run_id:
        raise UserError(f"{path} is another run's, so this ledger does not cover it. Restore this run's own.")


def not_finite(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """Return the names of the tensors that hold a NaN or an infinity."""
    tensors = dict(named)
    # A finite sum proves that there is none, and takes a tenth of the time. One that is not may have overflowed.
    sums = [tensor.detach().sum() for tensor in tensors.values()]
    are_finite = torch.stack(sums).isfinite().tolist() if sums else []  # one wait for a GPU
    suspects = [name for name, is_finite in zip(tensors, are_finite, strict=True) if not is_finite]
    return [name for name in suspects if not tensors[name].isfinite().all()]


def _checksum(tensors: Tensors, metadata: Mapping[str, str]) -> str:
    digest = xxh3_128(repr(sorted(item for item in metadata.items() if item[0] != CHECKSUM)).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{tuple(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()
