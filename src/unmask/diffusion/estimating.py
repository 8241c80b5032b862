"""Asking a network what a batch of noisy vectors was before the noise. Training, scoring and sampling all do it so."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas, flat_positions
from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.diffusion.spaces import Frozen, ReadOut, closeness
from unmask.networks.base import VectorNetwork
from unmask.networks.cross_entropy import Sample, chunk_rows
from unmask.networks.memory import Memory

# Added to the noise's variance in a mixture's likelihood, which keeps its logits within the precision of bf16.
LEAST_TRUSTED = 0.01


def channels(process: GaussianProcess) -> int:
    return process.space.channels * (1 + _needs_noise(process) + (process.method.self_conditioning != "none"))


def _needs_noise(process: GaussianProcess) -> bool:
    """Whether the target holds the noise, so that the network must see the noisy vectors as they are."""
    return process.method.prediction not in ("clean", "tokens") and process.method.head != "skip"


@dataclass(frozen=True)
class Estimator:
    """For one canvas, on the network's device. Vectors and levels are those of its free positions alone, in order."""

    network: VectorNetwork
    process: GaussianProcess
    canvas: Canvas
    table: Tensor
    hidden_tokens: Tensor | None = None
    """Given positions that are shown as zeros."""

    @cached_property
    def at(self) -> Tensor:
        return flat_positions(self.canvas.free)

    def _features(self, shown: Tensor, noisy: Tensor, signal: Tensor, earlier: Tensor | None = None) -> Tensor:
        parts = [shown, *[noisy] * _needs_noise(self.process)]
        if self.process.method.self_conditioning != "none":
            parts.append(torch.zeros_like(noisy) if earlier is None else earlier)
        return torch.cat([*parts, signal], -1)

    def _clean_features(self, tokens: Tensor, hidden: Tensor | None = None) -> Tensor:
        clean = F.embedding(tokens, self.table)
        clean = clean if hidden is None else clean * ~hidden[..., None]
        return self._features(clean, clean, torch.ones_like(clean[..., :1]))

    @cached_property
    def _given(self) -> Tensor:
        return self._clean_features(self.canvas.tokens, self.hidden_tokens)

    def features(self, noisy: Tensor, level: Level, earlier: Tensor | None = None) -> Tensor:
        """(rows, width, channels + 1), with the given tokens clean."""
        own = self._features(self.process.space.shown(noisy, level.signal, self.table), noisy, level.signal, earlier)
        return self._given.flatten(0, 1).index_copy(0, self.at, own).view_as(self._given)

    def hidden(self, noisy: Tensor, level: Level, earlier: Tensor | None, memory: Memory | None) -> Tensor:
        conditioning = self.network.config.conditioning
        source = memory.source if memory and conditioning == "joint" else None
        return self.network.denoise(
            self.features(noisy, level, earlier),
            self.canvas.present,
            self.at,
            None if conditioning == "classifier" else memory,
            self._clean_features(source.tokens) if source else None,
        )

    def queries(self, hidden: Tensor, noisy: Tensor, level: Level) -> Tensor:
        """What `keys` map to logits."""
        if self.process.method.head != "mixture":
            return hidden
        signal, noise = self.process.in_training(level)
        weight = signal / (noise.square() + (self.process.method.jitter * signal).square() + LEAST_TRUSTED)
        return torch.cat([hidden, weight * noisy, weight * signal], -1)

    @cached_property
    def keys(self) -> ReadOut:
        """The head, and for a mixture also log N(x_t; √ᾱ · row, 1 - ᾱ), but for what is the same for all rows."""
        head, size = self.network.head, len(self.table)  # a pretrained head may have spare classes
        assert isinstance(head, nn.Linear), "other heads are refused"
        if self.process.method.head != "mixture":
            return ReadOut(head.weight[:size], head.bias[:size])
        near = closeness(self.table)
        return ReadOut(torch.cat([head.weight, near.weight, near.bias[:, None]], -1), head.bias)

    def clean(self, hidden: Tensor, noisy: Tensor, level: Level, sample: Sample | None = None) -> Tensor:
        """The estimate of x_0. Under a `sample`, a mixture is of those tokens alone."""
        if not self.process.method.gives_logits:
            return self.process.clean_from(self.network.head(hidden), noisy, level, self.table)
        keys = sample.of(*self.keys) if sample else self.keys
        table = self.table[sample.kept.to(hidden.device)] if sample else self.table
        chunks = self.queries(hidden, noisy, level).split(chunk_rows(hidden, len(table)))
        return torch.cat(
            [self.process.space.mean_vectors(F.linear(part, *keys).softmax(-1), table) for part in chunks]
        ).float()

    def reading(self, hidden: Tensor, noisy: Tensor, level: Level) -> tuple[Tensor, ReadOut]:
        """Vectors, and the map from them to the logits of the tokens that the network points to."""
        method = self.process.method
        has_own_read_out = isinstance(self.process.space, Frozen) and method.rounding and not method.anchor
        if method.gives_logits and not has_own_read_out:
            return self.queries(hidden, noisy, level), self.keys
        return self.clean(hidden, noisy, level), self.process.space.read_out(self.table)
