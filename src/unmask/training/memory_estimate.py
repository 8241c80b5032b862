"""Estimating the peak memory of training from the shapes of the networks and of the largest batch."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unmask.data.canvas import by_size
from unmask.data.windows import SHUFFLE_TEXTS, windows
from unmask.networks.base import Network
from unmask.networks.hardware import SHORT_ROW, fast_dtype
from unmask.networks.layers import Block
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.unet import PageUNet
from unmask.recipes.parts import Parts
from unmask.recipes.sections import DENOISER, LENGTH, Stage, TrainingConfig
from unmask.training.data import TrainingData

FLOAT32_BYTES = 4
# The host allocator retains freed blocks: as many bytes again as the tensors take, up to about this.
MAX_ALLOCATOR_OVERHEAD_BYTES = 300_000_000
# Under cross-attention, the layers with these names run on the source, and the others on the target.
SOURCE_LAYER_NAME = re.compile(r"(^|\.)(encoder|source)\.|cross\.(key|value)$|encoder_attn\.[kv]_proj$|attn2\.to_[kv]$")


class BatchShape(NamedTuple):
    row_count: int
    target_length: int
    source_length: int


@dataclass(frozen=True)
class StageMemory:
    """The bytes that one stage of training needs on each device."""

    stage_index: int
    batch_shape: BatchShape
    weight_bytes: int
    """Of all networks, since they stay on the device."""
    optimizer_bytes: int
    gradient_bytes: int
    update_bytes: int
    """Temporary tensors of the optimizer's step."""
    activation_bytes: int
    is_on_host: bool

    @property
    def peak_bytes(self) -> int:
        """The backward pass frees activations as it allocates gradients, so their peaks do not coincide."""
        tensor_bytes = self.weight_bytes + self.optimizer_bytes + max(self.activation_bytes, self.step_bytes)
        if self.is_on_host:
            return tensor_bytes + min(tensor_bytes, MAX_ALLOCATOR_OVERHEAD_BYTES)
        return tensor_bytes

    @property
    def step_bytes(self) -> int:
        return self.gradient_bytes + self.update_bytes


def estimate_training_memory(parts: Parts, data: TrainingData, device: torch.device, shard_count: int = 1) -> int:
    """Estimate the peak bytes on `device`, weights included. Python, its libraries and the data are not counted.

    Args:
        parts: The networks and their resolved recipe. Only shapes are read, so weights may be on the meta device.
        data: The training data, which determines the shape of the largest batch.
        device: The device that will train, which determines the precision.
        shard_count: The number of processes that the denoiser is sharded over with FSDP.
    """
    return max(stage.peak_bytes for stage in estimate_stage_memory(parts, data, device, shard_count))


def estimate_stage_memory(
    parts: Parts, data: TrainingData, device: torch.device, shard_count: int = 1
) -> Iterator[StageMemory]:
    """The terms of `estimate_training_memory`, for each stage of the recipe."""
    denoiser_bytes = count_weight_bytes([parts.denoiser])
    weight_bytes = count_weight_bytes(parts.networks.values()) - denoiser_bytes + denoiser_bytes // shard_count
    for stage_index, stage in enumerate(parts.recipe.stages):
        config = parts.recipe.training_for(stage)
        network = parts.networks[stage.network]
        stage_shard_count = shard_count if stage.network == DENOISER else 1
        matrix_sizes, other_size = _count_trainable_parameters(network, config)
        gradient_bytes = FLOAT32_BYTES * (matrix_sizes.total() + other_size) // stage_shard_count
        optimizer_bytes = 2 * gradient_bytes
        update_bytes = 0
        if config.optimizer == "muon":
            # One momentum buffer instead of AdamW's two. Its step copies all matrices, and each shape's twice more.
            optimizer_bytes -= FLOAT32_BYTES * matrix_sizes.total()
            update_bytes = FLOAT32_BYTES * (matrix_sizes.total() + 3 * max(matrix_sizes.values(), default=0))
        batch_shape = _find_largest_batch(parts, data, stage, config.batch_tokens or 1024)
        activation_bytes = _estimate_activation_bytes(parts, stage, batch_shape, device)
        if config.accumulation > 1:
            activation_bytes += gradient_bytes
        teacher_bytes = denoiser_bytes if stage.distilled else 0
        yield StageMemory(
            stage_index=stage_index,
            batch_shape=batch_shape,
            weight_bytes=weight_bytes + teacher_bytes,
            optimizer_bytes=optimizer_bytes,
            gradient_bytes=gradient_bytes,
            update_bytes=update_bytes,
            activation_bytes=activation_bytes,
            is_on_host=device.type == "cpu",
        )


def count_weight_bytes(networks: Iterable[nn.Module]) -> int:
    """Of parameters and buffers. Tied weights count once."""
    container = nn.ModuleList(networks)
    tensors: list[Tensor] = [*container.parameters(), *container.buffers()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _iterate_linear_layers(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The name and weight of each linear or convolutional layer but the output head."""
    embedding_ids = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
    for name, module in network.named_modules():
        weight = getattr(module, "weight", None)
        is_matrix = isinstance(weight, Tensor) and weight.dim() >= 2 and id(weight) not in embedding_ids
        if is_matrix and not name.endswith("head"):
            yield name, module.get_parameter("weight")


def _count_trainable_parameters(network: nn.Module, config: TrainingConfig) -> tuple[Counter[tuple[int, ...]], int]:
    """The number of parameters in matrices of each shape, and the number of other parameters."""
    matrix_sizes: Counter[tuple[int, ...]] = Counter()
    weights = [weight for _, weight in _iterate_linear_layers(network) if weight.requires_grad]
    if config.lora and isinstance(network, Pretrained):
        for weight in weights:
            for size in weight.shape[:2]:
                matrix_sizes[config.lora, size] += config.lora * size
        return matrix_sizes, 0
    for weight in weights:
        matrix_sizes[tuple(sorted(weight.flatten(1).shape))] += weight.numel()
    frozen_ids = set()
    if not config.embedding_rate_factor:
        frozen_ids = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
    trainable = [weight for weight in network.parameters() if weight.requires_grad and id(weight) not in frozen_ids]
    return matrix_sizes, sum(weight.numel() for weight in trainable) - matrix_sizes.total()


def _find_largest_batch(parts: Parts, data: TrainingData, stage: Stage, batch_tokens: int) -> BatchShape:
    """The batch of the longest rows. It is smaller than `batch_tokens` if the data is, and larger if one row is."""
    text_count = len(data.train.lengths)
    first_shard = data.train.select(np.arange(0, text_count, text_count // SHUFFLE_TEXTS + 1))
    row_lengths = windows(first_shard, parts.context).widths[:batch_tokens]
    row_lengths = row_lengths[: batch_tokens // int(row_lengths[0].sum()) + 1]
    batch = row_lengths[by_size(row_lengths, batch_tokens)[0]]
    target_length = int(batch[:, 0].max())
    source_length = int(batch[:, 1:].max(initial=0))
    if stage.network == LENGTH and parts.recipe.task == "pairs":
        target_length = 1
    if isinstance(parts.networks[stage.network], PageUNet):
        target_length = parts.context + 2
    if parts.recipe.networks[stage.network].conditioning in (None, "classifier"):
        source_length = 0
    return BatchShape(len(batch), target_length, source_length)


def _estimate_activation_bytes(parts: Parts, stage: Stage, batch_shape: BatchShape, device: torch.device) -> int:
    """Autograd keeps about one input and one output of each linear layer, for each position."""
    network = parts.networks[stage.network]
    has_encoder = parts.recipe.networks[stage.network].conditioning == "cross"
    dtype = fast_dtype(device)
    target_length = batch_shape.target_length
    if parts.recipe.process.draft:
        target_length += int(stage.drafting * target_length)
    row_size = 0
    for name, weight in _iterate_linear_layers(network):
        if name.startswith("source_encoder.model."):  # it runs without gradients
            continue
        if not has_encoder:
            length = batch_shape.source_length + target_length
        elif SOURCE_LAYER_NAME.search(name):
            length = batch_shape.source_length
        else:
            length = target_length
        row_size += length * (weight.shape[0] + weight.shape[1])
    for block in network.modules():
        if isinstance(block, Block):
            row_size += _count_attention_values(block, batch_shape.target_length, device)
    if parts.recipe.training_for(stage).checkpointing and stage.network == DENOISER and isinstance(network, Network):
        # One block is recomputed at a time, and its gradients take as much again.
        row_size = 2 * row_size // max(2, len(network.blocks()))
    row_bytes = row_size * dtype.itemsize
    if stage.network == LENGTH:  # unlike a vocabulary's, its logits and log probabilities are not computed in chunks
        row_bytes += 2 * FLOAT32_BYTES * batch_shape.target_length * (parts.context + 2)
    return batch_shape.row_count * row_bytes


def _count_attention_values(block: Block, length: int, device: torch.device) -> int:
    """What attention keeps for one row beyond its inputs: scores if it is not fused, or else a causal mask."""
    if device.type == "cpu" and fast_dtype(device) == torch.bfloat16 and length <= SHORT_ROW:
        return block.heads * length**2
    return length**2 if block.config.attention == "causal" else 0
