"""Classifier guidance, as in Diffusion-LM (Li et al. 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.diffusion.classifier import condition_nats
from unmask.diffusion.estimating import Estimator
from unmask.networks.hardware import mixed_precision
from unmask.sampling.solvers import Step

MOVES, FLUENCY, RATE, PAPER_STEPS = 3, 0.01, 0.1, 200
# The last of the way is left to the denoiser alone.
UNSTEERED_TIME = 0.05


@dataclass(frozen=True)
class Steering:
    """After a step, raise w · log p(condition | x) - λ‖x - x_drawn‖²/σ by a few moves of Adagrad."""

    classifier: Estimator
    weight: float
    steps: int

    def __call__(self, drawn: Tensor, step: Step, time: float) -> Tensor:
        if time < UNSTEERED_TIME:
            return drawn
        classifier, x, squares = self.classifier, drawn, torch.zeros_like(drawn)
        # Fewer steps are longer, and so are their moves.
        rate = RATE * (PAPER_STEPS / self.steps) ** 0.5
        for _ in range(MOVES):
            with torch.enable_grad(), mixed_precision(x.device):
                x = x.detach().requires_grad_()
                nats = condition_nats(classifier.network, classifier.features(x, step.then), classifier.canvas)
                [slope] = torch.autograd.grad(self.weight * nats.sum(), x)
            slope += 2 * FLUENCY * (x.detach() - drawn) / step.deviation.clamp(min=1e-3)
            x = x.detach() - rate * slope / (squares.addcmul_(slope, slope).sqrt() + 1e-10)
        return x
