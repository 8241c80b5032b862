import numpy as np
import pytest
import torch

from unmask.data.corpus import Tokens
from unmask.recipes.schema import read_recipe
from unmask.training import sizing
from unmask.training.budget import Budget, RunState, StageState, rate_factor
from unmask.training.optimizer import orthogonalize
from unmask.training.samples import sample_fault


def test_orthogonalize_approaches_the_polar_factor():
    matrices = torch.randn(3, 16, 48, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices).float() - u @ v, 2).max() < 0.35


@pytest.mark.parametrize(
    ("step", "plateau", "factor"),
    [(14, None, 0.5), (400, None, 1), (700, None, 0.5), (1000, None, 0), (215, 200, 0.5), (230, 200, 0)],
)
def test_learning_rate(step, plateau, factor):
    stage = StageState(step=step, plateau=plateau)
    state = RunState(budget=Budget(steps=1000), seed=0, fingerprint="", step=step, stage=stage)
    assert rate_factor(state, 1000, None) == pytest.approx(factor)


def test_a_plateau_must_be_long_for_the_run():
    stage = StageState()
    for now in range(1, 200):
        stage.note(max(100 - now, 30), now, patience=4)
    assert stage.plateau == 100


def test_size_follows_budget_hardware_and_data(monkeypatch):
    def size(minutes, rate=1e11, tokens=10**9):
        monkeypatch.setattr(sizing, "matrix_rate", lambda device: rate)
        corpus = Tokens(np.zeros(0), np.zeros(1), np.array([tokens]), False)
        resources = sizing.Resources(Budget(minutes=minutes), torch.device("cpu"))
        network = sizing.resolve(read_recipe("masked"), corpus, 4096, resources, 0).networks["denoiser"]
        return network.width**2 * network.layers

    assert size(1) < size(60) < size(60, rate=1e14)
    assert size(60, tokens=10_000) < size(60)


def test_collapsed_samples_are_noticed():
    assert sample_fault([[], []], 0.05) == "empty"
    assert sample_fault([[7, 7, 7, 1] * 10], 0.05) == "mostly one token"
    assert sample_fault([[7, 7, 7, 1] * 10], 0.7) is None
    assert sample_fault([list(range(40))], 0.05) is None
