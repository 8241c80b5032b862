import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import unmask
from unmask import plugins
from unmask.diffusion.schedules import Linear
from unmask.sampling.solvers import ddim

EXAMPLE = Path(__file__).parents[1] / "examples" / "analog_trits.py"


@pytest.fixture(autouse=True)
def no_parts(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})


@pytest.mark.slow
def test_the_example_adds_a_method_in_under_fifty_lines(tmp_path, made, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("\n".join(texts := [row["text"] for row in made.reviews(500)]))
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "text.txt"), str(tmp_path / "out")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.startswith("the ")
    assert sum(one.text in texts for one in unmask.load(tmp_path / "out").generate(n=20, seed=0)) >= 12
    assert sum(len(file.read_text().splitlines()) for file in EXAMPLE.parent.glob("analog_trits.*")) < 50
    plugins._registered.clear()
    with pytest.raises(unmask.UnmaskError, match=r"needs a part from outside.*'trits' is not a space"):
        unmask.load(tmp_path / "out")


def test_a_schedule_and_a_solver_from_outside(quick_train):
    steps = []
    unmask.part("schedule", "mine")(Linear)
    unmask.part("solver", "mine")(lambda step: steps.append(step) or ddim(step))
    assert isinstance(
        quick_train(name="masked", steps=1, set={"process.schedule": "mine"}).parts.process.schedule, Linear
    )
    model = quick_train(recipe="analog-bits", steps=1, set={"process.schedule": "mine"})
    assert model.generate(solver="mine", steps=4, seed=0) == model.generate(solver="ddim", steps=4, seed=0)
    assert len(steps) == 3


def test_the_command_finds_the_parts_of_an_installed_package(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[unmask.solver]\nmine = builtins:print\n")
    (tmp_path / "mine.toml").write_text('extends = "cdcd"\nsampling = { solver = "mine" }')
    command = [sys.executable, "-m", "unmask", "recipes", "mine.toml", "--json"]
    assert '"solver": "mine"' in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
