"""Learning to tell that a blank should grow or shrink. A stand-in for DreamOn (Wu et al. 2025), which edits one mask
at a time while it writes; here all the masks of a blank give one verdict, before anything is written."""

from typing import Any

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, canvas_of
from unmask.data.tokenizer import Specials
from unmask.diffusion.masked import MaskedProcess
from unmask.networks.base import Network
from unmask.objectives.denoising import Denoising
from unmask.sampling.resizing import verdict_tokens

LONGEST_BLANK = 24
# A wrong size is up to SPREAD times too large or too small.
RIGHT_SHARE, SPREAD = 1 / 3, 2.5


class Resizing(Denoising):
    def __init__(self, network: Network, process: MaskedProcess, specials: Specials, share: float, **settings: Any):
        super().__init__(network, process, **settings)
        self.specials, self.share = specials, share

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        if not self.happens(self.share, generator):
            return super().loss(batch, generator)
        draws = torch.rand(len(batch.tokens), 4, generator=generator).tolist()
        words = batch.free & (batch.tokens != self.specials.end)
        rows, flags = zip(*map(self._with_blank, batch.tokens, batch.present, words, draws), strict=True)
        wanted = canvas_of(rows, flags, self.specials.pad)
        noisy = wanted.tokens.masked_fill(wanted.free, self.process.mask)
        time = self.process.time_of(wanted.free, wanted.present)
        hidden = self.hidden(wanted, noisy, wanted.free, time, self.read(batch))
        return self.mean_loss(hidden, wanted.tokens[wanted.free], generator)

    def _with_blank(
        self, tokens: Tensor, present: Tensor, words: Tensor, draws: list[float]
    ) -> tuple[list[int], list[int]]:
        """A row with one run of its `words` as a blank of some size, which holds what its masks should predict."""
        (length, place, kind, error), row, places = draws, tokens[present].tolist(), words.nonzero()[:, 0].tolist()
        true = min(len(places), int((LONGEST_BLANK + 1) ** length))
        start = places[int(place * (len(places) - true + 1))] if places else 1
        size = true if kind < RIGHT_SHARE or not true else max(1, round(true * SPREAD ** (2 * error - 1)))
        grow, shrink = verdict_tokens(self.specials)
        blank = row[start : start + true] if size == true else [grow if size < true else shrink] * size
        return row[:start] + blank + row[start + true :], [0] * start + [1] * size + [0] * (len(row) - start - true)
