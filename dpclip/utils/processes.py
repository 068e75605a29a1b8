"""The processes of a run, and what they tell each other. With one process, every call is free."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import distributed

from dpclip.utils.errors import UserError, explaining, first_line


class World:
    """One process's place among all, and the collectives that it joins.

    Every process must make the same calls in the same order, even one that has no work.
    Each call first meets on `host_group` (gloo), where a dead process raises an error. NCCL would only wait.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, host_group: Any = None) -> None:
        self.device = device
        self.rank, self.size = rank, size
        self._host_group = host_group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """Return this process's part of `count` items. The parts are in the order of the ranks."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def on_main(self, job: Callable[[], Any]) -> Any:
        """Run `job` in the main process alone. All get its result, which must suit JSON, or its `UserError`."""
        if self.size == 1:
            return job()
        try:
            message = json.dumps({"result": job()}) if self.is_main else ""
        except UserError as error:
            message = json.dumps({"error": str(error)})
        except Exception as error:  # the caller may outlive it, and the others would wait
            self._broadcast_json(json.dumps({"error": f"The main process failed ({first_line(error)})."}))
            raise
        answer = self._broadcast_json(message)
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["result"]

    def on_each(self, check: Callable[[], object]) -> None:
        """Run `check` in every process. If any raises a `UserError`, all raise the first."""
        if self.size == 1:
            check()
            return
        try:
            check()
            message = b""
        except UserError as error:
            message = f"Process {self.rank}: {error}\0".encode(errors="backslashreplace")
        if messages := bytes(self.gather(torch.tensor(list(message), dtype=torch.uint8)).tolist()):
            raise UserError(messages.partition(b"\0")[0].decode())

    def _broadcast_json(self, text: str) -> Any:
        message = text.encode()
        size = torch.tensor(len(message))
        with _explaining_dead_peers():
            distributed.broadcast(size, 0, self._host_group)
            data = torch.frombuffer(bytearray(message or int(size)), dtype=torch.uint8)
            distributed.broadcast(data, 0, self._host_group)
        return json.loads(data.numpy().tobytes())

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Return everyone's rows, in the order of the ranks. A process may have none, in a tensor of any shape.

        All must give the same dtype, and all a tensor on the CPU or all one on their device.
        """
        if self.size == 1:
            return rows
        own_shape = torch.tensor([len(rows), rows[:1].numel(), rows.dim(), *rows.shape[1:], 0, 0, 0][:6])
        shapes = self._all_gather(own_shape).tolist()
        most, row_size, axes, *row_shape = max(shapes)
        padded = rows.new_zeros(max(1, most * row_size))
        padded[: rows.numel()] = rows.flatten()
        parts = [part[: shape[0] * row_size] for part, shape in zip(self._all_gather(padded), shapes, strict=True)]
        return torch.cat(parts).view(sum(shape[0] for shape in shapes), *row_shape[: axes - 1])

    def sum_on_main_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace the main process's `tensors` by the sum of everyone's. The others' are left undefined."""
        self._flattened(tensors, distributed.reduce)

    def copy_from_main_(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace everyone's `tensors` by the main process's."""
        self._flattened(tensors, distributed.broadcast)

    @torch.no_grad()
    def _flattened(self, tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor, int], object]) -> None:
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _explaining_dead_peers():
            distributed.barrier(self._host_group)
            collective(flat, 0)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def _all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with _explaining_dead_peers():
            distributed.all_gather(parts, tensor, self._host_group if tensor.is_cpu else None)
        return torch.stack(parts)


def _explaining_dead_peers() -> AbstractContextManager[None]:
    remedy = "See its log for the cause. Training continues from its last checkpoint with --resume."
    return explaining(RuntimeError, "Another process of this run has died or cannot be reached", remedy)
