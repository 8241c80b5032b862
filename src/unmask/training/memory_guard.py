"""Refusing a run that cannot fit in memory, and reporting an allocation failure in one that was expected to."""

import errno
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unmask.errors import UnmaskError
from unmask.networks.pretrained.base import Pretrained
from unmask.recipes.parts import Parts
from unmask.recipes.sections import DENOISER
from unmask.training.available_memory import AvailableMemory, get_available_memory
from unmask.training.data import TrainingData
from unmask.training.memory_estimate import StageMemory, count_weight_bytes, estimate_stage_memory

log = logging.getLogger(__name__)

# The estimate of activations can be too high, so only this fraction of it counts toward a refusal.
MIN_ACTIVATION_FRACTION = 0.6
ALLOCATOR_FAILURE = re.compile(r"DefaultCPUAllocator|std::bad_alloc|out of memory|ALLOC_FAILED|Cannot allocate memory")


class MetaAllocationMode(TorchFunctionMode):
    """Makes `torch.empty`, which is how modules allocate their weights, return tensors on the meta device.

    `torch.device("meta")` would also affect the constants of any library that is first imported while it is active.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.empty:
            kwargs["device"] = "meta"
        elif func is Tensor.item and args[0].is_meta:  # an initializer that is scaled by another weight
            return 1.0
        return func(*args, **kwargs)


def validate_training_memory(
    build_parts: Callable[[], Parts], data: TrainingData, device: torch.device, process_count: int
) -> None:
    """Raise UnmaskError if the networks of `build_parts` cannot be trained, without allocating their weights."""
    with torch.random.fork_rng(devices=[]), MetaAllocationMode():
        try:
            parts = build_parts()
        except RuntimeError:
            # A third-party part may need its weights' values. Any other error recurs in the real build.
            log.debug("Skipped the memory check: the networks cannot be built on the meta device.", exc_info=True)
            return
    # With several processes a pretrained denoiser may be sharded, and a run that would fit must not be refused.
    shard_count = process_count if isinstance(parts.denoiser, Pretrained) else 1
    stage = max(estimate_stage_memory(parts, data, device, shard_count), key=compute_min_bytes)
    loaded_networks = [network for network in parts.networks.values() if isinstance(network, Pretrained)]
    loaded_bytes = count_weight_bytes(loaded_networks)
    host = get_available_memory(torch.device("cpu"))
    host = host._replace(byte_count=host.byte_count + loaded_bytes)
    available = host
    if device.type == "cuda":
        available = get_available_memory(device)
        resident_bytes = count_weight_bytes(
            network for network in loaded_networks if next(network.parameters()).is_cuda
        )
        available = available._replace(byte_count=available.byte_count + resident_bytes)
    if compute_min_bytes(stage) > available.byte_count:
        raise _create_refusal("Training", stage.peak_bytes, available, _suggest_settings(parts, stage))
    weight_bytes = count_weight_bytes(parts.networks.values())
    if weight_bytes > host.byte_count:  # networks are built on the host
        raise _create_refusal("Building the networks", weight_bytes, host, _suggest_network_settings(parts))


@contextmanager
def report_allocation_failure() -> Iterator[None]:
    """Convert a failure to allocate memory, on the host or on a device, into an UnmaskError."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not _is_allocation_failure(error):
            raise
        raise UnmaskError(
            "Training ran out of memory. Lower training.batch_tokens, text.context, networks.denoiser.width or "
            "networks.denoiser.layers with --set, or set training.checkpointing=true."
        ) from None


def _is_allocation_failure(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(ALLOCATOR_FAILURE.search(str(error)))


def compute_min_bytes(stage: StageMemory) -> int:
    """A lower bound on the peak, so that a run that would fit is not refused."""
    transient_bytes = max(int(MIN_ACTIVATION_FRACTION * stage.activation_bytes), stage.step_bytes)
    return stage.weight_bytes + stage.optimizer_bytes + transient_bytes


def _create_refusal(activity: str, required_bytes: int, available: AvailableMemory, suggestion: str) -> UnmaskError:
    return UnmaskError(
        f"{activity} needs about {_format_bytes(required_bytes)} of memory, but {available.limit_name} leaves "
        f"{_format_bytes(available.byte_count)}. {suggestion}"
    )


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def _suggest_settings(parts: Parts, stage: StageMemory) -> str:
    """Name the settings behind the largest term of the estimate, with their values."""
    if stage.activation_bytes <= stage.weight_bytes + stage.optimizer_bytes + stage.step_bytes:
        return _suggest_network_settings(parts)
    recipe = parts.recipe
    stage_config = recipe.stages[stage.stage_index]
    key = "training.batch_tokens"
    if stage_config.training and stage_config.training.batch_tokens:
        key = f"stages.{stage.stage_index}.{key}"
    setting = f"{key}={recipe.training_for(stage_config).batch_tokens}"
    if stage.batch_shape.row_count == 1:
        setting = f"text.context={recipe.text.context}"
        if stage.batch_shape.source_length > stage.batch_shape.target_length:
            setting = f"text.source_context={recipe.text.source_context}"
    if stage_config.network == DENOISER and not recipe.training_for(stage_config).checkpointing:
        return f"Lower {setting}, or set training.checkpointing=true."
    return f"Lower {setting}."


def _suggest_network_settings(parts: Parts) -> str:
    recipe = parts.recipe
    name = max(recipe.networks, key=lambda name: count_weight_bytes([parts.networks[name]]))
    network = parts.networks[name]
    if isinstance(network, Pretrained):
        if recipe.training.lora:
            return f"Lower training.lora={recipe.training.lora}, or start --from a smaller model."
        return "Train adapters with --lora 16, or start --from a smaller model."
    sizes = recipe.networks[name].model_dump(include={"width", "layers", "encoder_layers", "expansion"})
    settings = [f"networks.{name}.{key}={value}" for key, value in sizes.items() if value]
    embeddings = [module for module in network.modules() if isinstance(module, nn.Embedding)]
    if 3 * count_weight_bytes(embeddings) > count_weight_bytes([network]):
        if recipe.text.tokenizer != "bpe":
            return f"Lower {settings[0]}, or use a --tokenizer with fewer than {parts.tokenizer.size:,} tokens."
        settings = [f"text.vocabulary={recipe.text.vocabulary or parts.tokenizer.size}", settings[0]]
    return f"Lower {' or '.join(settings)}."
