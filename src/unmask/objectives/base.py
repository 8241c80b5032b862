"""What a stage of training minimises. The loop knows an objective only through `Objective`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from unmask.data.canvas import Canvas, sent
from unmask.networks.base import Network
from unmask.networks.cross_entropy import Sample, token_losses, weighted_loss
from unmask.networks.memory import Memory


class Objective(nn.Module, ABC):
    """Batches arrive on the host and noise is drawn there: a seed means the same on any device, and choosing the
    positions to score never waits for it."""

    condition_dropout = 0.0
    """The share of rows that are trained without their source or label, which guidance needs."""
    gives_nats = True
    """Whether the held-out figure is a likelihood, or a bound on one. Otherwise it is the loss."""
    agreed: Callable[[bool], bool] = bool
    """What a coin's toss comes to, where several processes must take the same path."""

    @abstractmethod
    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        """The training loss."""

    @abstractmethod
    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        """Nats in all, and the number of things they are for."""

    def statistics(self) -> dict[str, Tensor]:
        """What it learns besides the networks' weights, which a resumed run needs."""
        return {}

    def constants(self) -> dict[str, Tensor]:
        """What it keeps from the start of the run, which a resumed run needs too."""
        return {}

    def fault(self) -> str | None:
        """What has gone wrong that the loss does not show, if anything."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def send(self, tensor: Tensor) -> Tensor:
        return sent(tensor, self.device)

    def happens(self, chance: float, generator: torch.Generator) -> bool:
        return self.agreed(bool(torch.rand((), generator=generator) < chance))

    def with_conditions_dropped(self, batch: Canvas, generator: torch.Generator) -> Canvas:
        if not (batch.source and self.training):
            return batch
        dropped = torch.rand(len(batch.tokens), generator=generator) < self.condition_dropout
        return replace(batch, source=batch.source.emptied(dropped))


class Loss(Objective):
    """An objective that is measured on held-out text just as it is trained."""

    gives_nats = False

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        return float(self(batch, generator)) * int(batch.free.sum()), int(batch.free.sum())


class TokenPrediction(Objective):
    """A loss on the network's predictions of tokens. With `chances`, training samples the vocabulary by them."""

    def __init__(self, network: Network, chances: Tensor | None = None) -> None:
        super().__init__()
        self.network, self.chances = network, chances

    def sample(self, targets: Tensor, generator: torch.Generator) -> Sample | None:
        if self.chances is None or not isinstance(self.network.head, nn.Linear):
            return None
        return Sample.around(targets, self.chances, torch.rand(len(self.chances), generator=generator))

    def mean_loss(self, hidden: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
        """The mean cross-entropy of `targets`, which are on the host; zero over none."""
        weights = torch.ones(len(targets)) / max(1, len(targets))
        return weighted_loss(self.network.head, hidden, targets, weights, self.sample(targets, generator))[0]

    def read(self, batch: Canvas) -> Memory | None:
        return self.network.read(batch.source.to(self.device)) if batch.source else None

    def row_nats(self, hidden: Tensor, batch: Canvas, scored: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each row's summed cross-entropy, where `hidden` predicts the flagged tokens."""
        losses = token_losses(self.network.head, hidden, batch.tokens[scored].to(self.device)).cpu().double()
        return by_row(losses if weights is None else losses * weights[scored], scored)


def by_row(values: Tensor, flags: Tensor) -> Tensor:
    """Add up, in each row, the values that belong to its flagged positions."""
    return values.new_zeros(len(flags)).index_add(0, flags.nonzero()[:, 0], values)
