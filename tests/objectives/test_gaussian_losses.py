import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from unmask.data.canvas import canvas_of, source_canvas
from unmask.data.tokenizer import Specials, train_characters
from unmask.diffusion.gaussian import GaussianProcess
from unmask.diffusion.gaussian_schedules import GAUSSIAN_SCHEDULES
from unmask.diffusion.method import GaussianMethod
from unmask.diffusion.spaces import Bits
from unmask.networks.config import TransformerConfig
from unmask.networks.vectors import VectorTransformer
from unmask.objectives.gaussian import GaussianDenoising
from unmask.recipes.build import build
from unmask.recipes.schema import read_recipe

SIZE = {"networks.denoiser.width": 32, "networks.denoiser.layers": 2, "text.context": 16}
UNSTARTED = {"networks.denoiser.head_start": False}


def untrained(name, **settings):
    torch.manual_seed(0)
    recipe, tokenizer = read_recipe(name), train_characters(["abcxyz"])
    task, specials = recipe.tasks[-1 if "pairs" in recipe.tasks else 0], tokenizer.specials
    parts = build(recipe.for_task(task, SIZE | UNSTARTED | settings), tokenizer)
    rows = [[specials.start, *tokenizer.encode(text), specials.end] for text in ["abc", "ca", "bbca"] * 4]
    batch = canvas_of(rows, [[0, *[1] * (len(row) - 2), 0] for row in rows], specials.pad)
    source = source_canvas([tokenizer.encode("xyz") if task == "pairs" else None] * len(rows), specials)
    return parts, replace(batch, source=source)


def gradients(name, **settings):
    parts, batch = untrained(name, **settings)
    parts.noising()(batch, torch.Generator().manual_seed(0)).backward()
    return {name: weight.grad for name, weight in parts.denoiser.named_parameters() if weight.grad is not None}


def moved_by(name, setting, **settings):
    once, twice = (gradients(name, **{setting: weight}, **settings) for weight in (1, 2))
    return {name for name in once if not torch.allclose(once[name], twice[name])}


def test_rounding_teaches_the_embeddings_and_not_the_denoiser(fp32):
    assert moved_by("diffusion-lm", "gaussian.rounding") == {"space.embedding.weight", "space.bias"}


@pytest.mark.parametrize("head", ["linear", "mixture"])
def test_the_anchor_teaches_the_denoiser(fp32, head):
    moved = moved_by("difformer", "gaussian.anchor", **{"gaussian.head": head})
    assert {"layers.0.up.weight", "space.embedding.weight"} <= moved


def test_the_embeddings_of_a_clean_source_learn(fp32):
    parts, _ = untrained("diffuseq")
    [token] = parts.tokenizer.encode("x")
    without_rounding = {"gaussian.rounding": 0, "gaussian.anchor": 1e-30, "gaussian.head": "linear"}
    table = gradients("diffuseq", **without_rounding)["space.embedding.weight"]
    assert table[token].norm() > 1e-5 > table[parts.tokenizer.encode("q")[0]].norm()


def test_a_frozen_table_stays_and_its_read_out_moves():
    parts, batch = untrained("sed")
    parts.noising()(batch, torch.Generator().manual_seed(0)).backward()
    assert parts.helpers["embedder"].embedding.weight.grad is None
    assert parts.process.space.read_out_change.grad.any()
    assert torch.equal(parts.process.space.read_out(table := parts.process.space.table()).weight, table)


def test_no_training_time_lies_below_the_clip():
    parts, _ = untrained("dinoiser")
    _, times, _ = parts.noising().draw_times(1000, torch.Generator().manual_seed(0))
    assert 0.3 < parts.process.clipped_time() <= times.min() < parts.process.clipped_time() + 0.01


def test_the_absolute_error_differs_from_the_squared():
    squared, absolute = (gradients("analog-bits", **{"process.loss": loss}) for loss in ("mean", "absolute"))
    assert not torch.allclose(squared["head.bias"], absolute["head.bias"], rtol=0.1)


def test_collapsed_embeddings_are_reported():
    parts, _ = untrained("diffusion-lm")
    assert parts.noising().fault() is None
    parts.process.space.embedding.weight.data.mul_(0.01)
    assert "collapsed" in parts.noising().fault()


@pytest.mark.parametrize("factor", [1, 3])
def test_the_bound_of_an_exact_denoiser_is_the_entropy(fp32, factor):
    """With a head of zeros and a bias of log p, a mixture is the exact denoiser of independent tokens."""
    probs, space = torch.tensor([0.5, 0.25, 0.125, 0.125]), Bits(4)
    space.frequencies.copy_(probs)
    method = GaussianMethod(head="mixture", noise_factor=factor)
    process = GaussianProcess(GAUSSIAN_SCHEDULES["cosine"], 0, space=space, method=method)
    network = VectorTransformer(TransformerConfig(width=32, layers=1), 0, 4, 8, 0, 2)
    nn.init.zeros_(network.head.weight)
    network.head.bias.data = probs.log()
    generator, rows = torch.Generator().manual_seed(0), [[0, 0, 0, 0, 1, 1, 2, 3]] * 3000
    objective = GaussianDenoising(network, process, Specials(pad=9, mask=9, start=9, end=9))
    with torch.no_grad():
        nats, count = objective.held_out(canvas_of(rows, [[1] * 8] * 3000, 0), generator)
    assert nats / count == pytest.approx(1.75 * math.log(2), rel=0.06)
