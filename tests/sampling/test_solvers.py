import pytest
import torch

from unmask.diffusion.gaussian import Level
from unmask.diffusion.gaussian_schedules import GAUSSIAN_SCHEDULES
from unmask.sampling.options import Sampling
from unmask.sampling.solvers import Step, ancestral, ddim, euler, renoise, solve, time_grid

MEANS, WEIGHTS, SPREAD = torch.tensor([-2.0, 0.5, 2.5]), torch.tensor([0.2, 0.5, 0.3]), 0.25


def mixture_mean(noisy, level, earlier=None, draw=False):
    variance = (level.signal * SPREAD) ** 2 + level.noise**2
    gaps = noisy - level.signal * MEANS
    odds = (WEIGHTS.log() - gaps**2 / variance / 2).softmax(-1)
    means = MEANS + level.signal * SPREAD**2 / variance * gaps
    if draw:
        return means.gather(-1, odds.multinomial(1)) + SPREAD * level.noise / variance.sqrt() * torch.randn_like(noisy)
    return (odds * means).sum(-1, keepdim=True)


def samples(estimate=mixture_mean, schedule="cosine", count=8000, **options):
    torch.manual_seed(0)

    def level_at(time):
        return Level.of(GAUSSIAN_SCHEDULES[schedule].noise(torch.tensor([time]).double()))

    *_, last = solve(estimate, level_at, lambda: torch.randn(count, 1), Sampling(**options))
    return last[:, 0]


def assert_is_the_mixture(drawn):
    nearest = (drawn[:, None] - MEANS).abs().argmin(-1)
    assert torch.allclose(nearest.bincount() / len(drawn), WEIGHTS, atol=0.025)
    assert (drawn - MEANS[nearest]).std() == pytest.approx(SPREAD, rel=0.08)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("solver", ["ancestral", "ancestral-large", "ddim", "euler", "dpm++"])
def test_a_solver_reproduces_a_gaussian_mixture(solver, schedule):
    assert_is_the_mixture(samples(solver=solver, schedule=schedule, steps=300))


def test_renoising_reproduces_it_when_the_estimate_is_a_draw():
    """From the posterior's mean it cannot: all that it keeps of a step is that mean."""
    assert_is_the_mixture(
        samples(lambda noisy, level, _: mixture_mean(noisy, level, draw=True), solver="renoise", steps=5)
    )


@pytest.mark.parametrize("solver", ["ancestral", "ancestral-large", "renoise", "ddim", "euler", "dpm++", "cedi"])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_any_number_of_steps_lands_on_the_data(solver, steps):
    drawn = samples(lambda noisy, level, _: torch.full_like(noisy, 3), solver=solver, steps=steps, time_offset=2)
    assert drawn.eq(3).all()


def test_the_second_order_solver_is_nearer_in_few_steps():
    exact = samples(solver="ddim", steps=1000, count=500)
    first, second = ((samples(solver=one, steps=20, count=500) - exact).abs().median() for one in ("ddim", "dpm++"))
    assert second < first / 2


def step(noisy=1.0, **others):
    now, then = Level.of(torch.tensor(0.64)), Level.of(torch.tensor(0.36))
    return Step(torch.tensor([noisy]), torch.tensor([0.5]), now, then, lambda: torch.ones(1), **others)


def test_single_steps_against_their_formulas():
    noise = (1 - 0.6 * 0.5) / 0.8
    assert ddim(step()).item() == pytest.approx(0.8 * 0.5 + 0.6 * noise)
    assert euler(step()).item() == pytest.approx(ddim(step()).item())
    assert euler(step(score_temperature=0.8)) < euler(step())
    variance = 0.36 / 0.64 * (1 - 0.36 / 0.64)
    assert ancestral(step()).item() == pytest.approx(0.4 + (0.36 - variance) ** 0.5 * noise + variance**0.5)
    assert renoise(step()) == renoise(step(noisy=-7.0))


def test_the_times_of_the_offset_early_stopping_and_cedi():
    assert time_grid(Sampling(solver="ddim", steps=4)) == [(1, 0.75), (0.75, 0.5), (0.5, 0.25), (0.25, 0)]
    assert time_grid(Sampling(solver="ddim", steps=4, time_offset=1)) == [(1, 0.5), (0.75, 0.25), (0.5, 0), (0.25, 0)]
    assert len(time_grid(Sampling(solver="ddim", steps=20, stop_at=0.25))) == 15
    told, moved = zip(*time_grid(Sampling(solver="cedi", steps=20)), strict=True)
    assert (min(told) >= 0.99, moved[9], moved[-1]) == (True, 0.5, 0)
