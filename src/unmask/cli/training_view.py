"""How a training run looks on a terminal or in a log."""

from collections.abc import Callable

from unmask.cli.terminal import note
from unmask.training.budget import RunState
from unmask.training.report import Observer, Validation

SAMPLE_CHARACTERS = 240


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(max(0, round(seconds)), 60))


def _pace(state: RunState) -> str:
    left = state.seconds * (state.budget.total / state.spent - 1)
    speed = f"{state.tokens / state.seconds:,.0f} tokens/s" if state.tokens else "training what the denoiser needs"
    return f"{speed}, {_clock(left)} left"


class TrainingView(Observer):
    def __init__(self, update_bar: Callable[..., None]) -> None:
        self.update_bar = update_bar

    def stepped(self, state: RunState) -> None:
        self.update_bar(state.spent / state.budget.total, _pace(state))

    def validated(self, state: RunState, validation: Validation) -> None:
        unit = "loss" if validation.unigram is None else f"nats/token (unigram {validation.unigram:.3f})"
        note(
            f"{_clock(state.seconds)}  step {state.step:,}  held-out {validation.held_out:.3f} {unit}"
            f"{'' if validation.is_best else ', not the best'}  {_pace(state)}"
        )
        for sample in validation.samples:
            shown = sample.replace("\n", " ⏎ ")
            note(f"      {shown[:SAMPLE_CHARACTERS]}{'…' * (len(shown) > SAMPLE_CHARACTERS)}", "dim")
