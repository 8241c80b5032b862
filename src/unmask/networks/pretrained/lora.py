"""Low-rank adapters, through peft. They exist only while a model trains: what is saved has them merged in."""

from typing import Any

import torch
from torch import Tensor

from unmask.errors import from_extra

BASE = ".base_layer."


def add_adapters(model: Any, rank: int) -> None:
    """Freeze the model, and give each linear layer but the head an adapter."""
    peft = from_extra("peft", "lora", "LoRA")
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(config, model)


@torch.no_grad()
def merged_weights(model: Any) -> dict[str, Tensor]:
    """The weights under their stock names. The model itself is not changed."""
    weights = {name.replace(BASE, "."): value for name, value in model.state_dict().items() if ".lora_" not in name}
    for name, module in model.named_modules():
        if hasattr(module, "get_delta_weight"):
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + module.get_delta_weight("default")
    return weights
