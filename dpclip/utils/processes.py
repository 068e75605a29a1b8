"""The processes of a run, and what they tell each other. Alone, every call is free."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import distributed

from dpclip.utils.errors import UserError, explaining, first_line


class World:
    """Every process must make the same calls in the same order, even one that has no work.

    Each call first meets on `host_group` (gloo), where a dead process raises an error. NCCL would only wait.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, host_group: Any = None) -> None:
        self.device, self.rank, self.size, self._host_group = device, rank, size, host_group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This process's part of `count` items. The parts are in the order of the ranks."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def on_main(self, job: Callable[[], Any]) -> Any:
        """Run `job` in the main process alone. All get its result, which must suit JSON, or its `UserError`."""
        if self.size == 1:
            return job()
        message = b""
        if self.is_main:
            try:
                message = json.dumps({"result": job()}).encode()
            except UserError as error:
                message = json.dumps({"error": str(error)}).encode()
            except Exception as error:  # the caller may outlive it, and the others would wait
                self._tell(json.dumps({"error": f"The main process failed ({first_line(error)})."}).encode())
                raise
        answer = self._tell(message)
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

    def _tell(self, message: bytes) -> Any:
        """The main process's JSON."""
        size = torch.tensor(len(message))
        with _needing_everyone():
            distributed.broadcast(size, 0, self._host_group)
            data = torch.frombuffer(bytearray(message or int(size)), dtype=torch.uint8)
            distributed.broadcast(data, 0, self._host_group)
        return json.loads(data.numpy().tobytes())

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Everyone's rows, in the order of the ranks. A process may have none, in a tensor of any shape.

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
        """The main process's tensors become the sum of everyone's. The others' are left undefined."""
        self._as_one(tensors, distributed.reduce)

    def copy_from_main_(self, tensors: Sequence[torch.Tensor]) -> None:
        self._as_one(tensors, distributed.broadcast)

    @torch.no_grad()
    def _as_one(self, tensors: Sequence[torch.Tensor], collective: Callable[[torch.Tensor, int], object]) -> None:
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _needing_everyone():
            distributed.barrier(self._host_group)
            collective(flat, 0)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def _all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with _needing_everyone():
            distributed.all_gather(parts, tensor, self._host_group if tensor.is_cpu else None)
        return torch.stack(parts)


def is_main() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def _needing_everyone() -> AbstractContextManager[None]:
    remedy = "See its log for the cause. Training continues from its last checkpoint with --resume."
    return explaining(RuntimeError, "Another process of this run has died or cannot be reached", remedy)
