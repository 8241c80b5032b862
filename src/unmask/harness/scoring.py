"""The log-likelihood of a tokenized continuation, and whether greedy decoding generates it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from unmask.data.canvas import by_size, canvas_of, source_canvas
from unmask.data.corpus import Tokens
from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.networks.pretrained.base import Pretrained
from unmask.objectives.likelihood import text_bounds
from unmask.recipes.calls import is_stock_decoder
from unmask.sampling.runner import write
from unmask.sampling.sampler import Row
from unmask.sampling.slots import Slot

log = logging.getLogger(__name__)

GREEDY_STEP_COUNT = 16


@dataclass(frozen=True)
class ScoringRequest:
    context_ids: list[int]
    """Not empty: it begins with the start token if the model requires one."""
    continuation_ids: list[int]
    source_ids: list[int] | None = None
    """The source of a sequence-to-sequence model; empty for a class-conditional model; otherwise None."""

    @property
    def token_ids(self) -> list[int]:
        return self.context_ids + self.continuation_ids


@dataclass(frozen=True)
class ContinuationScorer:
    """Scores requests in batches.

    Attributes:
        max_length: The maximum number of tokens after the first token of a sequence.
        draw_count: The number of noise samples that a diffusion model's bound averages.
    """

    model: Model
    max_length: int
    draw_count: int
    seed: int

    def score_requests(self, requests: Sequence[ScoringRequest]) -> list[tuple[float, bool]]:
        """Return (log_likelihood, is_greedy) for each request. The log-likelihood is exact for an autoregressive
        model, and otherwise a lower bound given the length."""
        recipe = self.model.recipe
        if not recipe.has_likelihood:
            raise UnmaskError(f"A model of '{recipe.name}' has no likelihood, so it takes generation tasks only.")
        if recipe.reads_left_to_right:
            return self._score_autoregressive(requests)
        truncated = [self._truncate_context(request, keep_start_token=True) for request in requests]
        return list(zip(self._estimate_bounds(truncated), self._compute_greedy_flags(truncated), strict=True))

    def warn_of_truncation(self, requests: Sequence[ScoringRequest]) -> None:
        excess_counts = [len(request.token_ids) - 1 - self.max_length for request in requests]
        if truncated_count := sum(count > 0 for count in excess_counts):
            log.warning(
                f"{truncated_count:,} of {len(requests):,} requests exceed max_length={self.max_length}. "
                f"Their contexts are truncated from the left, by up to {max(excess_counts):,} tokens."
            )

    def _truncate_context(self, request: ScoringRequest, keep_start_token: bool) -> ScoringRequest:
        context_ids = request.context_ids
        excess_count = min(len(request.token_ids) - 1 - self.max_length, len(context_ids) - 1)
        if excess_count <= 0:
            return request
        if keep_start_token:
            return replace(request, context_ids=context_ids[:1] + context_ids[1 + excess_count :])
        return replace(request, context_ids=context_ids[excess_count:])

    def _split_windows(self, request: ScoringRequest) -> Iterator[ScoringRequest]:
        """Predict each continuation token once, with the longest context that fits, as the harness's rolling windows
        do."""
        parts = self.model.parts
        # A model trained on running text has seen the start token at the beginning of every window.
        keep_start_token = not (is_stock_decoder(parts) or parts.room)
        for start in range(0, len(request.continuation_ids), self.max_length):
            window = ScoringRequest(
                request.context_ids + request.continuation_ids[:start],
                request.continuation_ids[start : start + self.max_length],
                request.source_ids,
            )
            yield self._truncate_context(window, keep_start_token)

    @cached_property
    def _vocabulary_size(self) -> int | None:
        """A stock decoder's original vocabulary size, which excludes the mask and pad tokens that loading adds."""
        import transformers

        network = self.model.parts.denoiser
        if not (is_stock_decoder(self.model.parts) and isinstance(network, Pretrained)):
            return None
        config = transformers.AutoConfig.from_pretrained(network.model.name_or_path, trust_remote_code=False)
        return int(config.get_text_config().vocab_size)

    @torch.no_grad()
    def _score_autoregressive(self, requests: Sequence[ScoringRequest]) -> list[tuple[float, bool]]:
        parts = self.model.parts
        specials = parts.tokenizer.specials
        objective = parts.next_token(ends=parts.recipe.task == "pairs")
        if objective.end is not None:
            requests = [
                replace(request, continuation_ids=[*request.continuation_ids, specials.end]) for request in requests
            ]
        windows = [(index, window) for index, request in enumerate(requests) for window in self._split_windows(request)]
        windows.sort(key=lambda item: len(item[1].token_ids), reverse=True)
        lengths = [(len(window.token_ids), len(window.source_ids or ())) for _, window in windows]
        log_likelihoods = np.zeros(len(requests))
        greedy_flags = np.ones(len(requests), bool)
        for span in by_size(lengths, self.model.sampler.batch_tokens):
            request_indices = [index for index, _ in windows[span]]
            rows = [window for _, window in windows[span]]
            target_masks = [[False] * len(row.context_ids) + [True] * len(row.continuation_ids) for row in rows]
            batch = canvas_of([row.token_ids for row in rows], target_masks, specials.pad)
            batch = replace(batch, source=source_canvas([row.source_ids for row in rows], specials))
            row_log_likelihoods, row_greedy_flags = objective.score_targets(batch, self._vocabulary_size)
            np.add.at(log_likelihoods, request_indices, row_log_likelihoods.numpy())
            np.logical_and.at(greedy_flags, request_indices, row_greedy_flags.numpy())
        return list(zip(log_likelihoods.tolist(), greedy_flags.tolist(), strict=True))

    def _estimate_bounds(self, requests: Sequence[ScoringRequest]) -> list[float]:
        sources = [request.source_ids for request in requests if request.source_ids is not None]
        tokens = replace(
            Tokens.of([request.token_ids[1:] for request in requests]),
            sources=Tokens.of(sources) if sources else None,
            given=np.array([len(request.context_ids) - 1 for request in requests]),
        )
        objective = self.model.parts.noising(ends=False).eval()
        nats, _ = text_bounds(self.model.sampler, objective, tokens, self.draw_count, self.seed, lambda _: None)
        return [-float(value) for value in nats]

    def _compute_greedy_flags(self, requests: Sequence[ScoringRequest]) -> list[bool]:
        """Whether sampling at temperature 0, given the continuation's length, generates the continuation."""
        recipe = self.model.recipe
        specials = self.model.parts.tokenizer.specials
        options = recipe.sampling.model_copy(update={"temperature": 0, "guidance": 1, "revise": 0})
        if recipe.process.kind == "masked":
            options = options.model_copy(update={"order": "confidence", "steps": GREEDY_STEP_COUNT, "remask": 0})
        rows = {}
        for index, request in enumerate(requests):
            token_count = len(request.continuation_ids)
            if 0 < token_count <= self.max_length:
                row = Row(np.random.default_rng(0), source=request.source_ids)
                row.add(request.context_ids)
                row.add([specials.mask] * token_count, [Slot.ANY] * token_count)
                row.add([specials.end])
                rows[index] = row
        greedy_flags = [not request.continuation_ids for request in requests]
        for index, output in zip(rows, write(self.model.sampler, list(rows.values()), options), strict=True):
            greedy_flags[index] = output.tokens[:-1] == requests[index].token_ids
        return greedy_flags
