"""Generation for harness requests: their arguments, prompt truncation and stop sequences."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from unmask.harness.tokenization import RequestTokenizer
from unmask.model import Model
from unmask.recipes.calls import build_token_prompt, is_stock_decoder
from unmask.sampling.arguments import SteeredOptions
from unmask.sampling.options import MAX_CONTEXT

log = logging.getLogger(__name__)

DEFAULT_MAX_NEW_TOKENS = 256
SAMPLING_KWARGS = ("temperature", "top_p", "top_k")
SUPPORTED_KWARGS = {"until", "max_gen_toks", "do_sample", *SAMPLING_KWARGS}


class RequestGenerator:
    """Answers `generate_until` requests.

    Args:
        max_length: The maximum number of prompt and generated tokens together.
        options: Options of `Model.generate`, which override those of the task.
    """

    def __init__(
        self, model: Model, tokenizer: RequestTokenizer, max_length: int, seed: int, options: Mapping[str, Any]
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.seed = seed
        self.options = options
        _, sampling = model.settings(cast(SteeredOptions, options))
        self.has_sliding_window = sampling.left_to_right or bool(model.sampler.block)
        if is_stock_decoder(model.parts):
            # The sampler's context excludes the first token, and reserves a position for an end token.
            self.model = copy(model)
            self.model.sampler = replace(model.sampler, context=max_length - 1)

    def generate_texts(self, requests: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[tuple[int, str]]:
        """Yield (request index, text) for each (prompt, generation kwargs), as its batch finishes."""
        indices_by_kwargs = defaultdict(list)
        for index, (_, kwargs) in enumerate(requests):
            indices_by_kwargs[repr(kwargs)].append(index)
        for indices in indices_by_kwargs.values():
            kwargs = normalize_gen_kwargs(requests[indices[0]][1], DEFAULT_MAX_NEW_TOKENS)
            prompts = {index: requests[index][0] for index in indices}
            stop_sequences = [stop for stop in kwargs["until"] if stop]
            for index, text in self._generate_group(prompts, self._build_options(kwargs)):
                yield index, postprocess_generated_text(text, stop_sequences, think_end_token=None)

    def _build_options(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if unsupported := sorted(kwargs.keys() - SUPPORTED_KWARGS):
            log.warning("Ignoring unsupported generation_kwargs: %s.", ", ".join(unsupported))
        options = {"length": min(kwargs["max_gen_toks"], MAX_CONTEXT)}
        if kwargs["do_sample"]:
            options |= {name: kwargs[name] for name in SAMPLING_KWARGS if (kwargs.get(name) or 0) > 0}
        elif self.model.recipe.process.kind != "gaussian":  # There temperature scales the noise, and 0 is not greedy.
            options["temperature"] = 0
        return options | dict(self.options)

    def _generate_group(self, prompts: Mapping[int, str], options: dict[str, Any]) -> Iterator[tuple[int, str]]:
        max_new_tokens = options["length"]
        max_prompt_length = self.max_length - max_new_tokens
        if max_prompt_length <= 0:
            max_prompt_length = self.max_length // 2
        prompts_by_length: dict[int, dict[int, str]] = defaultdict(dict)
        removed_counts = []
        for index, prompt in prompts.items():
            truncated, prompt_length, removed_count = self._truncate_prompt(prompt, max_prompt_length)
            length = max_new_tokens if self.has_sliding_window else min(max_new_tokens, self.max_length - prompt_length)
            prompts_by_length[length][index] = truncated
            removed_counts.append(removed_count)
        if any(removed_counts):
            log.warning(
                f"{sum(map(bool, removed_counts)):,} of {len(prompts):,} prompts are truncated from the left to "
                f"{max_prompt_length:,} tokens, by up to {max(removed_counts):,}: "
                f"max_length={self.max_length} must also hold max_gen_toks={max_new_tokens}."
            )
        if (min_length := min(prompts_by_length)) < max_new_tokens:
            log.warning(
                f"max_gen_toks={max_new_tokens} does not fit in max_length={self.max_length}, "
                f"so some outputs are limited to {min_length:,} tokens."
            )
        for length, group in prompts_by_length.items():
            seeds = [self.seed << 32 | index for index in group]
            group_options = cast(SteeredOptions, options | {"length": length, "seeds": seeds})
            results = self.model.iter_generate(list(group.values()), **group_options)
            for index, result in zip(group, results, strict=True):
                yield index, result.text

    def _truncate_prompt(self, prompt: str, max_prompt_length: int) -> tuple[str, int, int]:
        """Return the prompt truncated from the left, its token count, and the number of tokens removed."""
        parts = self.model.parts
        if parts.recipe.task == "pairs":  # The source has its own limit, which `Model.generate` applies and reports.
            return prompt, 0, 0
        token_ids = self.tokenizer.encode(prompt)
        if is_stock_decoder(parts) or self.tokenizer.is_rendered_chat(prompt):
            kept_ids = token_ids[-max_prompt_length:]
            token_prompt = build_token_prompt(parts, kept_ids or [self.tokenizer.prefix_token_id])
            return token_prompt, len(kept_ids), len(token_ids) - len(kept_ids)
        # Other prompts remain text, so that the sampler can merge a trailing space into the first generated token.
        _, offsets = parts.tokenizer.encode_with_offsets(prompt)
        original_length = len(offsets)
        while len(offsets) > max_prompt_length:
            _, last_removed_end = offsets[-max_prompt_length - 1]
            prompt = prompt[max(1, last_removed_end) :]
            _, offsets = parts.tokenizer.encode_with_offsets(prompt)
        return prompt, len(offsets), original_length - len(offsets)
