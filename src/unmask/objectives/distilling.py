"""Self-distillation through time (Deschenaux and Gulcehre 2024): one step learns what several of a teacher's do."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.diffusion.masked import MaskedProcess
from unmask.networks.base import Network
from unmask.objectives.denoising import Denoising
from unmask.sampling.draw import draw
from unmask.sampling.options import Sampling
from unmask.sampling.reveal import counts_at, queue_of


class Distilling(Denoising):
    """The teacher is the network as it was. It reveals, in `turns`, the masks that one step of `sampling` would, and
    each position's target is what the teacher thought when its turn came.

    The loss is KL(student ‖ target). Over the teacher's draws that is least for the geometric mean of its odds, which
    favours tokens that suit whatever is drawn beside them.
    """

    gives_nats = False

    def __init__(
        self, network: Network, process: MaskedProcess, sampling: Sampling, turns: int, **settings: Any
    ) -> None:
        super().__init__(network, process, **settings)
        self.sampling, self.turns = sampling, turns
        self._teacher = (deepcopy(network).eval().requires_grad_(False),)  # in a tuple, it is no part of this module

    def constants(self) -> dict[str, Tensor]:
        return {f"teacher.{name}": weight.data for name, weight in self._teacher[0].named_parameters()}

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        masked, rank, count = self._step(batch.free, generator)
        due, noisy = masked & (rank < count), batch.tokens.masked_fill(masked, self.process.mask)
        targets = self._targets(batch, noisy, due, rank * self.turns // count.clamp(min=1), generator)
        hidden = self.hidden(batch, noisy, due, self.process.time_of(masked, batch.present), self.read(batch))
        own: Tensor = self.network.head(hidden).float().log_softmax(-1)
        return (own.exp() * (own - targets)).sum() / max(1, len(own))

    def _step(self, free: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """For one of the sampler's steps in each row: the masks before it, their turns, and how many it reveals."""
        steps, left = self.sampling.steps or 1, [free.sum(-1, keepdim=True)]
        for number in range(steps):
            left.append(left[-1] - counts_at(self.process, left[-1], number, self.sampling))
        turns = queue_of(free, torch.rand(free.shape, generator=generator), self.sampling).argsort(-1)
        step, revealed = torch.randint(steps, left[0].shape, generator=generator), left[0] - torch.cat(left, -1)
        before, after = revealed.gather(-1, step), revealed.gather(-1, step + 1)
        return free & (turns >= before), turns - before, after - before

    @torch.no_grad()
    def _targets(self, batch: Canvas, noisy: Tensor, due: Tensor, turn: Tensor, generator: torch.Generator) -> Tensor:
        """Log probabilities for the positions that are `due`, in their order."""
        [teacher], device = self._teacher, self.device
        memory = teacher.read(batch.source.to(device)) if batch.source else None
        tokens, present, found = noisy.to(device, copy=True), batch.present.to(device), []
        for number in range(self.turns):
            at = flat_positions(due & (turn == number)).to(device)
            time = self.process.time_of(tokens == self.process.mask, present)
            found.append(teacher.head(teacher(tokens, present, at, time, memory)).float().log_softmax(-1))
            uniform = torch.rand(len(at), generator=generator, dtype=torch.float64)
            tokens.view(-1)[at] = draw(
                found[-1], uniform if device.type == "mps" else uniform.to(device), self.sampling
            )
        return torch.cat(found)[turn[due].argsort(stable=True).argsort().to(device)]

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        return float(self(batch, generator)) * int(batch.free.sum()), int(batch.free.sum())
