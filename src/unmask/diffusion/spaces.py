"""Spaces turn tokens into the vectors that Gaussian noise is added to, and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The spacing of a table is measured around this many tokens, which stand for the training text.
PROBES = 128
USUAL_NATS = 6
# A token can be read once its squared distance from the next is this many times the noise's variance.
READABLE = 24
SIMPLEX_SCALE = 5


class ReadOut(NamedTuple):
    """A linear map from vectors to the logits of tokens."""

    weight: Tensor
    bias: Tensor


def on_sphere(vectors: Tensor) -> Tensor:
    """Rows of length √d, so that each entry is about as large as the noise's."""
    return F.normalize(vectors, dim=-1) * float(vectors.shape[-1] ** 0.5)


def layer_normed(vectors: Tensor) -> Tensor:
    return F.layer_norm(vectors, vectors.shape[-1:])


def closeness(table: Tensor) -> ReadOut:
    """-‖x - row‖²/2, but for a term that is the same for all rows."""
    return ReadOut(table, -table.square().sum(-1) / 2)


class Space(nn.Module, ABC):
    frequencies: Tensor
    """Of the tokens in the training text."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("frequencies", torch.full([vocabulary], 1 / vocabulary))

    def start_from_counts(self, counts: Tensor) -> None:
        self.frequencies.copy_((counts + 0.1) / (counts + 0.1).sum())

    @abstractmethod
    def table(self) -> Tensor:
        """(vocabulary, channels): what a network is shown for each clean token."""

    @property
    def channels(self) -> int:
        return self.width

    def vectors(self, tokens: Tensor, table: Tensor) -> Tensor:
        return F.embedding(tokens, table)

    def mean_vectors(self, probs: Tensor, table: Tensor) -> Tensor:
        return probs @ table

    def shown(self, noisy: Tensor, signal: Tensor, table: Tensor) -> Tensor:
        """What a network is shown for noisy vectors. Scaled by √ᾱ, they fade as they become noise."""
        return noisy * signal

    def likeness(self, vectors: Tensor, table: Tensor) -> Tensor:
        """Their `closeness` to each token."""
        return F.linear(vectors, *closeness(table))

    def readable_ratio(self) -> float:
        """The ratio of signal to noise at which a token can nearly always be told from its vector alone."""
        return READABLE / max(self.spacing(), 1e-6)

    def read_out(self, table: Tensor) -> ReadOut:
        return closeness(table)

    @torch.no_grad()
    def spacing(self) -> float:
        """The mean squared distance from a token of the training text to the nearest other token."""
        with torch.autocast(self.frequencies.device.type, enabled=False):
            table, quantiles = self.table(), (torch.arange(PROBES, device=self.frequencies.device) + 0.5) / PROBES
            probes = torch.searchsorted(self.frequencies.cumsum(0), quantiles).clamp(max=len(table) - 1)
            distances = torch.cdist(table[probes], table).scatter(-1, probes[:, None], torch.inf)
        return float(distances.amin(-1).square().mean())


class Learned(Space):
    """A table that is trained with the denoiser, and that reads tokens out as well."""

    def __init__(self, vocabulary: int, width: int, normalised: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__(vocabulary, width)
        self.embedding, self.normalised = nn.Embedding(vocabulary, width), normalised
        self.bias = nn.Parameter(torch.zeros(vocabulary))

    @torch.no_grad()
    def start_from_counts(self, counts: Tensor) -> None:
        """Rare tokens start far out. Near the middle, they would be the nearest to every estimate that is unsure."""
        super().start_from_counts(counts)
        if not self.normalised:
            lengths = ((1 - self.frequencies.log()) / USUAL_NATS).sqrt()
            self.embedding.weight.copy_(on_sphere(self.embedding.weight) * lengths[:, None])

    def table(self) -> Tensor:
        return self.normalised(self.embedding.weight) if self.normalised else self.embedding.weight

    def read_out(self, table: Tensor) -> ReadOut:
        return ReadOut(table, self.bias)


class Frozen(Space):
    """Vectors from elsewhere, on a sphere, and a read-out of its own that starts as a copy of them."""

    def __init__(self, origin: Callable[[], Tensor]) -> None:
        super().__init__(*origin().shape)
        self.origin, self.read_out_change = origin, nn.Parameter(torch.zeros(origin().shape))

    def table(self) -> Tensor:
        vectors = self.origin().detach().to(self.frequencies.device)
        return on_sphere(vectors - (vectors * self.frequencies[:, None]).sum(0))

    def read_out(self, table: Tensor) -> ReadOut:
        return ReadOut(table + self.read_out_change, table.new_zeros(len(table)))


class Bits(Space):
    """A token's number in binary, as ±1, lowest bit first. Signs that name no token are read as the nearest that do."""

    bits: Tensor

    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary, (vocabulary - 1).bit_length())
        bits = torch.arange(vocabulary)[:, None] >> torch.arange(self.width) & 1
        self.register_buffer("bits", 2.0 * bits - 1, persistent=False)

    def table(self) -> Tensor:
        return self.bits


class Pictures(Space):
    """Each token drawn on a line of its own. A text is the page that its lines make, blank after its end."""

    pixels: Tensor

    def __init__(self, pictures: Tensor) -> None:
        """They are (vocabulary, height, width)."""
        super().__init__(len(pictures), pictures[0].numel())
        self.shape = pictures.shape[1:]
        self.register_buffer("pixels", pictures.flatten(1), persistent=False)

    def table(self) -> Tensor:
        return self.pixels

    def coarse(self) -> "Pictures":
        return Pictures(F.avg_pool2d(self.pixels.unflatten(1, self.shape), 2))

    def enlarged(self, lines: Tensor) -> Tensor:
        return F.interpolate(lines.view(-1, 1, *self.shape), scale_factor=2, mode="bilinear").flatten(1)


class Simplex(Space):
    """Logits of +K at the token and -K elsewhere, with noise of K · ε (Han et al. 2022). Vectors here are in units of
    K. A network is shown the mean of its own `embeddings` under their softmax."""

    def __init__(self, vocabulary: int, channels: int, embeddings: Callable[[], Tensor]) -> None:
        super().__init__(vocabulary, vocabulary)
        self._channels, self.embeddings = channels, embeddings

    @property
    def channels(self) -> int:
        return self._channels

    def start_from_counts(self, counts: Tensor) -> None:
        """It keeps nothing, so that a pretrained model's folder holds only that model's weights."""

    def table(self) -> Tensor:
        return self.embeddings()[: self.width]

    def vectors(self, tokens: Tensor, table: Tensor) -> Tensor:
        return table.new_full((len(tokens), self.width), -1).scatter_(-1, tokens[:, None], 1)

    def mean_vectors(self, probs: Tensor, table: Tensor) -> Tensor:
        return 2 * probs - 1

    def shown(self, noisy: Tensor, signal: Tensor, table: Tensor) -> Tensor:
        # Without the floor most weights are subnormal numbers, which a CPU multiplies many times more slowly.
        return ((SIMPLEX_SCALE * noisy).softmax(-1).clamp_(min=1e-20) @ table).float()

    def likeness(self, vectors: Tensor, table: Tensor) -> Tensor:
        return 2 * vectors

    def spacing(self) -> float:
        return 8

    def readable_ratio(self) -> float:
        """Every other token is a nearest one."""
        return math.log(self.width)
