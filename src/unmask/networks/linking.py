"""Tying each drafted token to the ones before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linker(nn.Module):
    """Masks that are predicted side by side do not know what is drawn for each other, so their tokens often clash.
    This one small layer corrects each mask's state in turn, as the heads of Hydra do (Ankner et al. 2024)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(3 * width, width, bias=False), nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, hidden: Tensor, token: Tensor, before: Tensor) -> Tensor:
        """Each is (..., width): a mask's state, the embedding of the token before it, and the state that gave that."""
        parts = torch.stack([hidden, token, before], -2)
        inner = self.up(F.layer_norm(parts, hidden.shape[-1:]).flatten(-2))
        linked: Tensor = hidden + self.down(F.relu(inner).square())
        return linked
