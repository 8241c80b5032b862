"""What tells each paper's loss from the others."""

import math

import pytest
import torch
from torch import nn

from unmask.data.canvas import Canvas
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.process import OwnGuessProcess
from unmask.diffusion.schedules import SCHEDULES, Linear, Spindle
from unmask.diffusion.times import Times
from unmask.diffusion.transitions import Uniform
from unmask.networks.base import Network
from unmask.objectives import categorical
from unmask.objectives.categorical import CategoricalDenoising
from unmask.objectives.denoising import Denoising
from unmask.objectives.noising import Method
from unmask.objectives.refining import Refining

SIZE, MASK = 8, 7
TOKENS = torch.randint(MASK, [4000, 10], generator=torch.Generator().manual_seed(0))
BATCH = Canvas(TOKENS, TOKENS >= 0, TOKENS >= 0)


class Fixed(Network):
    """Whatever it is shown, it favours these tokens by `strength`."""

    def __init__(self, favoured=TOKENS, strength=0.0):
        super().__init__()
        self.head, self.logits = nn.Identity(), nn.Parameter(strength * nn.functional.one_hot(favoured, SIZE).float())

    def forward(self, tokens, present, at, time=None, memory=None):
        return self.logits.flatten(0, 1)[at]


class At(Times):
    def __init__(self, time):
        super().__init__()
        self.time = time

    def draw(self, count, generator):
        return torch.full([count], self.time, dtype=torch.float64), torch.ones(count)


def seeded():
    return torch.Generator().manual_seed(1)


def loss(process, times=None, **method):
    """In units of one token's cross-entropy."""
    return Denoising(Fixed(), process, times=times, method=Method(**method))(BATCH, seeded()).item() / math.log(SIZE)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_mdlm_charges_a_blind_network_log_k_under_any_schedule(schedule):
    assert loss(MaskedProcess(SCHEDULES[schedule], MASK), loss="bound") == pytest.approx(1, rel=0.03)


def test_so_does_the_spindle():
    process = MaskedProcess(Linear(), MASK, 2048, Spindle(0.3, torch.linspace(3, 9, SIZE)))
    assert loss(process, loss="bound") == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize("time", [0.2, 0.8])
def test_the_weight_at_each_time(time):
    process, times = MaskedProcess(Linear(), MASK, 50), At(time - 1e-9)
    assert loss(process, times, loss="mean") == pytest.approx(1)
    assert loss(process, times, loss="bound") == pytest.approx(time * (1 / time), rel=0.03)
    assert loss(process, times, loss="surrogate") == pytest.approx(time * (1 - time + 1 / 50), rel=0.03)


def test_d3pms_cross_entropy_is_at_every_position_and_relative_to_one_level():
    process = MaskedProcess(Linear(), MASK, 1000)
    assert loss(process, loss="bound", cross_entropy=0.01) - loss(process, loss="bound") == pytest.approx(10, rel=1e-3)


def test_diffusion_nat_has_a_loss_when_nothing_is_masked():
    assert loss(MaskedProcess(Linear(), MASK), At(0.0), loss="everywhere") == pytest.approx(1)


def test_self_prompting_reads_the_source_again_behind_a_guess(quick_train, made, decoder_folders):
    model = quick_train(made.pairs(100), recipe="diffusion-nat", from_=decoder_folders["bart"], steps=4)
    stock, sources, canvases = model.parts.denoiser.model, [], []
    for part, widths in ((stock.get_encoder(), sources), (stock.get_decoder(), canvases)):
        part.embed_tokens.register_forward_pre_hook(lambda _, ids, widths=widths: widths.append(ids[0].shape[1]))
    assert model.generate("one two", steps=1)[0].calls == 3
    canvases = [width for width in canvases if width > 1]
    assert len(canvases) == 3
    assert sources == [sources[0], *[sources[0] + canvases[0]] * 2]


def test_glancing_shows_only_what_was_guessed_wrong_and_does_not_train_on_it():
    process, method, time = OwnGuessProcess(Linear(), MASK, 3), Method(glancing=0.4), torch.ones(len(TOKENS))
    noisy, shown = Refining(Fixed(TOKENS, 5), process, method=method).corrupt(BATCH, time, None, seeded())
    assert not shown.any()
    assert (noisy == MASK).all()

    guess = TOKENS.clone()
    guess[:, :5] = (guess[:, :5] + 1) % MASK
    objective = Refining(Fixed(guess, 5), process, method=method, times=At(1.0))
    noisy, shown = objective.corrupt(BATCH, time, None, seeded())
    assert (shown[:, :5].sum(-1) == 2).all()
    assert torch.equal(noisy, TOKENS.where(shown, MASK))
    objective(BATCH, seeded()).backward()
    assert objective.network.logits.grad.any(-1).sum(0)[5:].tolist() == [len(TOKENS)] * 5
    assert (objective.network.logits.grad.any(-1).sum(-1) == 8).all()
    halfway, _ = objective.corrupt(BATCH, time / 3, None, seeded())
    assert ((halfway == TOKENS) | (halfway == guess)).all()


def uniform(network, **settings):
    return CategoricalDenoising(network, CategoricalProcess(Linear(), MASK, transition=Uniform(SIZE)), **settings)


def test_udlm_charges_nothing_for_the_truth_and_log_k_for_no_idea():
    assert uniform(Fixed(TOKENS, 40))(BATCH, seeded()).item() == pytest.approx(0, abs=1e-3)
    assert uniform(Fixed())(BATCH, seeded()).item() == pytest.approx(math.log(SIZE), rel=0.05)


@pytest.mark.parametrize("kept", [categorical.KEPT_LOGITS, 0])
def test_the_short_uniform_loss_has_the_gradient_of_the_whole_divergence(monkeypatch, kept):
    monkeypatch.setattr(categorical, "KEPT_LOGITS", kept)
    objective = uniform(Fixed(TOKENS.roll(1), 1.5), times=At(0.4))
    [short] = torch.autograd.grad(objective(BATCH, seeded()), logits := objective.network.logits)
    process = objective.process
    before, time = process.step_around(torch.full([len(TOKENS)], 0.4, dtype=torch.float64))
    noisy = process.corrupt(TOKENS, BATCH.free, time, torch.rand(TOKENS.shape, generator=seeded(), dtype=torch.float64))
    exponents = (process.exponents(one, BATCH.free) for one in (before, time))
    probs = logits.flatten(0, 1).double().softmax(-1)
    whole = process.levels * process.transition.divergence(probs, TOKENS.flatten(), noisy.flatten(), *exponents).mean()
    torch.testing.assert_close(short, torch.autograd.grad(whole, logits)[0], rtol=1e-3, atol=1e-8)
