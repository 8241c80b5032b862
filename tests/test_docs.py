"""The manual's commands parse, its links lead somewhere, and its examples run on tiny stand-ins."""

import csv
import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from string import Template

import huggingface_hub
import pytest
import torch
import transformers
from typer.main import get_command

import unmask
from unmask.cli import options
from unmask.cli.app import app
from unmask.recipes.schema import read_recipe
from unmask.sampling.options import Request, Sampling, read_options
from unmask.text.stories import stories
from unmask.training import loop

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
PLACEHOLDERS = {"M": "5"}

# These need real data sets, a hub, a server or a launcher, so their commands are only parsed.
NOT_RUN = {"benchmarks.md", "ecosystem.md", "scaling.md", "serving.md"}
# These commands time a model many times over, which takes seconds even for a tiny one.
SLOW = ("compare", "eval")
# What a page takes as already trained, and from which file. The first is also its `model` in Python.
GIVEN = {
    "README.md": {"runs/de-en/masked": "pairs.jsonl"},
    "control.md": {"runs/reviews": "reviews.csv"},
    "evaluation.md": {"runs/de-en": "pairs.jsonl"},
    "sampling.md": {"runs/news": "data.txt"},
    "scoring.md": {"runs/news": "data.txt"},
    "speed.md": {"runs/news": "data.txt"},
}
TINY = {"networks.denoiser.width": 32, "networks.denoiser.layers": 1}


def commands_in(language, code):
    """The arguments of each `unmask` in a block of shell, also after `&&` or a launcher's `-m`."""
    variables, lines = {}, code.replace("\\\n", " ").splitlines()
    for line in [line[2:] for line in lines if line.startswith("$ ")] if language == "console" else lines:
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        for start in (place + 1 for place, word in enumerate(words) if word == "unmask"):
            if start == 1 or words[start - 2] in ("&&", "|", "-m"):
                stop = next((place for place in range(start, len(words)) if words[place] in ("&&", "|")), None)
                yield [PLACEHOLDERS.get(word, word) for word in words[start:stop]]


def examples_in(path):
    """In the page's order: a list for each command, and a string for each block of Python."""
    for language, code in FENCE.findall(path.read_text("utf-8")):
        if language == "python":
            yield code
        elif language in ("sh", "bash", "console"):
            yield from commands_in(language, code)


def redirected(command):
    return (command[:-2], command[-1]) if command[-2:-1] == [">"] else (command, None)


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.+)", prose(path), re.M)
    names = [re.sub(r"[^\w -]|\]\(.*?\)", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{seen}" if (seen := names[:place].count(name)) else name for place, name in enumerate(names)}


EXAMPLES = {name: list(examples_in(path)) for name, path in PAGES.items()}
COMMANDS = [(name, one) for name, examples in EXAMPLES.items() for one in examples if isinstance(one, list)]
RUN = {name: examples for name, examples in EXAMPLES.items() if examples and name not in NOT_RUN}


def test_the_examples_are_found():
    run = [example for examples in RUN.values() for example in examples]
    assert len(COMMANDS) >= 70
    assert sum(example[0] in ("generate", "fill", "rewrite", "score") for example in run) >= 30
    assert sum(isinstance(example, str) for example in run) >= 10


@pytest.fixture(scope="module")
def commands():
    return get_command(app).commands


@pytest.mark.parametrize(("page", "command"), COMMANDS, ids=[f"{page}-{command[0]}" for page, command in COMMANDS])
def test_a_command_parses(commands, page, command):
    (name, *arguments), _ = redirected(command)
    assert name in commands
    given = commands[name].make_context(name, arguments).params
    # To the parser these are any strings, so they go through the checks that the command makes next.
    if "order" in given:
        read_options({key: given.get(key) for key in Request.model_fields | Sampling.model_fields}, Sampling())
    if name in ("train", "compare"):
        names = (given.get("recipe") or given.get("recipes") or "masked").split(",")
        for recipe in (read_recipe(one) for one in names if not one.endswith(".toml")):
            fitting = []
            for task in recipe.tasks:
                with suppress(unmask.UnmaskError):
                    fitting.append(recipe.for_task(task, options.settings(given["set_"])))
            assert fitting, f"{recipe.name} takes {given['set_']} for no task"


def test_the_benchmarks_that_are_named_exist():
    named = {name for path in PAGES.values() for name in re.findall(r"benchmarks/\w+\.py", path.read_text("utf-8"))}
    assert len(named) >= 10
    assert not [name for name in named if not (ROOT / name).is_file()]


def test_links_and_anchors_resolve():
    links = [
        (path, *link.partition("#")[::2])
        for path in PAGES.values()
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(path)))
        if not re.match(r"\w+:", link)
    ]
    broken = []
    for path, file, anchor in links:
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path.name}: {file}#{anchor}")
    assert len(links) >= 100
    assert not broken


@pytest.fixture(scope="module")
def downloads(tmp_path_factory, hub_folders, decoder_folders):
    """A tiny model for each hub id. A folder of that name is found before the hub is asked."""
    classifier, labels = tmp_path_factory.mktemp("classifier"), {0: "NEGATIVE", 1: "POSITIVE"}
    torch.manual_seed(0)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(hub_folders["distilbert"], id2label=labels)
    stock.save_pretrained(classifier)
    transformers.AutoTokenizer.from_pretrained(hub_folders["distilbert"]).save_pretrained(classifier)
    return {
        "answerdotai/ModernBERT-base": hub_folders["modernbert"],
        "distilbert/distilbert-base-uncased": hub_folders["distilbert"],
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
        "distilbert/distilgpt2": decoder_folders["gpt2"],
        "distilbert/distilroberta-base": hub_folders["roberta"],
        "facebook/bart-base": decoder_folders["bart"],
        "google-bert/bert-base-uncased": hub_folders["bert"],
        "HuggingFaceTB/SmolLM2-135M-Instruct": decoder_folders["llama"],
    }


@pytest.fixture
def workplace(tmp_path, monkeypatch, downloads, made, jsonl):
    """A current folder with the files and models that the manual names, and no way to the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, folder in downloads.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    pairs, moods = made.pairs(40), {"Happy": "positive", "Sad": "negative"}
    texts = dict.fromkeys(["data.txt", "plain.txt", "reviews.txt", "stories.txt"], "\n".join(stories(40))) | {
        "cliches.txt": "at the end of the day\n",
        "german.txt": "Ein Hund.\nZwei Katzen.\n",
        "letter.txt": "Dear Ms Lee,\n\nMia walked to the ___.\n",
        "person.json": json.dumps(
            {"type": "object", "properties": {"tall": {"type": "boolean"}}, "required": ["tall"]}
        ),
        **dict.fromkeys(["train.de", "valid.de"], "\n".join(row["target"] for row in pairs)),
        **dict.fromkeys(["train.en", "valid.en"], "\n".join(row["source"] for row in pairs)),
        "prompts.txt": "Mia\nTom\n",
        "valid.txt": "\n".join(stories(2, seed=1)),
    }
    for name, text in texts.items():
        Path(name).write_text(text, "utf-8")
    for name, rows in {"pairs.jsonl": pairs, "test.jsonl": pairs[:2]}.items():
        jsonl(name, rows)
    turns = [zip(["user", "assistant"], row.values(), strict=True) for row in pairs]
    jsonl("chats.jsonl", [{"messages": [{"role": role, "content": text} for role, text in one]} for one in turns])
    tables = {
        "pairs.csv": [row | {"German": row["target"], "English": row["source"]} for row in pairs],
        "reviews.csv": [row | {"label": moods[row["label"]]} for row in made.reviews(60)],
    }
    for name, rows in tables.items():
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


@pytest.fixture
def few_steps(monkeypatch, made):
    """Training as the example asks for it, but with a tiny network and budget."""

    def shortened(job, context, **fixed):
        size = {"training.batch_tokens": 256, "text.context": context}

        def run(data, out, **asked):
            data = made.pairs(40) if isinstance(data, list) and ... in data else data
            settings = size | ({} if asked.get("from_") else TINY) | asked.get("set", {})
            if "networks.denoiser.source_encoder" in settings:
                settings["text.source_context"] = 64  # the stand-in for BERT has few positions
            return job(data, out, **asked | fixed | {"minutes": None, "set": settings})

        return run

    # A page may train into one folder twice, to show the command and then the call.
    monkeypatch.setattr(unmask, "train", shortened(unmask.train, 64, steps=6, overwrite=True))
    monkeypatch.setattr(unmask, "compare", shortened(unmask.compare, 8, steps=6, curves=False))
    distill = unmask.distill
    monkeypatch.setattr(
        unmask, "distill", lambda *given, **asked: distill(*given, **asked | {"minutes": None, "steps": 2})
    )
    monkeypatch.setattr(loop, "write_plot", lambda *_: None)  # it takes longer than the steps


@pytest.mark.parametrize("page", RUN)
def test_the_examples_of_a_page_run_in_order(page, cli, workplace, few_steps):
    models = [unmask.train(data, out) for out, data in GIVEN.get(page, {}).items()]
    names = {"unmask": unmask} | ({"model": models[0]} if models else {})
    for example in RUN[page]:
        if isinstance(example, str):
            exec(compile(example, page, "exec"), names)
            continue
        arguments, file = redirected(example)
        if arguments[0] in SLOW:
            continue
        status, out, errors = cli(*arguments)
        assert (status, bool(out)) == (0, True), f"unmask {shlex.join(arguments)}\n{errors}"
        if file:
            Path(file).write_text(out, "utf-8")
