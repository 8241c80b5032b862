"""A batch on its way from noise to text. It lives on the host, and each pass is sent to the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from unmask.data.canvas import flat_positions
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.masked import MaskedProcess
from unmask.sampling.draw import draw
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import LOGIT_ROWS, Frame, Row, Sampler, laid_out


class Walk:
    def __init__(self, sampler: Sampler, rows: Sequence[Row], options: Sampling) -> None:
        self.sampler, self.rows, self.options, self.process = sampler, rows, options, sampler.process
        canvas, self.slots, _ = laid_out(rows, sampler.tokenizer.specials)
        self.frame, self.tokens, self.present = Frame.of(canvas.tokens), canvas.tokens, canvas.present
        # A mask that stands for unwanted text means nothing to the other processes, so they write there too.
        self.free = canvas.free if isinstance(self.process, MaskedProcess) else canvas.tokens == self.process.mask
        self.noisy = self.free.clone()
        """Under uniform noise, this cannot be read off the tokens."""
        self.condition = sampler.read(canvas.source, options.guidance, options.self_prompts)

    def noise(self) -> Tensor:
        """A new uniform number for each position, from its own row's generator."""
        table = np.zeros(self.tokens.shape)
        for numbers, row in zip(table, self.rows, strict=True):
            row.rng.random(out=numbers[: len(row.tokens)])
        return torch.from_numpy(table)

    def add_noise(self, flags: Tensor) -> None:
        self.noisy |= flags
        if isinstance(self.process, CategoricalProcess):
            self.tokens[flags] = self.process.transition.noise_tokens(self.noise()[flags])
        else:
            self.tokens[flags] = self.process.mask

    def commit(self, flags: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        self.noisy &= ~flags
        self.tokens[flags], self.frame.log_probs[flags] = tokens[flags], log_probs[flags]

    def predict(
        self, wanted: Tensor, time: float, evidence: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rows with a draw at each `wanted` position, and the log probabilities. A row with none takes no pass.

        `evidence` maps the present tokens to likelihoods, by which the network's odds are multiplied for the draw.
        """
        sampler, uniform = self.sampler, self.noise().flatten()
        tokens, scores, live = self.tokens.clone(), torch.zeros(self.tokens.shape), wanted.any(-1).nonzero()[:, 0]
        if not len(live):
            return tokens, scores
        condition = self.condition if len(live) == len(tokens) else self.condition.select(sampler.send(live))
        times = None if isinstance(self.process, MaskedProcess) else sampler.send(torch.full([len(live)], time))
        shown, present, at = map(sampler.send, (tokens[live], self.present[live], flat_positions(wanted[live])))
        hidden = sampler.hidden(shown, present, at, condition, times)
        self.frame.calls[live] += 1 + self.options.self_prompts
        for part, places in zip(hidden.split(LOGIT_ROWS), flat_positions(wanted).split(LOGIT_ROWS), strict=True):
            log_probs = sampler.log_probs(part, sampler.send(self.slots.view(-1)[places]))
            likelihoods = sampler.send(evidence(self.tokens.view(-1)[places]).float()) if evidence else None
            drawn = draw(log_probs, uniform[places].to(sampler.noise_device), self.options, likelihoods)
            tokens.view(-1)[places] = drawn.cpu()
            scores.view(-1)[places] = log_probs.gather(-1, drawn[:, None])[:, 0].cpu()
        return tokens, scores
