"""The transformer with noisy vectors in place of tokens: as a denoiser, and as a classifier that steers one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.networks.base import VectorNetwork
from unmask.networks.config import TransformerConfig
from unmask.networks.memory import Memory, joined_vectors
from unmask.networks.transformer import TIME_WAVES, Transformer, time_waves

ENTRY_EXPANSION = 4


class Entry(nn.Module):
    """From a position's few channels, and its √ᾱ, to a hidden state. Each position is handed its neighbours too."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(channels + TIME_WAVES, ENTRY_EXPANSION * width)
        self.down = nn.Linear(ENTRY_EXPANSION * width, width, bias=False)
        self.direct = nn.Linear(channels + TIME_WAVES, width, bias=False)
        self.neighbour_gates = nn.Parameter(0.5 * torch.randn(2, width))

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        """The last of the `features` is √ᾱ."""
        features = torch.cat([features[..., :-1], time_waves(features[..., -1:]) / 2], -1)
        x = (self.direct(features) + self.down(F.relu(self.up(features)).square())).float() * present[..., None]
        padded, (left, right) = F.pad(x, (0, 0, 1, 1)), self.neighbour_gates
        return F.layer_norm(x.addcmul(padded[:, :-2], left).addcmul(padded[:, 2:], right), x.shape[-1:])


class VectorTransformer(Transformer, VectorNetwork):
    def __init__(
        self, config: TransformerConfig, vocabulary: int, classes: int, positions: int, mask: int, channels: int
    ) -> None:
        super().__init__(config, vocabulary, classes, positions, mask)
        self.entry = Entry(channels, self.head.in_features)

    def start_from_counts(self, counts: Tensor) -> None:
        if self.head.out_features == len(counts):
            super().start_from_counts(counts)

    def denoise(
        self, features: Tensor, present: Tensor, at: Tensor, memory: Memory | None, source: Tensor | None = None
    ) -> Tensor:
        x = self.entry(features, present)
        if source is not None and memory and memory.source:
            read = self.entry(source, memory.source.present) + self.embedding_norm(self.embedding(memory.source.tokens))
            (x, present, at), memory = joined_vectors(read, memory.source.present, x, present, at), None
        places = torch.arange(present.shape[1], device=present.device).clamp(max=len(self.turns) - 1)
        return self._hidden(self._placed(x, places), present[:, None], places, at, memory)

    def read_vectors(self, features: Tensor, present: Tensor) -> Memory:
        """Take the vectors as a source, for the tokens that the network then predicts."""
        places = torch.arange(present.shape[1], device=present.device)
        x = self._placed(self.entry(features, present), places)
        return self.encode(x, Canvas(present.long(), present, present))

    def _placed(self, x: Tensor, places: Tensor) -> Tensor:
        placed: Tensor = x + self.position_embedding(places) if self.config.positions == "learned" else x
        return placed
