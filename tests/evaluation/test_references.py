import json

import pytest

import unmask

OUTPUTS = ["Kiln serves Thai food every day.", "Loft is down by the river."]


def test_rows_with_equal_sources_are_references_of_one_source(cli, inputs):
    status, output, _ = cli("eval", inputs / "multiref.csv", "--outputs", inputs / "multiref_2.txt", "--json")
    figures = json.loads(output)
    assert (status, figures["rows"], figures["bleu"]) == (0, 2, pytest.approx(100))


def test_one_output_for_each_row_gives_the_same_score(inputs):
    figures = unmask.evaluate(inputs / "multiref.csv", outputs=[OUTPUTS[0], OUTPUTS[0], OUTPUTS[1], OUTPUTS[1]])
    assert (figures["rows"], figures["bleu"]) == (2, pytest.approx(100))


def test_wrong_output_count_names_sources_and_rows(inputs):
    with pytest.raises(unmask.UnmaskError, match=r"has 3 outputs, .* has 2 sources in 4 rows"):
        unmask.evaluate(inputs / "multiref.csv", outputs=["a", "b", "c"])


def test_each_target_file_is_a_reference(cli, inputs, write_files):
    contents = {"source": "a\nb\n", "first": f"{OUTPUTS[0]}\nNo.\n", "second": f"Never.\n{OUTPUTS[1]}\n"}
    directory = write_files(contents)
    references = ["--target-file", directory / "first", "--target-file", directory / "second"]
    output = cli("eval", directory / "source", *references, "--outputs", inputs / "multiref_2.txt", "--json")[1]
    assert json.loads(output)["exact"] == 100


def test_parallel_files_serve_compare_and_score(cli, inputs, tmp_path):
    source = inputs / "parallel/train.de"
    target = inputs / "parallel/train.en"
    options = ["--recipes", "autoregressive", "--steps", 2, "--no-curves", "--out", tmp_path, "--json"]
    status, output, _ = cli(
        "compare",
        source,
        "--target-file",
        target,
        "--valid",
        f"{source},{target}",
        "--test",
        f"{source},{target}",
        *options,
    )
    assert (status, json.loads(output)["rows"]) == (0, 9)
    status, output, _ = cli("score", source, "--target-file", target, "-m", tmp_path / "autoregressive", "--per-row")
    assert (status, len(output.splitlines())) == (0, 9)


def test_trailing_empty_lines_are_not_outputs_of_further_rows(inputs):
    assert unmask.evaluate(inputs / "multiref.csv", outputs=[*OUTPUTS, "", ""])["bleu"] == pytest.approx(100)
