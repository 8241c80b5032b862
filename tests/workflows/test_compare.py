import json
from functools import partial

import pytest

import unmask
from unmask.workflows import compare

SMALL = {"networks.denoiser.width": 32, "networks.denoiser.layers": 1, "training.batch_tokens": 256, "text.context": 12}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("unmask.evaluation.curve.TIMED_REQUESTS", 2)


def test_the_command_gives_a_table_a_plot_and_a_report(cli, made, jsonl, tmp_path):
    settings = [part for key, value in SMALL.items() for part in ("--set", f"{key}={value}")]
    command = "compare", jsonl("a.jsonl", made.pairs(200)), "--steps", 20, "--out", tmp_path / "out", *settings
    status, out, _ = cli(*command)
    assert status == 0
    assert [cell.strip() for cell in out.split("|")[2:4]] == ["masked", "autoregressive"]
    assert (tmp_path / "out" / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert "Samples: autoregressive" in (tmp_path / "out" / "compare.html").read_text()
    _, again, notes = cli(*command, "--json")
    assert notes.count("already done") == 2
    assert [json.loads(line)["recipe"] for line in again.splitlines()] == ["masked", "autoregressive"]


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_what_befalls_one_recipe_does_not_lose_another(made, tmp_path, monkeypatch, fault):
    trained, failing, train = [], {"autoregressive"}, compare.train

    def flaky(*arguments, recipe, **options):
        if recipe in failing:
            raise fault
        trained.append(recipe)
        return train(*arguments, recipe=recipe, **options)

    def run():
        names = ["vanilla", "autoregressive", "masked"]
        return unmask.compare(made.reviews(300), tmp_path, recipes=names, steps=10, set=SMALL, judge="none")

    monkeypatch.setattr(compare, "train", flaky)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            run()
    else:
        assert [entry.error for entry in run().values()] == [None, "MemoryError", None]
    failing.clear()
    assert all("train_copies" in entry.figures for entry in run().values())
    assert sorted(trained) == ["autoregressive", "masked", "vanilla"]


def test_mistakes_come_before_any_training(made, tmp_path):
    with pytest.raises(unmask.UnmaskError, match="no recipe 'nope'"):
        unmask.compare(made.pairs(200), tmp_path, recipes=["masked", "nope"], steps=5)
    assert not list(tmp_path.iterdir())
    unmask.compare(made.pairs(200), tmp_path, recipes=["autoregressive"], steps=5, set=SMALL)
    with pytest.raises(unmask.UnmaskError, match="other data"):
        unmask.compare(made.pairs(200, seed=1), tmp_path, recipes=["autoregressive"], steps=5, set=SMALL)


def test_a_smaller_budget_or_a_changed_recipe_is_refused_and_nothing_is_lost(made, tmp_path):
    recipe, out = tmp_path / "mine.toml", tmp_path / "out"
    recipe.write_text("")
    run = partial(unmask.compare, made.pairs(200), out, recipes=[recipe], set=SMALL)
    run(steps=6)
    saved = (out / "compare.json").read_text()
    with pytest.raises(unmask.UnmaskError, match="budget of 6 steps"):
        run(steps=5)
    recipe.write_text("process.time_power = 2")
    with pytest.raises(unmask.UnmaskError, match="recipe has changed"):
        run(steps=6)
    assert (out / "compare.json").read_text() == saved
