"""Small networks that work on one vector at a time."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.networks.config import TransformerConfig


class Perceptron(nn.Module):
    """Hidden layers of the `config`'s size, and a straight path beside them. It starts out giving zeros."""

    def __init__(self, inputs: int, outputs: int, config: TransformerConfig) -> None:
        super().__init__()
        assert config.width and config.layers, "only a denoiser is sized automatically"
        sizes = [inputs] + [config.width] * (config.layers - 1)
        self.hidden = nn.Sequential(*(part for size in sizes for part in (nn.Linear(size, config.width), nn.GELU())))
        self.head = nn.Linear(inputs + config.width, outputs)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.hidden(x)
        output: Tensor = self.head(torch.cat([x.type_as(hidden), hidden], -1))
        return output.float()


class Operators(nn.Module):
    """A classifier of a sentence's latent for each attribute, which has so many values (Liu et al. 2022)."""

    def __init__(self, size: int, values: Sequence[int], config: TransformerConfig) -> None:
        super().__init__()
        self._classifiers = [Perceptron(size, count, config) for count in values]
        self.classifiers = nn.ModuleList(self._classifiers)

    def forward(self, latents: Tensor, codes: Tensor, softening: float = 1) -> Tensor:
        """Σ log p(value | latent) for each row, over its (rows, attributes) `codes` that are not -1."""
        nats = [
            F.cross_entropy(classifier(latents) / softening, own, ignore_index=-1, reduction="none")
            for classifier, own in zip(self._classifiers, codes.T, strict=True)
        ]
        return -softening * torch.stack(nats).sum(0)


class ProjectedEmbedding(nn.Module):
    """A pretrained model's embeddings, narrowed. A table of our own, as long as its, would take a third of a step."""

    def __init__(self, table: Callable[[], Tensor], width: int) -> None:
        super().__init__()
        self.table, self.narrow = table, nn.Linear(table().shape[1], width, bias=False)
        self.register_buffer("middle", table().detach().mean(0), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        distinct, places = tokens.unique(return_inverse=True)
        vectors = self.table()[distinct] - self.get_buffer("middle")
        return F.embedding(places, self.narrow(F.layer_norm(vectors, vectors.shape[-1:])).float())
