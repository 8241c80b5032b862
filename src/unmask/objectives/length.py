"""Predicting how long a text is."""

from dataclasses import replace

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.objectives.base import Objective
from unmask.sampling.lengths import LengthModel


class LengthPrediction(Objective):
    """The cross-entropy of a text's length given its source and each of its beginnings, all in one causal pass."""

    def __init__(self, lengths: LengthModel, start: int, end: int) -> None:
        super().__init__()
        self.lengths, self.start, self.end = lengths, start, end

    def _losses(self, batch: Canvas) -> Tensor:
        opens = batch.tokens[:, 0] == self.start
        totals = torch.where(batch.closes(self.end), batch.free.sum(-1), self.lengths.context + 1)
        scored = batch.free & opens[:, None]
        if batch.source:
            scored[:, 0] = opens
        if self.lengths.for_pairs:  # a target has no prompt
            batch, scored = replace(batch, tokens=batch.tokens[:, :1], present=batch.present[:, :1]), scored[:, :1]
        log_probs: Tensor = self.lengths(batch.to(self.device), flat_positions(scored).to(self.device))
        return -log_probs.gather(-1, totals[scored.nonzero()[:, :1]].to(self.device))

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        losses = self._losses(self.with_conditions_dropped(batch, generator))
        return losses.sum() / max(1, len(losses))

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        losses = self._losses(batch)
        return float(losses.sum()), len(losses)
