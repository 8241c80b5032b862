"""A left-to-right language model as the judge of open text: its perplexity, and MAUVE over its states."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.data.canvas import by_size, canvas_of, longest_first
from unmask.data.text_encoder import HuggingFaceTextEncoder
from unmask.errors import UnmaskError
from unmask.networks.pretrained.loading import load_for_inference
from unmask.networks.pretrained.truncation import TruncationReporter

DEFAULT_JUDGE = "openai-community/gpt2"
BATCH_TOKENS, LONGEST_TEXT = 1024, 1024
FEWEST_FOR_MAUVE, MAUVE_SCALE, CLUSTERINGS = 20, 5, 5


@dataclass(frozen=True)
class Reading:
    perplexity: float
    states: NDArray[np.float32]
    """At each text's last token."""


class Judge:
    def __init__(self, name: str, device: torch.device) -> None:
        self.model, self.tokenizer = load_for_inference(name, "AutoModelForCausalLM", "judge", device)
        self.name = name
        self._text_encoder = HuggingFaceTextEncoder(self.tokenizer)
        if self._sees_ahead():
            raise UnmaskError(f"'{name}' sees both ways, so it cannot judge. Choose a model such as GPT-2.")
        self.start = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        self.limit = min(LONGEST_TEXT, getattr(self.model.config, "max_position_embeddings", LONGEST_TEXT))
        self._truncation_reporter = TruncationReporter("judge", self.limit)

    @torch.no_grad()
    def _sees_ahead(self) -> bool:
        first, second = self.model(torch.tensor([[5, 6], [5, 7]], device=self.model.device)).logits[:, 0]
        return not torch.allclose(first, second, rtol=1e-4, atol=1e-3)

    @torch.no_grad()
    def read(self, texts: Sequence[str]) -> Reading:
        rows = [[self.start, *token_ids] for token_ids in self._text_encoder.encode_batch(texts)]
        self._truncation_reporter.check_lengths(map(len, rows))
        rows = [row[: self.limit] for row in rows]
        order, nats, states = longest_first([len(row) for row in rows]), 0.0, {}
        for span in by_size([len(rows[index]) for index in order], BATCH_TOKENS):
            batch = [rows[index] for index in order[span]]
            canvas = canvas_of(batch, batch, self.start).to(self.model.device)
            output = self.model(canvas.tokens, attention_mask=canvas.present.long(), output_hidden_states=True)
            for row, index in enumerate(order[span]):
                last = len(rows[index]) - 1
                wanted = canvas.tokens[row, 1 : last + 1]
                nats += torch.nn.functional.cross_entropy(output.logits[row, :last], wanted, reduction="sum").item()
                states[index] = output.hidden_states[-1][row, last].cpu().numpy().copy()
        count = sum(len(row) - 1 for row in rows)
        return Reading(math.exp(nats / max(1, count)), np.stack([states[index] for index in range(len(rows))]))


def mauve(one: NDArray[np.float32], other: NDArray[np.float32]) -> float | None:
    """How alike two sets of states are, from 0 to 100 (Pillutla et al. 2021). None for too few."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize

    if (fewest := min(len(one), len(other))) < FEWEST_FOR_MAUVE:
        return None
    clusters, areas = fewest // 10, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # identical texts leave fewer distinct points than clusters
        points = PCA(0.9).fit_transform(normalize(np.concatenate([one, other])))
        for seed in range(CLUSTERINGS):
            found = KMeans(clusters, random_state=seed).fit_predict(points)
            shares = (np.bincount(part, minlength=clusters) / len(part) for part in np.split(found, [len(one)]))
            areas.append(frontier_area(*shares))
    return 100 * float(np.mean(areas))


def frontier_area(p: NDArray[np.float64], q: NDArray[np.float64]) -> float:
    """The area under the curve (exp(-c·KL(q‖r)), exp(-c·KL(p‖r))) as r runs over the mixtures of p and q."""
    weights = np.linspace(1e-6, 1 - 1e-6, 101)[:, None]
    mixtures = weights * p + (1 - weights) * q
    x, y = (np.exp(-MAUVE_SCALE * (d[d > 0] * np.log(d[d > 0] / mixtures[:, d > 0])).sum(-1)) for d in (q, p))
    return float(-np.trapezoid([0, *y, 1], [1, *x, 0]))
