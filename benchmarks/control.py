"""Filling, constraints, transfer and steering on real text. Each task takes a model and a file."""

import argparse
import json
import random
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import describe_machine, header, row

import unmask
from unmask.data.sources import open_source
from unmask.evaluation import classifiers
from unmask.evaluation.diversity import diversity
from unmask.evaluation.judge import Judge
from unmask.evaluation.overlap_scores import bleu, rouges

CPU = torch.device("cpu")
GPT2, OTHER_FAMILY = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCE_BREAK = re.compile(r"(?<!Mr\.)(?<!Mrs\.)(?<!Dr\.)(?<=[.!?])\s+")
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SHOWN = 6


def spread(items: list[Any], count: int) -> list[Any]:
    return items[:: max(1, len(items) // count)][:count]


def stories(model: unmask.Model, data: Path, count: int, options: dict[str, Any]) -> None:
    """The middle sentence, whose length is not given."""
    told = spread([SENTENCE_BREAK.split(text) for text in open_source(data).iterate_texts()], count)
    lefts, middles, rights = zip(*((" ".join(one[:2]), one[2], " ".join(one[3:])) for one in told), strict=True)
    continued = unmask.load(GPT2).generate(lefts, length=24, temperature=0)
    filled = model.fill([f"{left} ___ {right}" for left, right in zip(lefts, rights, strict=True)], **options)
    ways = {
        "Filled": [result.blanks[0] for result in filled],
        "GPT-2, greedy": [SENTENCE_BREAK.split(result.text.strip())[0] for result in continued],
        "The real sentence": middles,
    }
    judge = Judge(OTHER_FAMILY, CPU)
    header("Middle", "ROUGE-L", "Perplexity of the story", "Words")
    for name, own in ways.items():
        rouge, wholes = (
            rouges(own, [[one] for one in middles])["rouge_l"],
            map(" ".join, zip(lefts, own, rights, strict=True)),
        )
        row(
            name,
            f"{rouge.value:.1f} ({rouge.interval[0]:.1f} to {rouge.interval[1]:.1f})",
            f"{judge.read(list(wholes)).perplexity:.1f}",
            f"{fmean(len(one.split()) for one in own):.1f}",
        )
    for left, middle, right in zip(lefts[:SHOWN], ways["Filled"], rights, strict=False):
        print(f"{left} [{middle}] {right}")


def keywords(model: unmask.Model, data: Path, count: int, options: dict[str, Any]) -> None:
    """Three words of a real sentence, which have four letters or more."""
    rng, sentences = (
        random.Random(0),
        [sentence for text in open_source(data).iterate_texts() for sentence in SENTENCE_BREAK.split(text)],
    )
    pools = [sorted({word for word in sentence.split() if re.fullmatch("[a-z]{4,}", word)}) for sentence in sentences]
    sets = [rng.sample(pool, 3) for pool in spread([pool for pool in pools if len(pool) >= 3], count)]
    held = [model.generate(include=words, **options | {"seed": seed})[0].text for seed, words in enumerate(sets)]
    free, judge = [result.text for result in model.generate(n=len(sets), **options)], Judge(GPT2, CPU)
    header("Texts", "All three present", "Perplexity", "Entropy")
    for name, texts in {"With keywords": held, "Free": free, "Real": spread(sentences, count)}.items():
        present = fmean(
            all(re.search(rf"\b{word}\b", text) for word in words) for words, text in zip(sets, texts, strict=False)
        )
        row(name, f"{present:.0%}", f"{judge.read(texts).perplexity:.0f}", f"{diversity(texts)['entropy']:.2f}")
    print(
        *(f"{words}: {text!r}" for words, text in zip(sets[:SHOWN], held, strict=False)),
        *map(repr, free[:SHOWN]),
        sep="\n",
    )


def transfer(model: unmask.Model, data: Path, count: int, options: dict[str, Any]) -> None:
    """To the other of two labels. Without references, BLEU is against the source."""
    rows = spread([json.loads(line) for line in data.read_text("utf-8").splitlines()], count)
    labels = sorted({one["label"] for one in rows})
    rows.sort(key=lambda one: one["label"])
    sources, wanted = (
        [one.get("source") or one["text"] for one in rows],
        [labels[one["label"] == labels[0]] for one in rows],
    )
    references = [one.get("references", [source]) for one, source in zip(rows, sources, strict=True)]
    rewritten = [
        result.text
        for label in reversed(labels)
        for result in model.rewrite(
            [text for text, own in zip(sources, wanted, strict=True) if own == label], label=label, **options
        )
    ]
    teller = classifiers.Pretrained(SENTIMENT, labels, CPU)
    header("Texts", "Have the other label", "BLEU")
    for name, texts in {
        "Rewritten": rewritten,
        "Copied": sources,
        "References": [own[0] for own in references],
    }.items():
        row(
            name, f"{fmean(map(str.__eq__, teller.predict(texts), wanted)):.1%}", f"{bleu(texts, references).value:.1f}"
        )
    print(*(f"{old} → {new}" for old, new in spread(list(zip(sources, rewritten, strict=True)), 3 * SHOWN)), sep="\n")


def steering(model: unmask.Model, data: Path, count: int, options: dict[str, Any]) -> None:
    """Away from negative sentiment, as judged by a logistic regression on the file's texts."""
    examples = spread(list(open_source(data).iterate_examples()), 50_000)
    teller = classifiers.Linear([example.texts[0] for example in examples], [example.condition for example in examples])
    header("Texts", "Negative", "Self-BLEU", "Seconds", "First")
    for name, own in {"Free": {"seed": 0}, "Steered": {"classifier": SENTIMENT, "away": "negative"} | options}.items():
        start = time.perf_counter()
        texts = [result.text for result in model.generate(n=count, **own)]
        seconds, found = time.perf_counter() - start, teller.predict(texts)
        row(
            name,
            f"{found.count('negative') / count:.1%}",
            f"{diversity(texts)['self_bleu']:.1f}",
            f"{seconds:.0f}",
            " / ".join(texts[:SHOWN]),
        )


def cost(model: unmask.Model, data: Path, count: int, options: dict[str, Any]) -> None:
    """One call with each constraint, in turns with a free one. The first call also compiles the automaton."""
    common = sorted({word for text in open_source(data).iterate_texts() for word in re.findall("[a-z]{3,}", text)})[
        :1000
    ]
    ways: dict[str, dict[str, Any]] = {
        "Free": {},
        "Three phrases": {"include": ["dog", "red ball", "park"]},
        f"{len(common):,} bans": {"ban": common},
        "A pattern": {"pattern": r"[A-Z][a-z]+( [a-z]+){4,12}\."},
        "A schema": {"schema": PERSON},
    }
    model.generate(**options)
    seconds, peaks, texts = {name: list[float]() for name in ways}, {}, {}
    for seed in range(count):
        for name, own in ways.items():
            start = time.perf_counter()
            texts[name] = model.generate(**own | options | {"seed": seed})[0].text
            seconds[name].append(time.perf_counter() - start)
            peaks.setdefault(name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
    header(
        "Constraint", "First call, s", "Later calls, s", "Times a free call", "Peak over a free call's, MB", "Last text"
    )
    for name, (first, *later) in seconds.items():
        row(
            name,
            f"{first:.2f}",
            f"{fmean(later):.2f}",
            f"{fmean(later) / fmean(seconds['Free'][1:]):.2f}",
            f"{peaks[name] - peaks['Free']:.0f}",
            repr(texts[name]),
        )


TASKS: dict[str, Callable[[unmask.Model, Path, int, dict[str, Any]], None]] = {
    task.__name__: task for task in (stories, keywords, transfer, steering, cost)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("-m", "--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--options", type=json.loads, default={}, help="Sampling options, as JSON.")
    arguments = parser.parse_args()
    describe_machine()
    TASKS[arguments.task](
        unmask.load(arguments.model, CPU), arguments.data, arguments.count, {"seed": 0} | arguments.options
    )


if __name__ == "__main__":
    main()
