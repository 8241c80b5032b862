"""BLEU, chrF, ROUGE and exact match against references, with bootstrap intervals. All run from 0 to 100."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF

from unmask.text.overlap import UNSPACED, words

References = Sequence[Sequence[str]]

RESAMPLES = 1000
ROUGES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}


@dataclass(frozen=True)
class Measured:
    """A corpus score as a function of the sums of each row's statistics."""

    statistics: NDArray[np.float64]
    of_sums: Callable[[NDArray[np.float64]], float]
    signature: str = ""

    @classmethod
    def mean(cls, values: Sequence[float]) -> "Measured":
        return cls(np.array([(value, 1) for value in values], float), lambda sums: float(100 * sums[0] / sums[1]))

    @property
    def value(self) -> float:
        return self.of_sums(self.statistics.sum(0))

    @property
    def interval(self) -> list[float]:
        """Holds 95% of the scores of resampled rows."""
        rng, count = np.random.default_rng(0), len(self.statistics)
        weights = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return list(map(float, np.quantile([self.of_sums(row @ self.statistics) for row in weights], [0.025, 0.975])))


def bleu_tokenizer(references: References) -> str:
    """sacrebleu's default splits at spaces, and would take a Chinese sentence for one word."""
    sample = "".join(row[0] for row in references[:: len(references) // 1000 + 1])
    unspaced, han = (len(regex.findall(f"[{script}]", sample)) for script in (UNSPACED, r"\p{Han}"))
    if unspaced < 0.05 * len(sample):
        return "13a"
    return "zh" if han > 0.95 * unspaced else "char"


def _by_sacrebleu(metric: Any, outputs: Sequence[str], references: References) -> Measured:
    statistics = np.array(metric._extract_corpus_statistics(outputs, list(zip_longest(*references))), float)
    return Measured(
        statistics, lambda sums: metric._compute_score_from_stats(sums.tolist()).score, str(metric.get_signature())
    )


def bleu(outputs: Sequence[str], references: References, lowercase: bool = True) -> Measured:
    return _by_sacrebleu(BLEU(lowercase, force=True, tokenize=bleu_tokenizer(references)), outputs, references)


def rouges(outputs: Sequence[str], references: References) -> dict[str, Measured]:
    """F1 against the best reference, without stemming. The library's own tokenizer keeps only ASCII."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(ROUGES.values()), tokenizer=SimpleNamespace(tokenize=words))
    rows = [scorer.score_multi(wanted, output) for output, wanted in zip(outputs, references, strict=True)]
    return {name: Measured.mean([row[kind].fmeasure for row in rows]) for name, kind in ROUGES.items()}


def exact(outputs: Sequence[str], references: References) -> Measured:
    return Measured.mean([output.strip() in wanted for output, wanted in zip(outputs, references, strict=True)])


def overlap_scores(outputs: Sequence[str], references: References) -> dict[str, Measured]:
    return {
        "bleu": bleu(outputs, references, lowercase=False),
        "bleu_lowercase": bleu(outputs, references),
        "chrf": _by_sacrebleu(CHRF(), outputs, references),
        **rouges(outputs, references),
        "exact": exact(outputs, references),
    }
