"""An autoencoder that holds a sentence in one vector, and writes it out through a frozen GPT-2 (Liu et al. 2022)."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.networks.base import Network
from unmask.networks.config import TransformerConfig
from unmask.networks.layers import Block, Sight
from unmask.networks.memory import Memory
from unmask.networks.perceptrons import Perceptron, ProjectedEmbedding
from unmask.networks.pretrained.decoders import Decoder
from unmask.networks.stream import Stream, neighbours
from unmask.networks.transformer import Transformer

SPREAD = 3
# The fitted Gaussian begins as the standard one, with the weight of this many sentences, and remembers this many.
PRIOR_SENTENCES, REMEMBERED_SENTENCES = 32, 20_000


def doubt_at(nats: Tensor, size: int) -> Tensor:
    """The deviation of the noise under which a latent of unit variance can hold so many nats."""
    return (-nats / size).exp()


def with_doubt(latents: Tensor, doubt: Tensor) -> Tensor:
    """What the decoder is given: a latent, and the (rows, 1) deviation of the noise that it should take it to hold."""
    return torch.cat([latents * (1 - doubt), latents * doubt, 4 * doubt], -1)


def _waves(positions: int, channels: int) -> Tensor:
    """Gates that start alike at all positions for some channels, and tell neighbours apart for others."""
    pace = torch.linspace(-1, 2, channels).clamp(min=0)
    return 2**0.5 * (torch.arange(positions)[:, None] * pace + 2 * torch.pi * torch.rand(channels)).cos()


class SentenceAutoencoder(Transformer):
    """The encoder, and the decoder's bottom layers. Its `head` leads to the pretrained model's embeddings.

    Each position has gates of its own on the way into the latent and out of it, so word order is kept from the start.
    """

    def __init__(self, config: TransformerConfig, table: Callable[[], Tensor], positions: int, mask: int, size: int):
        super().__init__(config, 0, table().shape[1], positions, mask)
        width, both_ways = self.head.in_features, config.model_copy(update={"attention": "full"})
        self.embedding = ProjectedEmbedding(table, width)  # type: ignore[assignment]
        self.encoder = nn.ModuleList(Block(both_ways, width) for _ in range(config.encoder_layers or 1))
        self.gather, self.posterior_head = nn.Linear(width, SPREAD * width), nn.Linear(SPREAD * width, 2 * size)
        self.spread, self.enter = nn.Linear(2 * size + 1, SPREAD * width), nn.Linear(SPREAD * width, width)
        self.gates = nn.Parameter(_waves(positions, SPREAD * width).repeat(2, 1, 1))
        self.latent_size = size
        self.token_bias = nn.Parameter(torch.zeros(len(table())))

    @torch.no_grad()
    def start_from_counts(self, counts: Tensor) -> None:
        self.token_bias.fill_(-30)[: len(counts)] = ((counts + 0.01) / counts.sum()).log()

    def posterior(self, texts: Canvas) -> tuple[Tensor, Tensor]:
        """The mean and the log variance of each row's latent."""
        places = torch.arange(texts.tokens.shape[1], device=texts.tokens.device)
        x = self._embed(texts.tokens, places, *neighbours(texts.tokens, texts.present, self.mask))
        for block in self.encoder:
            x, _ = block(x, Sight(texts.present[:, None, None], self.turns[places, None, None]))
        gated = self.gather(self.final_norm(x)) * self.gates[0, : len(places)] * texts.present[..., None]
        mean, log_variance = self.posterior_head(gated.sum(1) / texts.present.sum(-1, True).sqrt()).float().chunk(2, -1)
        return mean, (log_variance - 2).clamp(-12, 2)

    def advance(self, stream: Stream, at: Tensor | None, memory: Memory | None) -> Tensor:
        assert memory and memory.states is not None, "it writes from a latent"
        places = stream.positions.clamp(max=len(self.turns) - 1)
        told = self.enter(self.spread(memory.states)[:, None] * F.embedding(places, self.gates[1]))
        return self._hidden(
            self._embed(stream.tokens, places, stream.left, None) + told, stream.sees, places, at, memory
        )


class Bridge(nn.Module):
    """What joins a finished autoencoder to the pretrained layers, and a Gaussian that is fitted to its latents."""

    moments: Tensor
    """The mean of x xᵀ, where x is a latent with a 1 before it."""
    sentences: Tensor

    def __init__(self, width: int, channels: int, size: int, config: TransformerConfig) -> None:
        super().__init__()
        self.below, self.above = Perceptron(width, channels, config), Perceptron(width + channels, channels, config)
        self.register_buffer("moments", torch.eye(size + 1))
        self.register_buffer("sentences", torch.tensor(float(PRIOR_SENTENCES)))

    @torch.no_grad()
    def observe(self, latents: Tensor) -> None:
        with torch.autocast(latents.device.type, enabled=False):
            x = F.pad(latents, (1, 0), value=1)
            self.moments.lerp_(x.T @ x / len(x), len(x) / self.sentences.add_(len(x)))
        self.sentences.clamp_(max=REMEMBERED_SENTENCES)

    def drawn(self, noise: Tensor) -> Tensor:
        """Latents from standard noise. It is a stand-in for the paper's linear GAN, whose best fit it is."""
        root: Tensor = torch.linalg.cholesky(self.moments)
        return F.pad(noise, (1, 0), value=1) @ root[1:].T


class SentenceDecoder(Network):
    """The bottom layers read the latent, and their states are added to the pretrained layers' input and output.

    Without a `bridge` they work alone, which trains many times as fast.
    """

    shifted = True
    head: nn.Linear

    def __init__(self, bottom: SentenceAutoencoder, pretrained: Decoder, bridge: Bridge | None) -> None:
        super().__init__()
        self.bottom, self.pretrained, self.bridge = bottom, pretrained, bridge
        self.head = nn.Linear(1, 1)
        self.head.weight, self.head.bias = pretrained.head.get_parameter("weight"), bottom.token_bias

    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        raise NotImplementedError("it writes left to right only")

    def advance(self, stream: Stream, at: Tensor | None, memory: Memory | None) -> Tensor:
        if not self.bridge:
            alone: Tensor = self.bottom.head(self.bottom.advance(stream, at, memory))
            return alone
        assert memory, "it writes from a latent"
        layers = len(self.bottom.layers)
        lower, upper = replace(memory, past=memory.past[:layers]), replace(memory, past=memory.past[layers:])
        bottom_states = self.bottom.advance(stream, None, lower)
        embedding_offsets = 0.1 * self.bridge.below(bottom_states)  # pretrained embeddings are about this large
        states = self.pretrained.advance(stream, None, upper, embedding_offsets)
        memory.past = lower.past + upper.past
        # GPT-2's last states have a few huge entries.
        hidden: Tensor = self.bottom.head(bottom_states) + 0.1 * self.bridge.above(
            torch.cat([bottom_states, states.asinh()], -1)
        )
        return hidden if at is None else hidden.flatten(0, 1).index_select(0, at)
