"""The denoiser of a frozen encoder's states (Lovelace et al. 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from unmask.data.canvas import Canvas, flat_positions
from unmask.networks.config import TransformerConfig
from unmask.networks.memory import KeyValues, Memory
from unmask.networks.perceptrons import ProjectedEmbedding
from unmask.networks.vectors import VectorTransformer


class StateDenoiser(VectorTransformer):
    """A label or source, and its own earlier estimate, both enter by cross-attention."""

    def __init__(self, config: TransformerConfig, table: Callable[[], Tensor], positions: int, mask: int, size: int):
        super().__init__(config.model_copy(update={"conditioning": "cross"}), 0, size, positions, mask, size)
        width = self.head.in_features
        self.embedding = ProjectedEmbedding(table, width)  # type: ignore[assignment]
        # A latent may be wider than the network, so what is already clear in it goes straight through a gate.
        self.gate_head = nn.Linear(width, size)
        nn.init.zeros_(self.gate_head.weight)
        self.recall, self.no_estimate = nn.Linear(size, width), nn.Parameter(torch.randn(1, 1, width))

    def start_from_counts(self, counts: Tensor) -> None:
        """It predicts no tokens."""

    def predict(
        self, noisy: Tensor, signal: Tensor, present: Tensor, earlier: Tensor | None, memory: Memory | None
    ) -> Tensor:
        """The clean latents. They, `noisy`, `signal` and `earlier` are for the `present` positions alone, in order."""
        at = flat_positions(present)

        def laid(vectors: Tensor) -> Tensor:
            return (
                vectors.new_zeros(present.numel(), vectors.shape[1]).index_copy(0, at, vectors).view(*present.shape, -1)
            )

        if earlier is None:
            recalled, visible = self.no_estimate.expand(len(present), -1, -1), present[:, :1]
        else:
            recalled, visible = laid(self.recall(earlier)), present
        turns = self.turns[: recalled.shape[1], None, None]
        keys = [block.cross.read(recalled, turns) for block in self._blocks if block.cross]
        if memory and memory.source:
            visible = torch.cat([visible, memory.source.present], -1)
            keys = [
                KeyValues(torch.cat([own.keys, read.keys], 2), torch.cat([own.values, read.values], 2))
                for own, read in zip(keys, memory.encoded, strict=True)
            ]
        both = Memory(present[:, :0], source=Canvas(visible.long(), visible, visible), encoded=keys)
        hidden = self.denoise(laid(torch.cat([noisy * signal, signal], -1)), present, at, both)
        clean: Tensor = self.head(hidden).float() + self.gate_head(hidden) * signal * noisy
        return clean
