"""Telling which label a text has, by a classifier that owes nothing to the model that wrote it."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import torch

from unmask.data.values import normalize_name
from unmask.errors import UnmaskError
from unmask.networks.pretrained.classifier import TextClassifier
from unmask.text.overlap import words

FOLDS = 5


class Classifier(Protocol):
    name: str

    def predict(self, texts: Sequence[str]) -> list[str]:
        """Folded labels."""

    def predict_real(self, texts: Sequence[str]) -> list[str]:
        """The same for texts of the file that is being evaluated on."""


class Pretrained:
    """A Hugging Face text classifier. Its classes match the labels by name or, where those are numbers, by index."""

    def __init__(self, name: str, labels: Sequence[str], device: torch.device) -> None:
        self.name, self.classifier = name, TextClassifier(name, device)
        self._truncation_reporter = self.classifier.create_truncation_reporter()
        named = list(map(normalize_name, self.classifier.labels))
        self.classes = named if set(map(normalize_name, labels)) <= set(named) else list(map(str, range(len(named))))
        if not set(map(normalize_name, labels)) <= set(self.classes):
            raise UnmaskError(
                f"'{name}' tells {', '.join(named[:12])} apart, but the labels are {', '.join(labels[:12])}."
            )

    def predict(self, texts: Sequence[str]) -> list[str]:
        logits = self.classifier.compute_logits(texts, self._truncation_reporter, use_mixed_precision=False)
        return [self.classes[index] for index in logits.argmax(-1).tolist()]

    predict_real = predict


class Linear:
    """Logistic regression on words and word pairs, fitted to the real texts."""

    name = "logistic regression on the real texts"

    def __init__(self, texts: Sequence[str], labels: Sequence[str]) -> None:
        self.texts, self.labels = texts, list(map(normalize_name, labels))

    def predict(self, texts: Sequence[str]) -> list[str]:
        return list(self._whole.predict(texts))

    def predict_real(self, texts: Sequence[str]) -> list[str]:
        """Each by a classifier that was fitted without it."""
        folds = {text: number % FOLDS for number, text in enumerate(dict.fromkeys(self.texts))}
        found: dict[str, str] = {}
        for fold in {folds[text] for text in texts}:
            own = [text for text in texts if folds[text] == fold]
            rest = [index for index, text in enumerate(self.texts) if folds[text] != fold]
            found |= zip(own, self._fitted(rest).predict(own) if rest else [""] * len(own), strict=True)
        return [found[text] for text in texts]

    @cached_property
    def _whole(self) -> Any:
        return self._fitted(range(len(self.texts)))

    def _fitted(self, rows: Sequence[int]) -> Any:
        from sklearn.dummy import DummyClassifier
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        texts, labels = [self.texts[row] for row in rows], [self.labels[row] for row in rows]
        features = TfidfVectorizer(tokenizer=partial(words, marks=True), token_pattern=None, ngram_range=(1, 2))
        rule = LogisticRegression(C=10, max_iter=300) if len(set(labels)) > 1 else DummyClassifier()
        return make_pipeline(features, rule).fit(texts, labels)
