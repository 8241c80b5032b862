"""Words and their overlap between texts, in any script."""

from collections import Counter
from collections.abc import Sequence

import regex

# These scripts put no spaces between words, so each character counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = rf"[{UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+"
WORD, WORD_OR_MARK = regex.compile(_WORD, regex.V1), regex.compile(_WORD + r"|\S", regex.V1)
ORDERS = (1, 2, 3, 4)

Grams = Counter[tuple[str, ...]]


def words(text: str, marks: bool = False) -> list[str]:
    """In lower case. With `marks`, punctuation too."""
    return list((WORD_OR_MARK if marks else WORD).findall(text.lower()))


def ngrams(units: Sequence[str], order: int) -> Grams:
    return Counter(zip(*(units[start:] for start in range(order)), strict=False))


def consensus(texts: Sequence[str]) -> list[float]:
    """Each text's mean likeness to all of them, the greatest of which has the least Bayes risk.

    Likeness is the F-score of word n-grams, averaged over the orders 1 to 4.
    """
    copies = Counter(texts)
    grams = {text: [ngrams(words(text, marks=True), order) for order in ORDERS] for text in copies}

    def likeness(one: str, other: str) -> float:
        pairs = zip(grams[one], grams[other], strict=True)
        return (
            1
            if one == other
            else sum(2 * (a & b).total() / (a.total() + b.total() or 1) for a, b in pairs) / len(ORDERS)
        )

    means = {one: sum(likeness(one, other) * count for other, count in copies.items()) / len(texts) for one in copies}
    return [means[text] for text in texts]
