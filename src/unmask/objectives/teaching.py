"""Teaching a left-to-right network to write in parallel too, on its own outputs.

A real target is one of many right answers, and tokens drawn side by side mix them up. The network's greedy output is
one answer for each source, and it is also what a draft has to match.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unmask.data.canvas import Canvas, canvas_of
from unmask.objectives.base import TokenPrediction
from unmask.objectives.denoising import Denoising
from unmask.objectives.next_token import NextToken
from unmask.sampling import left_to_right
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.slots import Slot

GREEDY = Sampling(left_to_right=True, draft=0, temperature=0)
# An output that runs this far past the batch's longest target is a loop, and the real target stays.
SPARE_TOKENS = 2
MASKS_PER_TOKEN = 1.0


class BothWays(TokenPrediction):
    """A share `checking` of the steps go on left to right, on the real texts. The others denoise and draft."""

    def __init__(
        self, denoising: Denoising, next_token: NextToken, sampler: Sampler, checking: float, taught: bool
    ) -> None:
        super().__init__(denoising.network, denoising.chances)
        self.denoising, self.next_token, self.sampler = denoising, next_token, sampler
        self.checking, self.taught = checking, taught

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        if self.happens(self.checking, generator):
            loss: Tensor = self.next_token(batch, generator)
            return loss
        batch = self.with_conditions_dropped(self._own_outputs(batch) if self.taught else batch, generator)
        memory = self.read(batch)
        parts = [self.denoising.predictions(batch, memory, generator)]
        if self.next_token.draft:
            parts.append(self.next_token.with_drafts(batch, MASKS_PER_TOKEN, memory, generator)[1])
        hidden, targets = map(torch.cat, zip(*parts, strict=True))
        return self.mean_loss(hidden, targets, generator)

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        return (self.next_token if self.checking else self.denoising).held_out(batch, generator)

    def _own_outputs(self, batch: Canvas) -> Canvas:
        assert batch.source, "only pairs are taught"
        specials, unused = self.sampler.tokenizer.specials, np.random.default_rng(0)
        limit = min(batch.tokens.shape[1] + SPARE_TOKENS, self.sampler.context)
        blank = [specials.start, *[specials.mask] * limit], [Slot.GIVEN, Slot.SOLID, *[Slot.ANY_OR_END] * (limit - 1)]
        sources = zip(batch.source.tokens.tolist(), batch.source.inner_lengths.tolist(), strict=True)
        self.network.eval()
        with torch.compiler.set_stance("force_eager"):
            *_, done = left_to_right.frames(
                self.sampler, [Row(unused, *blank, row[1 : 1 + n]) for row, n in sources], GREEDY
            )
        self.network.train()
        torch.clear_autocast_cache()  # it now holds weights that were converted without their gradients
        rows, free = [], []
        for index, own in enumerate(done.tokens.tolist()):
            if specials.end in own[1 : limit + 1]:  # some tokenizers start and end with the same token
                rows.append(own[: own.index(specials.end, 1) + 1])
                free.append([0, *[1] * (len(rows[-1]) - 2), 0])
            else:
                rows.append(batch.tokens[index, batch.present[index]].tolist())
                free.append(batch.free[index, batch.present[index]].tolist())
        return replace(canvas_of(rows, free, specials.pad), source=batch.source)
