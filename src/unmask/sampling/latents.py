"""Writing through a latent: find one for each row, and have a decoder write it out from left to right."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, source_canvas
from unmask.diffusion.flow import flow
from unmask.diffusion.gaussian import GaussianNoise, Level
from unmask.diffusion.states import EncoderStates
from unmask.networks.memory import Memory
from unmask.networks.perceptrons import Operators
from unmask.networks.sentences import SentenceDecoder, doubt_at, with_doubt
from unmask.networks.states import StateDenoiser
from unmask.sampling import left_to_right
from unmask.sampling.lengths import LengthModel, draw_length
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import Condition, Frame, Row, Sampler
from unmask.sampling.slots import Slot
from unmask.sampling.solvers import fresh_noise, levels, solve

GREEDY = Sampling(temperature=0, draft=0)
# The decoder is told that a sentence's latent is so noisy as to hold this much.
DRAWN_NATS, EDITED_NATS = 12, 50
# The classifiers' logits are divided by this. As they are, they are sure long before the decoder changes a word.
SOFTENING = 15
# A sentence's own latent holds on to its words, so it is pushed harder.
EDITING_WEIGHT = 4


def _ending_by(row: Row, last: int) -> Row:
    return replace(row, slots=[Slot.END if place == last else slot for place, slot in enumerate(row.slots)])


@dataclass(kw_only=True)
class LatentSampler(Sampler, ABC):
    """Its `network` is the decoder."""

    strength: float = 1.0
    """The time from which a row's `original` sets out."""
    usual_strength: ClassVar[float] = 1.0

    def setting_out_from(self, strength: float | None) -> Self:
        return replace(self, strength=self.usual_strength if strength is None else strength)

    @abstractmethod
    def latents(self, rows: Sequence[Row], options: Sampling) -> tuple[Memory, int]:
        """What the decoder is to write from, and how many passes that took."""

    def frames(self, rows: Sequence[Row], options: Sampling, watched: bool) -> Iterator[Frame]:
        with torch.no_grad():
            memory, passes = self.latents(rows, options)
        if memory.source:  # a decoder that has lost its place would go on to the end of the context
            sizes = memory.source.present.sum(-1).tolist()
            rows = [_ending_by(row, size + size // 4) for row, size in zip(rows, sizes, strict=True)]
        for frame in left_to_right.frames(self, rows, GREEDY, Condition([memory])):
            yield replace(frame, calls=frame.calls + passes)

    def originals(self, rows: Sequence[Row]) -> Canvas | None:
        canvas = source_canvas([row.original for row in rows], self.tokenizer.specials)
        return canvas and canvas.to(self.device)


@dataclass(kw_only=True)
class StateSampler(LatentSampler):
    """Diffusion over an encoder's states, at a length that is drawn first (Lovelace et al. 2022)."""

    process: GaussianNoise
    denoiser: StateDenoiser
    space: EncoderStates
    lengths: LengthModel | None
    usual_strength = 0.5
    repeat_nats = 4.0  # the paper forbids repeats, and so could not copy a text that has one

    def _sizes(self, rows: Sequence[Row]) -> list[int]:
        """With the start and end tokens."""
        if rows[0].original is not None:
            return [len(row.original or ()) + 2 for row in rows]
        limits = [sum(map(bool, row.slots)) for row in rows]
        if not self.lengths:
            return [limit + 2 for limit in limits]
        odds = self.lengths.after([[]] * len(rows), [row.source for row in rows], self.tokenizer.specials)
        drawn = map(draw_length, odds, limits, [row.rng for row in rows])
        return [min(length, self.context) + 2 for length in drawn]

    def latents(self, rows: Sequence[Row], options: Sampling) -> tuple[Memory, int]:
        sizes, passes = self._sizes(rows), 0
        flags = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
        present, sources = self.send(flags), source_canvas([row.source for row in rows], self.tokenizer.specials)
        condition = replace(self, network=self.denoiser).read(sources, options.guidance)
        remembers = self.process.method.self_conditioning != "none"

        def estimate(noisy: Tensor, level: Level, earlier: Tensor | None) -> Tensor:
            earlier = earlier if remembers else None
            with self.precision():
                return condition.guided(lambda own: self.denoiser.predict(noisy, level.signal, present, earlier, own))

        level_at = levels(self.process, flags, self.device, self.strength)
        noise = fresh_noise([row.rng for row in rows], sizes, self.space.size, options.temperature, self.send)
        clean = None
        if originals := self.originals(rows):
            with self.precision():
                clean = self.space.encoded(originals)
        start = None if clean is None else level_at(1).mix(clean, noise())
        for clean in solve(estimate, level_at, noise, options, start=start) if self.strength else []:  # noqa: B007
            passes += 1
        assert clean is not None, "there is an original or a pass"
        with self.precision():
            return self.space.memory(clean, present), passes


@dataclass(kw_only=True)
class SentenceSampler(LatentSampler):
    """One vector for each sentence, which classifiers carry toward the attributes asked for (Liu et al. 2022)."""

    network: SentenceDecoder
    operators: Operators | None
    codes: Callable[[Canvas], Tensor]

    def latents(self, rows: Sequence[Row], options: Sampling) -> tuple[Memory, int]:
        bottom, bridge, operators = self.network.bottom, self.network.bridge, self.operators
        assert bridge, "only training goes without"
        rngs, size = [row.rng for row in rows], bottom.latent_size
        noise = fresh_noise(rngs, [1] * len(rows), size, options.temperature, self.send)()
        if originals := self.originals(rows):
            with self.precision():
                mean, log_variance = bottom.posterior(originals)
            latents = mean + self.strength * (log_variance / 2).exp() * noise
        else:
            latents = bridge.drawn(noise)
        labels = source_canvas([row.source for row in rows], self.tokenizer.specials)
        if operators and labels and labels.inner_lengths.any() and self.strength:
            codes, weight = self.send(self.codes(labels)), options.guidance * (EDITING_WEIGHT if originals else 1)
            latents = flow(latents, lambda z: weight * operators(z, codes, SOFTENING), self.strength)
        nats = torch.full_like(latents[:, :1], EDITED_NATS if originals else DRAWN_NATS)
        doubt = doubt_at(nats, size) * self.strength
        return Memory(latents[:, :0].bool(), states=with_doubt(latents, doubt)), 0
