"""The state that `--resume` needs, in one safetensors file."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from unmask.errors import UnmaskError
from unmask.networks.pretrained.lora import BASE
from unmask.objectives.base import Objective
from unmask.serialization.model_directory import reading
from unmask.serialization.transaction import resolve_file
from unmask.training.budget import RunState
from unmask.training.spreading import sharded_like

CHECKPOINT = "checkpoint.safetensors"


def _changing(network: nn.Module, objective: Objective) -> dict[str, Tensor]:
    """What training changes; the rest is in the model's own files. Those have any adapters merged in, so the weights
    beneath the adapters count too."""
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad or BASE in name}
    tensors = {f"weight/{name}": weight.data for name, weight in weights.items()}
    return tensors | {
        f"objective/{name}": value for name, value in (objective.statistics() | objective.constants()).items()
    }


def checkpoint_tensors(
    network: nn.Module, objective: Objective, optimizers: list[torch.optim.Optimizer]
) -> dict[str, Tensor]:
    tensors = _changing(network, objective)
    for number, optimizer in enumerate(optimizers):
        for index, values in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{number}/{index}/{name}": value for name, value in values.items()}
    return tensors


def write_checkpoint(staging_directory: Path, state: RunState, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, staging_directory / CHECKPOINT, {"state": state.model_dump_json()})


def read_state(directory: Path) -> RunState:
    if not resolve_file(directory, CHECKPOINT).exists():
        raise UnmaskError(f"There is nothing to resume: {directory} has no {CHECKPOINT}.")
    with reading(resolve_file(directory, CHECKPOINT)) as file, safe_open(file, "pt") as saved:
        return RunState.model_validate_json(saved.metadata()["state"])


def restore(directory: Path, network: nn.Module, objective: Objective, optimizers: list[torch.optim.Optimizer]) -> None:
    with reading(resolve_file(directory, CHECKPOINT)) as file, safe_open(file, "pt") as saved:
        for name, tensor in _changing(network, objective).items():
            tensor.copy_(sharded_like(saved.get_tensor(name), tensor))
        for number, optimizer in enumerate(optimizers):
            values: dict[int, dict[str, Any]] = {}
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for key in saved.keys():  # noqa: SIM118 - not a dict
                if key.startswith(f"optimizer/{number}/"):
                    index, name = key.split("/")[2:]
                    values.setdefault(int(index), {})[name] = sharded_like(
                        saved.get_tensor(key).clone(), weights[int(index)]
                    )
            optimizer.load_state_dict({**optimizer.state_dict(), "state": values})
