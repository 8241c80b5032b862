"""The harness's model interface."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from unmask.data.corpus import cut_source, warn_of_cut_sources
from unmask.errors import UnmaskError
from unmask.harness.generation import RequestGenerator
from unmask.harness.scoring import ContinuationScorer, ScoringRequest
from unmask.harness.tokenization import Messages, build_request_tokenizer
from unmask.model import DEFAULT_MODEL, Model, load
from unmask.recipes.calls import is_stock_decoder

# ((context, continuation), context token ids, continuation token ids)
TokenizedRequest = tuple[tuple[str, str], list[int], list[int]]

# Results reach the response cache after this many requests, so an interrupted run can resume.
CACHE_INTERVAL = 512


@register_model("unmask")
class UnmaskLM(TemplateLM):  # type: ignore[misc]
    """An unmask model behind the harness's interface.

    Args:
        pretrained: A loaded model, a model directory or a hub id.
        draws: The number of noise samples that a diffusion model's bound averages.
        batch_size, max_batch_size: Passed by the harness and unused, since batches are sized by token count.
        max_length: A context length below the model's own.
        options: Options of `Model.generate`, which override those of the task.
    """

    def __init__(
        self,
        pretrained: str | Model = DEFAULT_MODEL,
        device: str | None = None,
        draws: int = 16,
        seed: int = 0,
        trust_remote_code: bool = False,
        batch_size: object = None,
        max_batch_size: object = None,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not 4 <= draws <= 4096:
            raise UnmaskError("draws must be from 4 to 4096.")
        if options.get("n") not in (None, 1):
            raise UnmaskError("n must be 1: the harness takes one text for each request. Use the task's `repeats`.")
        if device == "cuda:0" and not torch.cuda.is_available():  # This is the default of the harness's command.
            device = None
        if isinstance(pretrained, Model):
            self.model = pretrained
        else:
            self.model = load(str(pretrained), device, trust_remote_code=trust_remote_code)
        parts = self.model.parts
        self.seed = seed
        self.max_length = _resolve_max_length(self.model, max_length)
        self.request_tokenizer = build_request_tokenizer(parts)
        self.tokenizer = self.request_tokenizer.hf_tokenizer
        # `TemplateLM` tokenizes the context and continuation jointly for "causal", and otherwise separately.
        self.backend = "causal" if parts.is_stock else "seq2seq"
        self.scorer = ContinuationScorer(self.model, self.max_length, draws, seed)
        self.generator = RequestGenerator(self.model, self.request_tokenizer, self.max_length, seed, options)

    @property
    def eot_token_id(self) -> int:
        return self.model.parts.tokenizer.specials.end

    @property
    def prefix_token_id(self) -> int:
        return self.request_tokenizer.prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        """The part of the request cache's key that distinguishes chat templates."""
        if self.tokenizer is None:
            return "unmask"
        template = repr((self.tokenizer.chat_template, sorted(self.tokenizer.all_special_tokens)))
        return f"unmask-{hashlib.sha256(template.encode()).hexdigest()[:16]}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self.request_tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        return self.request_tokenizer.apply_chat_template(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self.model.recipe.task == "pairs":
            pairs = [request.args for request in requests]
            return self._score_with_cache(pairs, self._tokenize_sources_and_targets(pairs))
        # `TemplateLM` fails on a request that has no tokens.
        is_empty = [not (request.args[0] or self.tok_encode(request.args[1], False)) for request in requests]
        nonempty_requests = [request for request, empty in zip(requests, is_empty, strict=True) if not empty]
        results = iter(super().loglikelihood(nonempty_requests, disable_tqdm))
        return [(0.0, True) if empty else next(results) for empty in is_empty]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        if self.model.recipe.task == "pairs":
            raise UnmaskError("A model of pairs scores a target given its source, so it has no perplexity of a text.")
        results = []
        for start in range(0, len(requests), CACHE_INTERVAL):
            texts = [request.args[0] for request in requests[start : start + CACHE_INTERVAL]]
            for text, log_likelihood in zip(texts, self._score_texts(texts), strict=True):
                self.cache_hook.add_partial("loglikelihood_rolling", (text,), log_likelihood)
                results.append(log_likelihood)
        return results

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = [""] * len(requests)
        for index, text in self.generator.generate_texts([request.args for request in requests]):
            self.cache_hook.add_partial("generate_until", requests[index].args, text)
            texts[index] = text
        return texts

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        continuation = self.request_tokenizer.escape_special_tokens(continuation)
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        # Joint tokenization leaves no tokens for a continuation that merges into the context's last token.
        return context_ids, continuation_ids or self.tok_encode(continuation, add_special_tokens=False)

    def _loglikelihood_tokens(self, requests: Sequence[TokenizedRequest], **kwargs: Any) -> list[tuple[float, bool]]:
        source_ids: list[int] | None = [] if self.model.recipe.task == "label" else None
        scoring_requests = [
            ScoringRequest(self._add_prefix_token(context_ids), continuation_ids, source_ids)
            for _, context_ids, continuation_ids in requests
        ]
        return self._score_with_cache([arguments for arguments, _, _ in requests], scoring_requests)

    def _add_prefix_token(self, context_ids: list[int]) -> list[int]:
        """A stock decoder needs one only for an empty context, since its tokenizer adds any that it was trained on."""
        if context_ids and (is_stock_decoder(self.model.parts) or context_ids[0] == self.prefix_token_id):
            return context_ids
        return [self.prefix_token_id, *context_ids]

    def _tokenize_sources_and_targets(self, pairs: Sequence[tuple[str, str]]) -> list[ScoringRequest]:
        chat = self.model.recipe.chat
        tokenizer = self.model.parts.tokenizer
        max_source_length = self.model.recipe.text.source_context or 0
        sources = [source.strip() for source, _ in pairs]
        source_rows = chat.encode(sources, tokenizer) if chat else tokenizer.encode_batch(sources)
        target_rows = tokenizer.encode_batch([target.lstrip() for _, target in pairs])
        warn_of_cut_sources(np.array([len(row) for row in source_rows]), max_source_length, "the task", bool(chat))
        return [
            ScoringRequest([self.prefix_token_id], target_ids, cut_source(source_ids, max_source_length, bool(chat)))
            for source_ids, target_ids in zip(source_rows, target_rows, strict=True)
        ]

    def _score_with_cache(
        self, cache_keys: Sequence[tuple[str, str]], requests: Sequence[ScoringRequest]
    ) -> list[tuple[float, bool]]:
        self.scorer.warn_of_truncation(requests)
        results = []
        for start in range(0, len(requests), CACHE_INTERVAL):
            span = slice(start, start + CACHE_INTERVAL)
            for cache_key, result in zip(cache_keys[span], self.scorer.score_requests(requests[span]), strict=True):
                self.cache_hook.add_partial("loglikelihood", cache_key, result)
                results.append(result)
        return results

    def _score_texts(self, texts: Sequence[str]) -> list[float]:
        if is_stock_decoder(self.model.parts):
            requests = [ScoringRequest([self.prefix_token_id], self.tok_encode(text)) for text in texts]
            return [log_likelihood for log_likelihood, _ in self.scorer.score_requests(requests)]
        nonblank_texts = [text for text in texts if text.strip()]
        scores = iter(self.model.score(nonblank_texts, per_row=True, seed=self.seed).rows if nonblank_texts else ())
        return [-next(scores).bits_per_byte * len(text.encode()) * math.log(2) if text.strip() else 0 for text in texts]


def _resolve_max_length(model: Model, max_length: int | None) -> int:
    model_max_length = model.parts.context
    if is_stock_decoder(model.parts):
        model_max_length += 2  # `context` reserves positions for start and end tokens, which this model does not use.
    if max_length is None:
        return model_max_length
    if not (isinstance(max_length, int) and 2 <= max_length <= model_max_length):
        raise UnmaskError(f"max_length={max_length} must be an integer from 2 to {model_max_length}.")
    return max_length
