"""What a finished text is worth to a user who steers: a classifier's verdict, or a function's."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.data.values import normalize_name, resolve_label
from unmask.errors import UnmaskError
from unmask.networks.pretrained.classifier import TextClassifier, load_classifier
from unmask.networks.pretrained.truncation import TruncationReporter

RewardFunction = Callable[[list[str]], Sequence[float]]


@dataclass(frozen=True)
class Verdict:
    """A classifier, and one of its labels to move toward or away from."""

    classifier: TextClassifier
    label: int
    is_wanted: bool
    truncation_reporter: TruncationReporter
    """Belongs to one call, whereas `classifier` is cached between calls."""

    @property
    def wanted(self) -> Tensor:
        return (torch.arange(len(self.classifier.labels)) == self.label) == self.is_wanted

    def log_odds(self, texts: list[str]) -> NDArray[np.float64]:
        logits = self.classifier.compute_logits(texts, self.truncation_reporter).double()
        if self.classifier.is_multi_label:  # each class is a question of its own
            return np.asarray(logits[:, self.label].numpy() * (1 if self.is_wanted else -1))
        return np.asarray((logits[:, self.wanted].logsumexp(-1) - logits[:, ~self.wanted].logsumexp(-1)).numpy())

    def __call__(self, texts: list[str]) -> Sequence[float]:
        """The log odds that each is wanted. A log probability would not tell a borderline text from a clear one."""
        return list(self.log_odds(texts))


@dataclass(frozen=True)
class Reward:
    """Steering aims at p(text) · exp(weight · function(text))."""

    function: RewardFunction
    weight: float

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float64]:
        distinct = list(dict.fromkeys(texts))
        returned = self.function(list(distinct))
        try:
            values = np.asarray(returned, float)
        except (TypeError, ValueError):
            values = np.zeros(0)
        if values.shape != (len(distinct),) or np.isnan(values).any():
            raise UnmaskError("A reward takes a list of texts, and must return a number for each.")
        by_text = dict(zip(distinct, self.weight * values.clip(-1e9, 1e9), strict=True))
        return np.array([by_text[text] for text in texts])


def read_reward(
    device: torch.device,
    weight: float | None,
    classifier: str | os.PathLike[str] | None,
    toward: object,
    away: object,
    reward: RewardFunction | None,
) -> Reward | None:
    if (classifier, toward, away, reward) == (None,) * 4:
        return None
    if not 0 <= (weight := 1.0 if weight is None else weight) < math.inf:
        raise UnmaskError("--guidance must be a number that is not negative.")
    if reward is not None:
        if not callable(reward) or (classifier, toward, away) != (None,) * 3:
            raise UnmaskError("A reward is a function of a list of texts, and takes the place of a classifier.")
        return Reward(reward, weight)
    if classifier is None or (toward is None) == (away is None):
        raise UnmaskError("To steer, give a --classifier and either --toward or --away one of its labels.")
    loaded = load_classifier(os.fspath(classifier), device)
    label = list(map(normalize_name, loaded.labels)).index(
        normalize_name(resolve_label(away if toward is None else toward, loaded.labels))
    )
    return Reward(Verdict(loaded, label, away is None, loaded.create_truncation_reporter()), weight)
