"""Learning to hold a sentence in one latent, and to tell its attributes from that."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.networks.memory import Memory
from unmask.networks.perceptrons import Operators
from unmask.networks.sentences import SentenceAutoencoder, SentenceDecoder, doubt_at, with_doubt
from unmask.objectives.base import Loss
from unmask.objectives.next_token import NextToken

# This share of latents gets more noise, and the decoder is told how much. It so learns to write a sound sentence from
# a latent that is no sentence's own, as most of those from the prior are.
DOUBTED_SHARE, FEWEST_NATS, MOST_NATS = 0.4, 8, 128


def _drawn(mean: Tensor, log_variance: Tensor, generator: torch.Generator) -> Tensor:
    return mean + (log_variance / 2).exp() * torch.randn(mean.shape, generator=generator).to(mean.device)


class Autoencoding(Loss):
    """The cross-entropy of a text given its latent, plus a weight on the latent's divergence, for each token."""

    def __init__(self, decoder: SentenceDecoder, next_token: NextToken, divergence: float) -> None:
        super().__init__()
        self.decoder, self.next_token, self.divergence = decoder, next_token, divergence

    def statistics(self) -> dict[str, Tensor]:
        return dict(self.decoder.bridge.named_buffers()) if self.decoder.bridge else {}

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        texts = replace(batch, source=None).to(self.device)
        mean, log_variance = self.decoder.bottom.posterior(texts)
        latents = _drawn(mean, log_variance, generator)
        if self.decoder.bridge and self.training:
            self.decoder.bridge.observe(latents)
        chosen, size = torch.rand(2, len(latents), 1, generator=generator).to(self.device)
        doubt = (chosen < DOUBTED_SHARE) * doubt_at(FEWEST_NATS * (MOST_NATS / FEWEST_NATS) ** size, latents.shape[1])
        latents = _drawn(latents * (1 - doubt**2).sqrt(), 2 * doubt.log(), generator)
        memory = Memory(texts.present[:, :0], states=with_doubt(latents, doubt))
        hidden, targets = self.next_token.predictions(batch, memory)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return self.next_token.mean_loss(hidden, targets, generator) + self.divergence * divergence / len(targets)


class TellingAttributes(Loss):
    def __init__(
        self, operators: Operators, autoencoder: SentenceAutoencoder, codes: Callable[[Canvas], Tensor]
    ) -> None:
        super().__init__()
        self.operators, self.posterior, self.codes = operators, autoencoder.posterior, codes

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        assert batch.source, "there are labels"
        with torch.no_grad():
            latents = _drawn(*self.posterior(batch.to(self.device)), generator)
        log_probs: Tensor = self.operators(latents, self.codes(batch.source).to(self.device))
        return -log_probs.mean()
