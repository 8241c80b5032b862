"""The ODE that carries a latent toward some attributes (Liu et al. 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from unmask.diffusion.gaussian_schedules import LinearBeta
from unmask.errors import from_extra

TOLERANCE = 1e-3


def flow(latents: Tensor, merit: Callable[[Tensor], Tensor], start: float = 1.0) -> Tensor:
    """Integrate dz/dt = -½ β(t) ∇merit(z) from `start` down to 0. The prior's score cancels the process's drift, so
    no denoiser is needed, and a latent with nothing to gain stays where it is."""

    def velocity(time: Tensor, z: Tensor) -> Tensor:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            [slope] = torch.autograd.grad(merit(z).sum(), z)
        return -LinearBeta.beta(time) / 2 * slope

    # The tolerance holds for each row, not only for the batch's mean.
    options = {"norm": lambda error: error.square().mean(-1).sqrt().max(), "dtype": torch.float32}
    odeint, times = from_extra("torchdiffeq", "ode", "The ODE sampler").odeint, latents.new_tensor([start, 0])
    moved: Tensor = odeint(velocity, latents, times, rtol=TOLERANCE, atol=TOLERANCE, method="dopri5", options=options)
    return moved[-1]
