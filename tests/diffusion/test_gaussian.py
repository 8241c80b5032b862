import math

import pytest
import torch

from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.diffusion.gaussian_schedules import GAUSSIAN_SCHEDULES, Exploding, Sqrt, Warp
from unmask.diffusion.method import GaussianMethod
from unmask.diffusion.spaces import Bits, Learned, closeness, layer_normed, on_sphere


def process(schedule="sqrt", **method):
    return GaussianProcess(GAUSSIAN_SCHEDULES[schedule], 0, 2000, space=Learned(50, 8), method=GaussianMethod(**method))


def test_the_sqrt_schedule_has_its_released_values():
    kept = process().level(torch.tensor([1, 1000, 1999, 2000]).double() / 2000, 1).signal.flatten().square()
    assert kept.tolist() == pytest.approx([0.985359, 0.295780, 2.0204e-4, 2.0204e-7], rel=1e-4)


def test_the_linear_schedule_is_the_product_of_ddpms_steps():
    product = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    assert torch.allclose(1 - GAUSSIAN_SCHEDULES["linear"].noise(torch.arange(1, 1001) / 1000), product, atol=2e-3)


@pytest.mark.parametrize("name", GAUSSIAN_SCHEDULES)
def test_a_schedule_rises_and_has_an_inverse(name):
    time, schedule = torch.linspace(0, 0.99, 50).double(), GAUSSIAN_SCHEDULES[name]
    assert (schedule.noise(time).diff() > 0).all()
    assert torch.allclose(schedule.time(schedule.noise(time)), time, atol=1e-6)


@pytest.mark.parametrize("prediction", ["clean", "noise", "velocity", "mean"])
def test_each_target_is_its_formula_and_converts_back_exactly(prediction):
    torch.manual_seed(0)
    own, (clean, noise) = process(prediction=prediction), torch.randn(2, 3, 1, 8).double()
    time = torch.tensor([0.1, 0.5, 0.9]).double()
    now, before = (1 - Sqrt().noise(at)[:, None, None] for at in (time, time - 1 / 2000))
    level, beta = Level(now.sqrt(), (1 - now).sqrt()), 1 - now / before
    noisy = own.corrupt(clean, level, noise)
    expected = {
        "clean": clean,
        "noise": noise,
        "velocity": now.sqrt() * noise - (1 - now).sqrt() * clean,
        "mean": (before.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - before) * noisy) / (1 - now),
    }[prediction]
    target = own.target(clean, noisy, level)
    assert torch.allclose(target, expected, atol=1e-6)
    assert torch.allclose(
        own.clean_from(target, noisy, level, clean), clean, atol=1e-3 if prediction == "mean" else 1e-5
    )


def test_the_noise_factor_enlarges_the_variance_or_is_scaled_away():
    torch.manual_seed(0)
    clean, noise = torch.randn(2, 100_000, 1)
    level = Level.of(torch.tensor([0.3]))
    assert (process(noise_factor=4).corrupt(clean, level, noise) - level.signal * clean).var() == pytest.approx(
        16 * 0.3, rel=0.02
    )
    preserved = process(noise_factor=4, preserving=True).in_training(level)
    assert [part.square().item() for part in preserved] == pytest.approx([0.7 / 5.5, 4.8 / 5.5])


def test_clipping_follows_the_distance_to_the_nearest_other_row():
    own = GaussianProcess(GAUSSIAN_SCHEDULES["deviation"], 0, space=Bits(16))
    assert own.space.spacing() == pytest.approx(4)  # one bit of four, so δ² = 1
    assert own.clipped_time() == pytest.approx(math.sqrt(1 / 2))


def test_bits_have_no_parameters_and_round_trip_every_token():
    space = Bits(300)
    table, (matrix, bias) = space.table(), closeness(space.table())
    assert not list(space.parameters())
    assert table[6].tolist() == [-1, 1, 1, -1, -1, -1, -1, -1, -1]
    assert (0.01 * table @ matrix.T + bias).argmax(-1).tolist() == list(range(300))


def test_normalised_tables():
    assert torch.allclose(Learned(9, 16, on_sphere).table().norm(dim=-1), torch.tensor(4.0))
    table = Learned(9, 16, layer_normed).table()
    assert torch.allclose(table.mean(-1), torch.zeros(9), atol=1e-6)
    assert torch.allclose(table.square().mean(-1), torch.ones(9), atol=1e-3)


def fit(warp, schedule, loss_of, width):
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        own = warp(torch.rand(64, generator=generator), width)
        warp.observe(own, torch.ones(64, width, dtype=torch.bool), loss_of(schedule.noise(own)).flatten())
    own = warp(torch.linspace(0, 1, 21), width)
    assert (own.diff(dim=0) > 0).all()
    return own, loss_of(schedule.noise(own))


def test_a_warp_starts_as_the_identity_and_makes_the_loss_linear():
    warp, time = Warp(Exploding(), 1), torch.linspace(0, 1, 21).double()
    assert torch.allclose(warp(time, 1)[:, 0], time, atol=1e-6)
    _, losses = fit(warp, Exploding(), lambda noise: noise**4, 1)
    assert torch.allclose(losses[:, 0], time, atol=0.06)


def test_positions_with_different_losses_get_different_schedules():
    own, losses = fit(Warp(Sqrt(), 2), Sqrt(), lambda noise: noise ** torch.tensor([2, 8]), 2)
    assert own[10, 1] - own[10, 0] > 0.25
    assert torch.allclose(losses, torch.linspace(0, 1, 21).double()[:, None], atol=0.08)
