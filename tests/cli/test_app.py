import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from unmask.cli.terminal import inert


def rows(output):
    return [json.loads(line) for line in output.splitlines()]


def test_train_prints_a_path_that_works(cli, story_file, tmp_path):
    status, out, notes = cli("train", story_file, "--out", tmp_path, "--steps", 5, "--set", "process.schedule=cosine")
    assert status == 0
    assert "one per line" in notes
    assert "unigram" in notes
    assert cli("generate", "-m", out.strip())[1].strip()


def test_generate(cli, story_folder, model):
    status, out, notes = cli("generate", "Mia", "-m", story_folder, "-n", 2, "--seed", 4, "--json", "--device", "cpu")
    assert (status, notes) == (0, "")
    assert rows(out) == [vars(result) for result in model.generate("Mia", n=2, seed=4)]
    plain = cli("generate", "Mia", "-m", story_folder, "-n", 2, "--seed", 4, "--device", "cpu")[1]
    assert plain.splitlines() == ["Mia" + row["text"] for row in rows(out)]


def test_fill_from_standard_input(cli, story_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Mia ___ home.\r\n\r\n___ met a ___.\r\n")))
    filled = rows(cli("fill", "--input", "-", "-m", story_folder, "--json")[1])
    assert [(row["index"], len(row["blanks"])) for row in filled] == [(0, 1), (1, 0), (2, 2)]
    assert set(filled[0]) == {"index", "text", "calls", "finish_reason", "blanks", "confidence"}


def test_a_document_comes_back_byte_for_byte(cli, story_folder, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"  Title\r\n\r\nMia walked to the ___{1}.\r\n")
    out = cli("fill", "--document", tmp_path / "a.txt", "-m", story_folder)[1]
    assert out.startswith("  Title\r\n\r\nMia walked to the ")
    assert out.endswith(".\r\n")


def test_score(cli, story_folder, tmp_path):
    (tmp_path / "a.csv").write_text("id;Story\n1;Mia left.\n2;Tom was calm.\n")
    command = "score", tmp_path / "a.csv", "-m", story_folder, "--column", "text=story", "--json"
    (total,) = rows(cli(*command)[1])
    assert set(total) == {"nats_per_token", "bits_per_byte", "stderr", "tokens", "bound"}
    assert total["bound"] is True
    assert sum(row["tokens"] for row in rows(cli(*command, "--per-row")[1])) == total["tokens"]


def test_recipes(cli):
    tasks = {row["name"]: row["tasks"] for row in rows(cli("recipes", "--json")[1])}
    assert (len(tasks), tasks["masked"], tasks["diff-glat"]) == (27, ["text", "label", "pairs"], ["pairs"])
    assert 'schedule = "cosine"' in cli("recipes", "vanilla")[1]


@pytest.mark.parametrize("own", [False, True])
def test_demo(cli, story_file, own):
    status, out, notes = cli("demo", *[story_file] * own, "--minutes", 0.02)
    assert status == 0
    assert len(out.splitlines()) >= 6
    assert "___" in notes
    assert "___" not in out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train empty.txt --out new", "empty"),
        ("train binary.txt --out new", "binary"),
        ("train tiny.txt --out new", "too small"),
        ("train missing.txt --out new", "No such file"),
        ("train tiny.txt --out new --minutes 1 --steps 1", "not both"),
        ("train tiny.txt --out new --minutes -1", "minutes"),
        ("train tiny.txt --out new --recipe nope", "masked, mdlm"),
        ("train tiny.txt --out new --set oops", "NAME=VALUE"),
        ("train tiny.txt --out tiny.txt", "already exists"),
        ("fill hello", "no blank"),
        ("fill", "Give a text"),
        ("fill ___ --input tiny.txt", "one way only"),
        ("generate --length 1000000000", "length"),
        ("generate --input empty.txt", "empty"),
        ("generate -m ./nothing", "no model at"),
        ("generate --device tpu", "no device"),
    ],
)
def test_mistakes(cli, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty": b"", "binary": bytes(range(256)) * 9, "tiny": b"hello"}.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    status, out, notes = cli(*command.split())
    assert (status, out, notes.count("\n")) == (2, "", 1)
    assert cause in notes
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", ["--help", "recipes", "fill hello", "generate --order x"])
def test_help_and_early_mistakes_need_no_pytorch(command):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "unmask", *command.split()], capture_output=True, text=True
    )
    assert "typer" in run.stderr
    assert " torch" not in run.stderr


def test_control_characters_cannot_drive_the_terminal():
    assert inert("a\x1b[2J\x9b\rb\n\té") == "a\\x1b[2J\\x9b\\x0db\n\té"


def test_generate_from_a_table_of_sources(cli, pair_folder, tmp_path):
    (tmp_path / "a.csv").write_text("Source;Target\none two;?\n;?\nsix five four;?\n")
    status, out, notes = cli("generate", "--input", tmp_path / "a.csv", "-m", pair_folder)
    assert (status, out.splitlines()) == (0, ["eins zwei", "", "sechs fünf vier"])
    assert notes.count("1 inputs are empty") == 1
    assert "Give the source" in cli("generate", "-m", pair_folder)[2]


def test_each_prompt_is_printed_with_its_own_texts(cli, label_folder, tmp_path):
    (tmp_path / "a.txt").write_text("the soup\nthe tea\n")
    out = cli("generate", "--input", tmp_path / "a.txt", "-m", label_folder, "-n", 2, "--label", "sad")[1]
    assert [line.split()[1] for line in out.splitlines()] == ["soup", "soup", "tea", "tea"]


def test_a_late_prompt_that_is_too_long_stops_the_job_before_it_starts(cli, story_folder, tmp_path):
    (tmp_path / "a.txt").write_text("Mia\n\n" * 600 + "Mia walked " * 200)
    status, out, notes = cli("generate", "--input", tmp_path / "a.txt", "-m", story_folder)
    assert (status, out) == (2, "")
    assert "600 inputs are empty" in notes
    assert "Prompt 601" in notes


def test_the_demo_refuses_pairs_before_it_trains(cli, made, jsonl):
    status, _, notes = cli("demo", jsonl("a.jsonl", made.pairs(50)))
    assert (status, "no column 'text'" in notes, "Training" in notes) == (2, True, False)


def test_the_manuals_table_of_recipes_is_the_one_that_their_files_give(cli):
    status, out, _ = cli("recipes", "--table")
    assert (status, out.count("\n")) == (0, 29)
    assert out in (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
