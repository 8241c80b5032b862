"""Choosing the device, the precision and whether to compile."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unmask.errors import UnmaskError
from unmask.runtime import ReferenceCountedContext

SHORT_ROW, UNSEEN = 256, -1e9


def choose_device(name: str | torch.device | None = None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = [kind for kind, count in counts.items() if count]
    if name in (None, "auto"):
        return torch.device(available[0])
    kind, colon, index = str(name).partition(":")
    if kind not in available or (colon and not (index.isdecimal() and int(index) < counts[kind])):
        raise UnmaskError(f"There is no device '{name}' here. Choose from: {', '.join(available)}.")
    return torch.device(str(name))


@cache
def has_bf16(device: torch.device) -> bool:
    """Only native bf16 counts: emulated, it is up to a hundred times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bf16(device) else torch.float32


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


_CUDNN_ATTENTION_DISABLED = ReferenceCountedContext(_disable_cudnn_attention)


def select_attention_backends(device: torch.device) -> AbstractContextManager[None]:
    """On CUDA, exclude cuDNN's attention: it builds a plan for each new shape, and nearly every batch has one."""
    return _CUDNN_ATTENTION_DISABLED if device.type == "cuda" else nullcontext()


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    """Autocast to bf16 if `device` has it. cuDNN's attention needs 16-bit inputs, so it is excluded here."""
    with select_attention_backends(device), torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
        yield


def lowered(x: Tensor) -> Tensor:
    """In training, in the precision of the products, so that the states need no converting between them."""
    return x.bfloat16() if x.requires_grad and torch.is_autocast_enabled(x.device.type) else x


def attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, **options: Any) -> Tensor:
    """On a CPU, the fused kernel trains slowly on short rows in bf16. It is several times as fast in float32, and two
    plain products are faster still."""
    if not (query.is_cpu and query.requires_grad and query.shape[2] <= SHORT_ROW and values.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, keys, values, visible, **options)
    if visible is not None and not options:
        scores = query.contiguous() @ keys.contiguous().mT
        hidden = scores.new_full(visible.shape, UNSEEN).masked_fill_(visible, 0)
        return hidden.add(scores, alpha=query.shape[-1] ** -0.5).softmax(-1) @ values
    with torch.autocast("cpu", enabled=False):
        seen = F.scaled_dot_product_attention(query.float(), keys.float(), values.float(), visible, **options)
    return seen.bfloat16()


def seed_step(seed: int, device: torch.device) -> torch.Generator:
    """Seed the host and this device alone; `torch.manual_seed` would queue work for every absent one."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    return torch.default_generator.manual_seed(seed)


def preserve_rng_state(device: torch.device) -> AbstractContextManager[object]:
    """Restore, on exit, the global generators that `seed_step` seeds for `device`."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device.index or 0], device_type=device.type)


def can_compile(device: torch.device) -> bool:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    return bool(compiler) and (device.type == "cpu" or (device.type == "cuda" and find_spec("triton") is not None))


@contextmanager
def compiled(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Compile a network's repeated layers, which share one graph. If the tool chain fails, they run as they are."""
    if not blocks:
        yield
        return
    from torch._dynamo import config

    for block in blocks:
        block.compile(dynamic=True)
    try:
        with config.patch(suppress_errors=True):
            yield
    finally:
        for block in blocks:
            block._compiled_call_impl = None


@contextmanager
def recomputed(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Gradient checkpointing: keep only each layer's input, and run the layer again for the backward pass."""
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


@cache
def matrix_rate(device: torch.device) -> float:
    """Floating-point operations per second in a large matrix product, at the precision that training uses."""
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=fast_dtype(device))

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return time.perf_counter() - start

    return 2 * side**3 / min(seconds() for _ in range(6))
