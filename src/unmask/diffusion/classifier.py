"""A classifier of noisy vectors (Li et al. 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.networks.base import Network
from unmask.networks.vectors import VectorTransformer


def condition_nats(classifier: Network, features: Tensor, canvas: Canvas) -> Tensor:
    """-log p(condition | noisy text), for each token of the canvas's sources in turn.

    It writes the condition from left to right, so one network serves a label, a length or a tag for each word.
    """
    assert canvas.source and isinstance(classifier, VectorTransformer), "a classifier is our own, and has conditions"
    source = canvas.source
    scored = source.present & (torch.arange(source.present.shape[1], device=features.device) > 0)
    memory = classifier.read_vectors(features, canvas.present)
    hidden = classifier(source.tokens, source.present, flat_positions(scored), None, memory)
    return F.cross_entropy(classifier.head(hidden).float(), source.tokens[scored], reduction="none")
