"""Sampling on the simplex (Han et al. 2022): each pass's logits are projected to a corner, perhaps after a classifier
has pushed them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.gaussian import Level
from unmask.errors import UnmaskError
from unmask.networks.guessing import likeliest
from unmask.networks.hardware import mixed_precision
from unmask.sampling.draw import draw, filtered
from unmask.sampling.gaussian import GaussianSampler, Run
from unmask.sampling.options import Sampling
from unmask.sampling.rewards import Verdict

# The paper's λ is 100, 500 or 2,000. This is the one at a guidance of 1.
PUSH = 100
# The most numbers in one tensor over a batch's blocks and the vocabulary, if its rows are this short.
CPU_ENTRIES, GPU_ENTRIES, SHORT_ROW = 1 << 26, 1 << 28, 4


def most_batch_tokens(vocabulary: int, block: int, device: torch.device) -> int:
    return max(16, SHORT_ROW * (CPU_ENTRIES if device.type == "cpu" else GPU_ENTRIES) // (vocabulary * block))


@dataclass(frozen=True)
class Critic:
    """An off-the-shelf classifier. It is shown the mean of its own embeddings under a prediction."""

    model: Any
    wanted: Tensor
    """Which of its classes to move toward."""
    weight: float
    end: int

    def pushed(self, log_probs: Tensor, canvas: Canvas) -> Tensor:
        """The logits plus λ times the gradient of log p(wanted)."""
        table = self.model.get_input_embeddings().weight.detach()[: log_probs.shape[-1]]
        # The classifier expects an end token after the text so far.
        present = F.pad(canvas.present, (1, 0), value=True)
        tokens, free = (
            F.pad(canvas.tokens, (0, 1)).masked_fill(~F.pad(canvas.present, (0, 1)), self.end),
            F.pad(canvas.free, (0, 1)),
        )
        with torch.enable_grad(), mixed_precision(log_probs.device):
            logits = log_probs.clamp(min=-1e4).requires_grad_()
            vectors = table[tokens].masked_scatter(free[..., None], (logits.softmax(-1) @ table).float())
            verdicts = self.model(inputs_embeds=vectors, attention_mask=present.long()).logits.float().log_softmax(-1)
            [slope] = torch.autograd.grad(verdicts[:, self.wanted].logsumexp(-1).sum(), logits)
        return (log_probs + PUSH * self.weight * slope).log_softmax(-1)


@dataclass
class SimplexSampler(GaussianSampler):
    critic: Critic | None = None

    @property
    def batch_tokens(self) -> int:
        return min(super().batch_tokens, most_batch_tokens(self.tokenizer.size, self.block or 1, self.device))

    def noise_scale(self, options: Sampling) -> float:
        """Here the temperature is that of the tokens."""
        return 1.0

    def estimate(self, run: Run, hidden: Tensor, noisy: Tensor, level: Level) -> Tensor:
        log_probs, options = self.log_probs(hidden, run.slots), run.options
        log_probs = self.critic.pushed(log_probs, run.estimator.canvas) if self.critic else log_probs
        run.kept["log_probs"] = log_probs
        if options.projection == "multi-hot":
            weights, order = filtered(log_probs, options.model_copy(update={"temperature": 1.0}))
            return torch.full_like(log_probs, -1).scatter_(-1, order, 2.0 * (weights > 0) - 1)
        if options.projection == "greedy":
            tokens = likeliest(log_probs)
        else:
            uniform = np.concatenate([rng.random(count) for rng, count in zip(run.rngs, run.counts, strict=True)])
            tokens = draw(log_probs, torch.from_numpy(uniform).to(self.noise_device), options)
        return self.process.space.vectors(tokens, run.estimator.table)

    def read_out(
        self, run: Run, hidden: Tensor, noisy: Tensor, level: Level, clean: Tensor, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        log_probs, tokens = run.kept["log_probs"].max(-1)
        return tokens, log_probs


def pushed_by(sampler: SimplexSampler, verdict: Verdict, weight: float) -> SimplexSampler:
    name, model, words = verdict.classifier.name, verdict.classifier.model, verdict.classifier.tokenizer
    if None in (words.mask_token, words.pad_token) or verdict.classifier.is_multi_label:
        raise UnmaskError(f"'{name}' cannot steer: that takes two or more rival labels, and a tokenizer like BERT's.")
    if words.get_vocab() != sampler.tokenizer.backend.get_vocab():
        raise UnmaskError(f"'{name}' has another tokenizer than the model. Train the model with --tokenizer {name}.")
    if sampler.context + 3 > words.model_max_length:
        raise UnmaskError(f"'{name}' reads {words.model_max_length} tokens, too few for the model's context.")
    return replace(sampler, critic=Critic(model, sampler.send(verdict.wanted), weight, sampler.tokenizer.specials.end))
