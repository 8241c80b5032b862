"""The most probable replacements for single tokens of a finished row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.sampling.draw import filtered
from unmask.sampling.options import Sampling
from unmask.sampling.revising import asked, in_phases
from unmask.sampling.sampler import BANNED_NATS, Row, Sampler


class Alternative(NamedTuple):
    position: int
    token_id: int
    log_prob: float


def find_alternatives(
    sampler: Sampler, rows: Sequence[Row], count_per_position: int, options: Sampling
) -> list[list[Alternative]]:
    """Find other tokens for each generated position, given the rest of its row, in one forward pass.

    Returns:
        For each row, the alternatives that its slots, `top_k` and `top_p` allow, in descending order of their log
        probability relative to the token that they replace.
    """
    row_indices = []
    position_groups = []
    for row_index, row in enumerate(rows):
        generated_positions = [position for position, slot in enumerate(row.slots) if slot]
        for positions in filter(None, in_phases([generated_positions])):
            row_indices.append(row_index)
            position_groups.append(positions)
    filters = options.model_copy(update={"temperature": 1.0, "top_k": options.top_k or sampler.tokenizer.size})

    def select_top_tokens(log_probs: Tensor, token_ids: Tensor) -> Tensor:
        """Return [position_count, count, 3]: the token id, its log probability, and that relative to `token_ids`."""
        top_log_probs, top_ids = log_probs.topk(min(count_per_position, log_probs.shape[-1]))
        if options.top_k or options.top_p < 1:
            allowed_counts = filtered(log_probs, filters)[0].count_nonzero(-1)
            ranks = torch.arange(top_ids.shape[-1], device=top_ids.device)
            top_log_probs = top_log_probs.masked_fill(ranks >= allowed_counts[:, None], -math.inf)
        current_log_probs = log_probs.gather(-1, token_ids).clamp(min=-BANNED_NATS)
        return torch.stack([top_ids.float(), top_log_probs, top_log_probs - current_log_probs], -1)

    masked_rows = [rows[row_index] for row_index in row_indices]
    tables = asked(sampler, masked_rows, position_groups, options.guidance, select_top_tokens, apply_slots=True)
    scored: list[list[tuple[float, Alternative]]] = [[] for _ in rows]
    for row_index, positions, table in zip(row_indices, position_groups, tables, strict=True):
        for position, entries in zip(positions, table.tolist(), strict=True):
            for token_id, log_prob, log_ratio in entries:
                if log_prob > -BANNED_NATS / 2 and token_id != rows[row_index].tokens[position]:
                    scored[row_index].append((log_ratio, Alternative(position, int(token_id), log_prob)))
    return [[alternative for _, alternative in sorted(entries, reverse=True)] for entries in scored]
