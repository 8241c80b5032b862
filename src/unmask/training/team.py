"""The processes of one run, as torchrun or `accelerate launch` starts them. One process is a team too."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from unmask.errors import UnmaskError

Value = TypeVar("Value")

# Some wait while others read a large corpus. A process that dies is noticed at once, by its launcher.
PATIENCE = timedelta(hours=6)


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Team":
        if launched_processes() == 1:
            return cls(device)
        if device.type == "mps" or device.index is not None:
            raise UnmaskError("Several processes take --device cpu or --device cuda, which gives each its own GPU.")
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if device.index >= torch.cuda.device_count():
                raise UnmaskError(f"This machine has {torch.cuda.device_count()} GPUs, and more processes than that.")
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(dist.destroy_process_group)
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        """The leader alone writes and reports."""
        return self.rank == 0

    def led(self, action: Callable[[], Value]) -> Value:
        """The leader acts while the others wait. All get its result, or its refusal."""
        if self.size == 1:
            return action()
        outcome: list[Value | UnmaskError | None] = [None]
        try:
            outcome = [action()] if self.leads else outcome
        except UnmaskError as error:
            outcome = [error]
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], UnmaskError):
            raise outcome[0]
        return outcome[0]  # type: ignore[return-value]

    def _reduced(self, value: float, operation: "dist.ReduceOp.RedOpType") -> float:
        if self.size == 1:
            return value
        dist.all_reduce(tensor := torch.tensor(value, dtype=torch.float64), operation)
        return tensor.item()

    def total(self, value: float) -> float:
        return self._reduced(value, dist.ReduceOp.SUM)

    def most(self, value: float) -> float:
        return self._reduced(value, dist.ReduceOp.MAX)

    def wait(self) -> None:
        self.total(0)

    def average(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(total := tensor.to("cpu", torch.float64, copy=True))
            tensor.copy_(total / self.size)
