"""Optimisers: Muon for the matrices inside a network, AdamW for everything else."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from unmask.networks.hardware import fast_dtype
from unmask.recipes.sections import TrainingConfig
from unmask.training.spreading import is_sharded

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of (n, rows, columns) matrices, rows ≤ columns, toward 1."""
    a, b, c = NEWTON_SCHULZ
    x: Tensor = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(fast_dtype(matrices.device))
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum (Jordan et al. 2024), scaled to the size of an AdamW update.

    PyTorch's own takes one matrix at a time and always in bf16, which on a CPU without it costs more than the rest
    of the step many times over.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in (weight for weight in weights if not self.state[weight]):
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            grads, momenta = [weight.grad for weight in weights], [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            alike = defaultdict(list)
            for weight, update in zip(weights, torch._foreach_lerp(grads, momenta, group["momentum"]), strict=True):
                matrix, update = weight.view(len(weight), -1), update.flatten(1)
                wide = (matrix.T, update.T) if matrix.shape[0] > matrix.shape[1] else (matrix, update)
                alike[wide[0].shape].append(wide)
            for (_, columns), pairs in alike.items():
                updates = orthogonalize(torch.stack([update for _, update in pairs]))
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.add_(update, alpha=-0.2 * columns**0.5 * group["lr"])


def make_optimizers(network: nn.Module, config: TrainingConfig) -> list[torch.optim.Optimizer]:
    """Each group keeps its full learning rate under "peak"."""
    rate = config.learning_rate
    assert rate, "the learning rate is resolved before training"
    embeddings = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
    inner = {
        id(module.weight)
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and not name.endswith("head")
    }
    tables: list[Tensor] = []
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for weight in network.parameters():
        if id(weight) in embeddings:
            weight.requires_grad_(config.embedding_rate_factor > 0)
        if weight.requires_grad:
            (tables if id(weight) in embeddings else matrices if id(weight) in inner else others).append(weight)
    plain = [
        {"params": tables, "peak": rate * config.embedding_rate_factor, "weight_decay": config.embedding_decay or 0},
        {"params": others, "peak": rate, "weight_decay": 0.0},
    ]
    decayed = [{"params": matrices, "peak": rate, "weight_decay": config.weight_decay}]
    # The fused kernel cannot take sharded and whole weights together.
    kernel: dict[str, Any] = {"foreach": False} if any(map(is_sharded, network.parameters())) else {"fused": True}
    if config.optimizer == "muon":
        return [
            Muon(decayed, {"momentum": config.momentum}),
            torch.optim.AdamW(plain, betas=(config.momentum, 0.99), fused=True),
        ]
    return [torch.optim.AdamW(plain + decayed, betas=(config.momentum, 0.99), **kernel)]
