"""The choices that a system makes about Gaussian diffusion, besides its space and its schedule."""

from typing import Literal

from pydantic import BaseModel, Field


class GaussianMethod(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    prediction: Literal["clean", "noise", "mean", "velocity", "tokens"] = "clean"
    head: Literal["linear", "mixture", "skip"] = "linear"
    """A mixture gives odds for the tokens, which are multiplied by the likelihood of the noisy vector. The estimate
    is the mean of their vectors, so the network has only to learn what the context says. Under "skip" the
    last layer gives clean vectors, and a path from the noisy ones turns those into the prediction."""
    self_conditioning: Literal["none", "coin", "two-pass"] = "none"
    """The network also takes its own earlier estimate: in half the batches, or in a second pass over each."""
    rounding: float = Field(0.0, ge=0)
    """The weight on the cross-entropy of reading tokens from their own vectors."""
    anchor: float = Field(0.0, ge=0)
    """The weight on the cross-entropy of reading them from the network's estimate."""
    prior: float = Field(0.0, ge=0)
    """The weight on the square of what is left of the vectors at the last level."""
    jitter: float = Field(0.0, ge=0, le=1)
    """The deviation of x_0 around a token's vector."""
    noise_factor: float = Field(1.0, ge=1, le=100)
    """Training's noise is this many times what the network is told (Gao et al. 2022)."""
    preserving: bool = False
    """Whether vectors under a noise factor are scaled back to unit variance."""
    clipping: bool = False
    """Whether training leaves out the noise that is too light to hide a token."""
    warp: Literal["none", "shared", "positions"] = "none"
    given: Literal["none", "spans", "prefix-or-scattered"] = "none"
    """The parts of each text that training leaves clean."""
    divergence: float = Field(0.0, ge=0)
    """The weight on the divergence of a sentence's latent from the standard Gaussian."""
    paragraph: float = Field(0.0, ge=0, lt=1)
    """Training cuts a run of this share out of each text, and learns it as the target of the rest."""

    @property
    def gives_logits(self) -> bool:
        return self.head == "mixture" or self.prediction == "tokens"
