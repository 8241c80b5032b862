"""The negative log-likelihood of texts: exact where a model reads left to right, and otherwise an upper bound."""

import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.data.corpus import Corpus, Tokens
from unmask.data.tokenizer import Tokenizer
from unmask.data.windows import windows
from unmask.networks.hardware import mixed_precision
from unmask.objectives.next_token import NextToken
from unmask.objectives.noising import Noising
from unmask.sampling.lengths import LengthModel, Room, any_length_log_prob
from unmask.sampling.sampler import Sampler

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]

STRATA = 2
MIN_DRAWS, MAX_DRAWS = 4, 64
# Parameters times tokens that a default call may spend before it settles for fewer draws: some seconds of a CPU.
DEFAULT_WORK = 5e11


@dataclass(frozen=True)
class Score:
    nats_per_token: float
    bits_per_byte: float
    stderr: float
    """Of `nats_per_token`, from the random masks. It shrinks with more draws."""
    tokens: int
    bound: bool = True
    """False for an exact likelihood."""
    rows: list["Score"] = field(default_factory=list, repr=False)
    """The same for each text, where `per_row` asked for it."""
    index: int | None = field(default=None, repr=False)
    """For one of `rows`, the index of its line or row in the data, counting empty ones."""

    @classmethod
    def of(cls, nats: float, variance: float, tokens: int, size_bytes: int) -> "Score":
        count = max(1, tokens)
        return cls(nats / count, nats / size_bytes / math.log(2), math.sqrt(variance) / count, tokens)


def score_corpus(
    sampler: Sampler,
    ending: LengthModel | Room | None,
    objective: NextToken | Noising,
    corpus: Corpus,
    tokens: Tokens,
    *,
    per_row: bool,
    seed: int,
    draws: int | None,
    progress: Callable[[float], None],
) -> Score:
    """A text pays for its tokens, for its length or its end token, and for whatever its tokens leave out."""
    if tokens.running:
        ending = None
    exact = isinstance(objective, NextToken)
    if isinstance(objective, NextToken):
        nats = exact_nats(sampler, objective, tokens, progress)
        variances = 0 * nats
    else:
        draws = draws or int(
            np.clip(DEFAULT_WORK / sampler.network.size / tokens.total_with_sources, MIN_DRAWS, MAX_DRAWS)
        )
        nats, variances = text_bounds(sampler, objective.eval(), tokens, draws, seed, progress)
    if isinstance(ending, LengthModel):
        nats -= ending.log_prob(tokens, sampler.tokenizer.specials)
    elif not ending:
        nats -= any_length_log_prob(tokens.lengths)
    spelling, sizes = spelling_costs(corpus, tokens, sampler.tokenizer)
    columns = nats + spelling, variances, tokens.lengths, sizes
    table = zip(corpus.row_indices, *(column.tolist() for column in columns), strict=True) if per_row else ()
    rows = [replace(Score.of(*row), bound=not exact, index=row_index) for row_index, *row in table]
    return replace(Score.of(*(column.sum().item() for column in columns)), bound=not exact, rows=rows)


@torch.no_grad()
def exact_nats(sampler: Sampler, objective: NextToken, tokens: Tokens, progress: Callable[[float], None]) -> Floats:
    """Each text's negative log-likelihood, computed in float32 on every device."""
    cut = windows(tokens, sampler.context)
    nats = np.zeros(len(cut.texts))
    for rows in cut.batches(sampler.batch_tokens):
        nats[rows] = objective.nats(cut.canvas(rows, sampler.tokenizer.specials, lead=True)).numpy()
        progress(min(1, rows.stop / len(nats)))
    return np.bincount(cut.texts, nats, len(tokens.lengths)).astype(float)


@torch.no_grad()
def text_bounds(
    sampler: Sampler, objective: Noising, tokens: Tokens, draws: int, seed: int, progress: Callable[[float], None]
) -> tuple[Floats, Floats]:
    """Each text's bound on -log p(tokens | length), and the variance of that estimate.

    A long text is the product of its windows. The draws form independent pairs, each with one light and one heavy
    masking; the spread between the pairs gives the variance.
    """
    cut, pairs = windows(tokens, sampler.context), -(-draws // STRATA)
    nats = np.zeros((len(cut.texts), pairs, STRATA))
    first, widths = 0, cut.widths.sum(-1)
    while first < nats.size:
        jobs = np.arange(first, min(nats.size, first + max(1, sampler.batch_tokens // widths[first // nats[0].size])))
        rows, turns = np.divmod(jobs, nats[0].size)
        canvas = objective.padded(cut.canvas(rows, sampler.tokenizer.specials, sampler.network.shifted))
        keys = zip(cut.texts[rows].tolist(), cut.offsets[rows].tolist(), turns.tolist(), strict=True)
        count = canvas.free.shape[1] + 1
        noise = torch.from_numpy(np.stack([np.random.default_rng([seed, *key]).random(count) for key in keys]))
        quantile = (torch.from_numpy(turns % STRATA) + noise[:, 0]) / STRATA
        with mixed_precision(objective.device):
            nats.flat[jobs] = objective.bound(canvas, quantile, noise[:, 1:]).numpy()
        first += len(jobs)
        progress(first / nats.size)
    estimates = nats.mean(-1)
    means, variances = estimates.mean(-1), estimates.var(-1, ddof=1) / pairs
    count = len(tokens.lengths)
    return np.bincount(cut.texts, means, count).astype(float), np.bincount(cut.texts, variances, count).astype(float)


def spelling_costs(corpus: Corpus, tokens: Tokens, tokenizer: Tokenizer) -> tuple[Floats, NDArray[np.int64]]:
    """For each text, the nats it takes to restore what the tokenizer loses, and its size in bytes.

    Without this charge a tokenizer that drops case or unknown characters would score random text below its
    entropy. The charge is a real code: the text deflated with its decoded tokens as the dictionary.
    """
    costs, sizes = np.zeros(len(corpus)), np.zeros(len(corpus), np.int64)
    texts = (text for batch in corpus.batches() for text in batch)
    for index, (text, start, length) in enumerate(zip(texts, tokens.starts, tokens.lengths, strict=True)):
        decoded, encoded = tokenizer.decode(tokens.ids[start : start + length]), text.encode()
        sizes[index] = len(encoded)
        if decoded != text:
            deflate = zlib.compressobj(9, wbits=-15, zdict=decoded.encode())
            costs[index] = len(deflate.compress(encoded) + deflate.flush()) * math.log(256)
    if lossy := np.count_nonzero(costs):
        log.warning(
            "The tokenizer changes %d of %d texts (case, spacing or unknown characters). "
            "Restoring them is charged at %.2f nats per token.",
            *(lossy, len(costs), costs.sum() / tokens.total),
        )
    return costs, sizes
