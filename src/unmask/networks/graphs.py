"""Recording a pass as a CUDA graph, so that a small batch does not wait for hundreds of kernels to be launched."""

import threading
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Maps tokens, whether each is present, and flat positions to the hidden states there.
Pass = Callable[[Tensor, Tensor, Tensor], Tensor]

WIDTH_STEP, MOST_GRAPHS = 16, 64
# Replays share their buffers, and only one recording may run at a time.
_IN_USE = threading.Lock()


def bucketed(function: Pass, widest: int) -> Pass:
    """The same pass, padded to one of a few shapes, since each shape needs a graph of its own."""

    def padded(tokens: Tensor, present: Tensor, at: Tensor) -> Tensor:
        rows, width = tokens.shape
        wider = max(width, min(widest, width + -width % WIDTH_STEP))
        spare = (0, wider - width, 0, (1 << (rows - 1).bit_length()) - rows)
        tokens, present = F.pad(tokens, spare), F.pad(present, spare)
        present[rows:, 0].fill_(True)  # attention over nothing is undefined
        return function(tokens, present, at + at // width * (wider - width))

    return padded


def _waits_for_device(call: Callable[[], object]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


class _Recording:
    """A pass over every position of one shape. Its first run is a plain one, which sets up whatever is lazy."""

    def __init__(self, function: Pass, stream: torch.cuda.Stream, pool: Any, *shape: int) -> None:
        self.tokens = torch.zeros(shape, dtype=torch.long, device=stream.device)
        self.present, self.stream, self.pool, self.runs = self.tokens == 0, stream, pool, 0
        # A shifted network has nothing before the first position, which is never asked for.
        everywhere = torch.arange(self.tokens.numel(), device=stream.device).clamp(min=1)
        self.whole = partial(function, self.tokens, self.present, everywhere)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, tokens: Tensor, present: Tensor, at: Tensor) -> Tensor:
        self.tokens.copy_(tokens)
        self.present.copy_(present)
        self.runs += 1
        if self.runs == 2:
            self._record()
        if not self.graph:
            return self.whole().index_select(0, at)
        self.graph.replay()
        return self.output.index_select(0, at)

    def _record(self) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            waits = _waits_for_device(self.whole)
        torch.cuda.synchronize()
        if not waits:  # a network that reads a value back cannot be recorded, and goes on as it is
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                self.output = self.whole()
            self.graph = graph


def replayed(function: Pass, device: torch.device) -> Pass:
    """The same pass, recorded when it meets a shape for the second time."""
    recording = lru_cache(MOST_GRAPHS)(
        partial(_Recording, function, torch.cuda.Stream(device), torch.cuda.graph_pool_handle())
    )

    def replay(tokens: Tensor, present: Tensor, at: Tensor) -> Tensor:
        with _IN_USE, torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
            return recording(*tokens.shape)(tokens, present, at)

    return replay


def edition(network: nn.Module) -> int:
    """Changes when the weights do. A graph reads the copies of them that there were at its recording."""
    return hash(tuple((weight.data_ptr(), weight._version) for weight in network.parameters()))
