import json

import pytest

from unmask.cli.terminal import emit_results
from unmask.sampling.results import Result


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("blank_lines.txt", ["Ana met Bo", "", "Oslo and Lima", "", "Acme called Gus"]),
        ("stray_cr.txt", ["Ana met Bo", "Oslo and Lima", "Acme called Gus"]),
    ],
)
def test_output_line_n_belongs_to_input_line_n(cli, inputs, story_folder, pair_folder, name, prompts):
    lines = cli("generate", "--input", inputs / name, "-m", story_folder, "--length", 3)[1].splitlines()
    assert [line[: len(prompt) or None] for line, prompt in zip(lines, prompts, strict=True)] == prompts
    lines = cli("generate", "--input", inputs / name, "-m", pair_folder)[1].splitlines()
    assert list(map(bool, lines)) == list(map(bool, prompts))


@pytest.mark.parametrize("command", ["generate", "rewrite"])
def test_json_index_is_that_of_the_input_line(cli, inputs, story_folder, command):
    output = cli(command, "--input", inputs / "blank_lines.txt", "-m", story_folder, "-n", 2, "--json")[1]
    results = [json.loads(line) for line in output.splitlines()]
    assert [result["index"] for result in results] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert [result["text"] for result in results[2:4]] == ["", ""]


def test_score_per_row_keeps_the_lines_of_its_input(cli, inputs, story_folder):
    command = ["score", inputs / "blank_lines.txt", "-m", story_folder, "--per-row"]
    assert [json.loads(line)["index"] for line in cli(*command, "--json")[1].splitlines()] == [0, 2, 4]
    assert list(map(bool, cli(*command)[1].splitlines())) == [True, False, True, False, True]


def test_result_with_line_breaks_takes_one_line(capsys):
    emit_results(lambda watch: [Result(0, "a\nb", 1), Result(1, "c", 1)], total=2, single_line=True)
    assert capsys.readouterr().out == "a b\nc\n"


def test_encoding_applies_to_input_files(cli, write_files, story_folder):
    path = write_files({"a.txt": "Zażółć ___{1}.".encode("latin2")}) / "a.txt"
    for option in ("--input", "--document"):
        assert cli("fill", option, path, "--encoding", "latin2", "-m", story_folder)[1].startswith("Zażółć ")
