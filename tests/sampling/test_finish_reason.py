import json
import pickle

import pytest
import torch

import unmask
from unmask.sampling.results import TRACED_RESULTS


@pytest.mark.parametrize("options", [{}, {"ban": "duck"}])
def test_model_without_end_token_reports_length(hub_folders, options):
    model = unmask.load(hub_folders["roberta"], "cpu")
    results = model.generate("Mia", length=2, n=TRACED_RESULTS + 1, seed=0, **options)
    assert {result.finish_reason for result in results} == {"length"}
    assert pickle.loads(pickle.dumps(results[0])).finish_reason == "length"


def test_predicted_length_reports_length_only_beyond_limit(quick_train):
    model = quick_train([f"{number:08}" for number in range(200)], tokenizer="char", steps=2)
    [complete] = model.generate(length=8, seed=0)
    [truncated] = model.generate(length=3, seed=0)
    assert (len(complete.text), complete.finish_reason) == (8, "stop")
    assert (len(truncated.text), truncated.finish_reason) == (3, "length")


@pytest.mark.parametrize("recipe", ["autoregressive", "block"])
@pytest.mark.parametrize(("end_logit", "expected"), [(100, "stop"), (-100, "length")])
def test_end_token_decides_finish_reason(quick_train, recipe, end_logit, expected):
    model = quick_train(recipe=recipe, steps=2)
    end_index = torch.tensor([model.parts.tokenizer.specials.end])
    model.parts.denoiser.head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, end_index, end_logit))
    assert model.generate("Mia", length=4, seed=0)[0].finish_reason == expected


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [("generate", "Mia", "length"), ("fill", "Mia ___ home.", "stop"), ("rewrite", "Mia went home.", "stop")],
)
def test_json_output_has_finish_reason(cli, hub_folders, command, text, expected):
    status, output, _ = cli(command, text, "-m", hub_folders["roberta"], "--steps", 2, "--json")
    assert status == 0
    assert json.loads(output)["finish_reason"] == expected
