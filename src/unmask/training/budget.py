"""How much training there is to be, how much there has been, and the learning rate that follows from the two."""

from pydantic import BaseModel, Field

# Warming up ends at whichever comes first.
WARMUP_STEPS, WARMUP_SHARE = 30, 0.1
DECAY_SHARE = 0.6
# A stage without a record in the last STALE_SHARE of its time runs WIND_DOWN longer, at a falling rate.
STALE_SHARE, WIND_DOWN = 0.3, 0.15


class Budget(BaseModel, frozen=True, allow_inf_nan=False):
    """Exactly one of the two is set."""

    minutes: float | None = Field(None, gt=0, le=1e6)
    steps: int | None = Field(None, ge=1, le=10**10)

    @property
    def total(self) -> float:
        """In steps or seconds."""
        return self.steps or 60 * (self.minutes or 0)

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else f"{self.minutes:g} minute{'s' * (self.minutes != 1)}"


class StageState(BaseModel):
    """Points in a run are in the unit of its budget."""

    index: int = 0
    began: float = 0
    step: int = 0
    validated: float = 0
    tokens: int = 0
    """The run's, at the last validation."""
    validation_cost: float = 0
    best: float | None = None
    """The held-out figure of the weights that are saved."""
    record: float | None = None
    """The best of the scheduled validations since the budget was last set. Plateaus are judged by this one."""
    record_at: float = 0
    stale: int = 0
    plateau: float | None = None
    limit: float | None = None
    """Where the stage ends sooner than its share says, because the one before it did."""
    end: float | None = None
    """In place of what its share says."""
    is_reopened: bool = False
    """Whether a larger budget has sent the run back to this stage, so that the checkpoint is another network's."""

    def note(self, held_out: float, now: float, patience: int) -> None:
        """Take in a scheduled validation, and mark a plateau after a long enough time without a record."""
        self.validated, self.stale = now, self.stale + 1
        if self.record is None or held_out < self.record:
            self.record, self.record_at, self.stale = held_out, now, 0
        if self.plateau is None and self.stale >= patience and now - self.record_at >= STALE_SHARE * (now - self.began):
            self.plateau = now


class RunState(BaseModel):
    budget: Budget
    seed: int
    fingerprint: str
    """Of the training texts."""
    step: int = 0
    seconds: float = 0
    tokens: int = 0
    """That the denoiser has been trained on."""
    finished: bool = False
    stage: StageState = StageState()
    metrics: list[dict[str, str | int | float]] = []

    @property
    def spent(self) -> float:
        return self.step if self.budget.steps else self.seconds


def rate_factor(state: RunState, end: float, max_steps: int | None, part: tuple[float, float] = (0, 1)) -> float:
    """Warm up, hold, then fall in a line to zero at `end`. A stage is over when this is not positive.

    Stages that train one network in turn share one such curve, and each follows its own `part` of it.
    """
    stage = state.stage
    span = max(end - stage.began, 1e-9)

    def falling(now: float) -> float:
        done = max((now - stage.began) / span, stage.step / max_steps if max_steps else 0)
        return min(1, (1 - part[0] - done * (part[1] - part[0])) / DECAY_SHARE) if now < end and done < 1 else 0

    factor = falling(state.spent)
    if stage.plateau is not None:
        left = 1 - (state.spent - stage.plateau) / (WIND_DOWN * (stage.plateau - stage.began))
        factor = min(factor, falling(stage.plateau) * left)
    return factor * min(1, max((stage.step + 1) / WARMUP_STEPS, (state.spent - stage.began) / span / WARMUP_SHARE))
