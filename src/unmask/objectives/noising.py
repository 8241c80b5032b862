"""What the objectives that corrupt a text and recover it have in common."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.diffusion.times import Times, stratified_times
from unmask.networks.base import Network
from unmask.networks.cross_entropy import weighted_loss
from unmask.networks.guessing import guessed
from unmask.networks.memory import Memory
from unmask.objectives.base import TokenPrediction
from unmask.sampling.lengths import Room


@dataclass(frozen=True)
class Method:
    """The choices that a recipe's `process` section makes about the loss."""

    loss: str = "mean"
    cross_entropy: float = 0.0
    glancing: float = 0.0
    self_prompting: float = 0.0


PLAIN = Method()


class Noising(TokenPrediction):
    """With a `room`, rows are padded with end tokens, which are corrupted and recovered like any other."""

    def __init__(
        self,
        network: Network,
        times: Times | None = None,
        chances: Tensor | None = None,
        room: Room | None = None,
        method: Method = PLAIN,
    ) -> None:
        super().__init__(network, chances)
        self.times, self.room, self.method = times or Times(), room, method

    @abstractmethod
    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        """The training loss on a `padded` batch."""

    @abstractmethod
    def bound(self, batch: Canvas, quantile: Tensor, noise: Tensor) -> Tensor:
        """One unbiased draw, for each row of a `padded` batch, of the bound on -log p(free tokens | the others)."""

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        return self.loss(self.padded(self.with_conditions_dropped(batch, generator)), generator)

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        quantile, padded = stratified_times(len(batch.tokens), generator), self.padded(batch)
        nats = self.bound(padded, quantile, torch.rand(padded.free.shape, generator=generator))
        return float(nats.sum()), int(batch.free.sum())

    def statistics(self) -> dict[str, Tensor]:
        return dict(self.times.named_buffers())

    def padded(self, batch: Canvas) -> Canvas:
        if not self.room:
            return batch
        sources = batch.source.inner_lengths if batch.source else torch.zeros(len(batch.tokens))
        return batch.with_ends_free(self.room.end, self.room.after(sources))

    def hidden(self, batch: Canvas, noisy: Tensor, wanted: Tensor, time: Tensor, memory: Memory | None) -> Tensor:
        """The states that predict the `wanted` positions of the batch, when the network is shown `noisy`."""
        inputs = noisy, batch.present, flat_positions(wanted), time.float()
        hidden: Tensor = self.network(*map(self.send, inputs), memory)
        return hidden

    def guess(self, batch: Canvas, noisy: Tensor, wanted: Tensor, time: Tensor, memory: Memory | None) -> Tensor:
        """The `noisy` rows with the network's first choice at each `wanted` position."""
        tokens, present, wanted, time = map(self.send, (noisy, batch.present, wanted, time.float()))
        return guessed(self.network, tokens, present, wanted, time, memory).cpu()

    def weighted(
        self, batch: Canvas, hidden: Tensor, scored: Tensor, weights: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Σ weight · cross-entropy for each free token of the batch, and the `scored` positions' cross-entropies."""
        targets, shares = batch.tokens[scored], weights.expand_as(scored)[scored].float() / batch.free.sum().clamp(1)
        return weighted_loss(self.network.head, hidden, targets, shares, self.sample(targets, generator))
