"""What every network offers to training and sampling."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.networks.config import TransformerConfig
from unmask.networks.memory import Memory
from unmask.networks.stream import Stream


class Network(nn.Module, ABC):
    """Returns hidden states, with the output head as a separate call, so that the vocabulary is paid for only
    at the positions that matter."""

    head: nn.Module
    """Maps (n, width) hidden states to (n, classes) logits."""

    shifted = False
    """Whether a token is predicted from the position before it. Then a row's first token is never predicted."""

    linked = False
    """Whether it has a `link`."""

    can_refresh = False
    """Whether a two-way pass may go through `advance`, and so keep its keys and values for later ones."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        """Map (rows, width) tokens, at (rows,) times, to the hidden states that predict the flat positions `at`."""

    def read(self, source: Canvas) -> Memory:
        """Do once whatever the passes over a target can share of the work on its source."""
        return Memory.of(source)

    def advance(self, stream: Stream, at: Tensor | None, memory: Memory | None) -> Tensor:
        """A pass in any pattern of attention, after what is in `memory`. It gives the hidden state of every column,
        or of the flat positions `at`. Recipes that need this refuse a network that lacks it."""
        raise NotImplementedError

    def link(self, hidden: Tensor, tokens: Tensor, before: Tensor) -> Tensor:
        """The states of drafting masks, once told the `tokens` in front of them and the states that gave those."""
        raise NotImplementedError

    def prepare_to_sample(self, mask: int) -> None:
        """Find any shortcuts, once its training is over."""

    def thinned(self, tokens: Tensor) -> Tensor:
        """The tokens as training shows them."""
        return tokens

    def start_from_counts(self, counts: Tensor) -> None:
        """Take what an untrained network can use of how often each token occurs."""

    @torch.no_grad()
    def start_from_network(self, other: nn.Module) -> None:
        """Take every weight that the other has. A source may need new layers, and a longer table of positions."""
        own = self.state_dict()
        for name, weight in other.state_dict().items():
            if name in own and weight.dim():
                shared = min(len(weight), len(own[name]))
                own[name][:shared] = weight[:shared]

    def blocks(self) -> list[nn.Module]:
        """The repeated layers."""
        return []

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


class VectorNetwork(Network):
    """One that also reads noisy vectors."""

    config: TransformerConfig

    @abstractmethod
    def denoise(
        self, features: Tensor, present: Tensor, at: Tensor, memory: Memory | None, source: Tensor | None = None
    ) -> Tensor:
        """The hidden states at the flat positions `at`, for (rows, width, channels) `features` whose last is √ᾱ.
        A `source`, as features, goes before the target in its row."""
