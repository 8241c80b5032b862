"""Whether texts repeat themselves, one another, or the training text. Words and punctuation marks are the units."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from sacrebleu.metrics import BLEU

from unmask.text.overlap import ORDERS, Grams, ngrams, words

# Self-BLEU and the distinct shares depend on the number of texts, so they are taken over at most this many.
MOST_TEXTS = 1000
COPIED_RUN = 8


def evenly(count: int, most: int) -> list[int]:
    """At most `most` indices, spread over `count`, so that a sorted file is fairly sampled."""
    return [index * count // min(count, most) for index in range(min(count, most))]


def diversity(texts: Sequence[str]) -> dict[str, float]:
    """All are percentages, but for the entropy in nats."""
    rows = [words(texts[index], marks=True) for index in evenly(len(texts), MOST_TEXTS)]
    grams = [[ngrams(row, order) for order in ORDERS] for row in rows]
    figures = {"self_bleu": _self_bleu(grams)}
    for order in (1, 2, 4):
        own = [text[order - 1] for text in grams]
        figures[f"distinct_{order}"] = 100 * len(set().union(*own)) / max(1, sum(map(Counter.total, own)))
    return figures | {
        "entropy": fmean(entropy(text[0].values()) for text in grams),
        "repetition": 100 * fmean(1 - len(text[2]) / text[2].total() if text[2] else 0 for text in grams),
        "words": fmean(map(len, rows)),
    }


def entropy(counts: Iterable[int]) -> float:
    total = sum(counts := list(counts))
    return sum(count / total * math.log(total / count) for count in counts)


def _self_bleu(texts: list[list[Grams]]) -> float:
    """The mean BLEU of each text with all the others as references (Zhu et al. 2018), without a brevity penalty."""
    highest: dict[tuple[str, ...], list[int]] = {}
    for gram, count in (item for text in texts for grams in text for item in grams.items()):
        highest[gram] = sorted([*highest.get(gram, [0]), count])[-2:]

    def score(text: list[Grams]) -> float:
        # The second highest count of an n-gram is the most that any other text has, where this one has the highest.
        matched = [sum(min(count, highest[gram][0]) for gram, count in grams.items()) for grams in text]
        return float(
            BLEU.compute_bleu(matched, [grams.total() for grams in text], 1, 1, "exp", effective_order=True).score
        )

    return fmean(map(score, texts))


def training_overlap(groups: Sequence[Sequence[str]], training: Iterable[str]) -> list[dict[str, float]]:
    """For each group, the percentage of texts that are training texts, and of runs of eight words that are in one."""
    rows = [[tuple(words(text, marks=True)) for text in group] for group in groups]
    runs = [sum((ngrams(row, COPIED_RUN) for row in group), Grams()) for group in rows]
    unseen_rows, unseen_runs = {row for group in rows for row in group}, {run for grams in runs for run in grams}
    for text in training:
        row = tuple(words(text, marks=True))
        unseen_rows.discard(row)
        unseen_runs.difference_update(row[start : start + COPIED_RUN] for start in range(len(row) - COPIED_RUN + 1))
    return [
        {
            "train_copies": 100 * fmean(row not in unseen_rows for row in group),
            "train_overlap": 100 * sum(n for run, n in grams.items() if run not in unseen_runs) / max(1, grams.total()),
        }
        for group, grams in zip(rows, runs, strict=True)
    ]
