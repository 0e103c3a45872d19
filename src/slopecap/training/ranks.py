"""The processes that share a run under torchrun. Alone, every method here is trivial."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from slopecap.errors import SlopecapError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader touches the run folder."""
        return self.rank == 0

    def share(self, batch: int) -> slice:
        """This rank's rows of a whole batch."""
        return slice(self.rank * batch // self.count, (self.rank + 1) * batch // self.count)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Float32 tensors on the device, in one message."""
        if self.count == 1:
            return tensors
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        distributed.all_reduce(flat)
        parts = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def highest(self, number: int) -> int:
        if self.count == 1:
            return number
        shared = torch.tensor(number)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return int(shared)

    def from_leader(self, message: bytes) -> bytes:
        if self.count == 1:
            return message
        buffer = torch.zeros(self.highest(len(message) * self.leads), dtype=torch.uint8)
        if len(buffer):
            if self.leads:
                buffer = torch.frombuffer(bytearray(message), dtype=torch.uint8)
            distributed.broadcast(buffer, 0)
        return buffer.numpy().tobytes()


@contextlib.contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Ranks(device)
        return
    if device.type == "mps":
        raise SlopecapError("Ranks cannot share Apple's GPU. Run one process, or --device cpu.")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    # Not after an error: the other ranks may be waiting, and only this one's exit frees them.
    distributed.destroy_process_group()
