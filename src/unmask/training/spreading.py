"""Spreading a step over a team. Under DDP each process holds the whole network. Under FSDP each holds a slice of
its layers, and of their gradients and optimiser state, and only the embeddings, last layer and head are whole."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unmask.errors import UnmaskError
from unmask.networks.base import Network
from unmask.networks.pretrained.decoders import EncoderDecoder
from unmask.objectives.base import Objective
from unmask.recipes.schema import Recipe
from unmask.training.team import Team


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import
    return bool(module) and isinstance(tensor, module.DTensor)  # type: ignore[union-attr]


def whole(tensor: Any) -> Tensor:
    """Every process must ask for the same tensors in the same order."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def gathered(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """The sharded ones, whole, on the leader's host."""
    wholes = ((name, whole(tensor)) for name, tensor in tensors.items() if is_sharded(tensor))
    return {name: tensor.cpu() for name, tensor in wholes if team.leads}


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    if not (is_sharded(other) and tensor.shape == other.shape):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)


def check_shardable(recipe: Recipe, network: Network, team: Team) -> None:
    """The processes must all make the same passes."""
    if team.size == 1:
        raise UnmaskError("--fsdp spreads a model over several processes. Start it with torchrun or accelerate launch.")
    if not recipe.pretrained or isinstance(network, EncoderDecoder):
        raise UnmaskError("--fsdp is for training --from a masked language model or a decoder.")
    if recipe.process.kind != "masked" or any(stage.taught or stage.distilled for stage in recipe.stages):
        raise UnmaskError("--fsdp is for masked or left-to-right training, on the real texts.")
    if recipe.training.lora or recipe.training.optimizer != "adamw" or recipe.training.compile:
        raise UnmaskError("--fsdp trains every weight with AdamW, so it goes with neither --lora, Muon nor compiling.")


def shard(network: Network, team: Team) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not any(map(is_sharded, network.parameters())):
        mesh = init_device_mesh(team.device.type, (team.size,))
        # A source's pass ends inside the last layer, where FSDP would not see the gradients arrive.
        for block in network.blocks()[:-1]:
            fully_shard(block, mesh=mesh, reshard_after_forward=True)


def replicated(objective: Objective, team: Team) -> nn.Module:
    """The objective, with gradients that are averaged over the team."""
    if team.size == 1:
        return objective
    if sharded := [name for name, weight in objective.named_parameters(remove_duplicate=False) if is_sharded(weight)]:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(objective, sharded)
        for part in objective.modules():
            if isinstance(part, Objective):
                part.agreed = lambda outcome: team.led(lambda: outcome)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older PyTorch has only this keyword
        # Which weights a step uses can depend on its random choices.
        return DistributedDataParallel(objective, broadcast_buffers=False, find_unused_parameters=True)


def gradients_kept_local(objective: nn.Module, wanted: bool) -> AbstractContextManager[object]:
    return objective.no_sync() if wanted and isinstance(objective, DistributedDataParallel) else nullcontext()


def clip_gradients(weights: Iterable[nn.Parameter], limit: float) -> None:
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    kinds = [own for flag in (False, True) if (own := [one for one in gradients if is_sharded(one) == flag])]
    norms = [whole(nn.utils.get_total_norm(own)) for own in kinds]
    for own in kinds:
        scale = (limit / (torch.stack(norms).norm() + 1e-6)).clamp(max=1)
        torch._foreach_mul_([one.to_local() if is_sharded(one) else one for one in own], scale)  # type: ignore[attr-defined]
