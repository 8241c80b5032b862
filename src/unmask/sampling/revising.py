"""Having a model read over what it wrote, and write the doubtful tokens again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unmask.data.canvas import canvas_of, source_canvas
from unmask.sampling.options import Sampling
from unmask.sampling.runner import Written, batches_of, write
from unmask.sampling.sampler import LOGIT_ROWS, Row, Sampler
from unmask.sampling.watching import Watcher

# Proofreading masks every third token in turn.
STRIDE = 3
# A token is doubtful when another is this many times as likely. At most this share of a text goes in one round.
DOUBTFUL_ODDS, REVISED_SHARE = 2.0, 0.25
REWRITING_STEPS = 2


@torch.no_grad()
def asked(
    sampler: Sampler,
    rows: Sequence[Row],
    positions: Sequence[Sequence[int]],
    guidance: float,
    summary: Callable[[Tensor, Tensor], Tensor],
    apply_slots: bool = False,
) -> list[Tensor]:
    """Mask these places of each row, and make one pass. For each row, the `summary` of the places' log probabilities
    and of the tokens that were there. `apply_slots` restricts the probabilities to the tokens that a slot allows."""
    specials, found = sampler.tokenizer.specials, dict[int, Tensor]()
    for batch in batches_of(sampler, rows):
        texts = [rows[index].tokens for index in batch]
        canvas = canvas_of(texts, texts, specials.pad).to(sampler.device)
        condition = sampler.read(source_canvas([rows[index].source for index in batch], specials), guidance)
        flat = [row * canvas.tokens.shape[1] + place for row, index in enumerate(batch) for place in positions[index]]
        at = torch.tensor(flat, dtype=torch.long, device=sampler.device)
        masked = canvas.tokens.flatten().index_fill(0, at, sampler.process.mask).view_as(canvas.tokens)
        hidden, tokens = sampler.hidden(masked, canvas.present, at, condition), canvas.tokens.view(-1, 1)[at]
        slots = None
        if apply_slots:
            slots = at.new_tensor([rows[index].slots[position] for index in batch for position in positions[index]])
        chunks = []
        for start in range(0, max(1, len(at)), LOGIT_ROWS):
            span = slice(start, start + LOGIT_ROWS)
            log_probs = sampler.log_probs(hidden[span], None if slots is None else slots[span])
            chunks.append(summary(log_probs, tokens[span]))
        summaries = torch.cat(chunks).cpu()
        found.update(zip(batch, summaries.split([len(positions[index]) for index in batch]), strict=True))
    return [found[index] for index in range(len(rows))]


def in_phases(spans: Sequence[Sequence[int]]) -> list[list[int]]:
    return [sorted({place for span in spans for place in span[phase::STRIDE]}) for phase in range(STRIDE)]


def proofread(
    sampler: Sampler, rows: Sequence[Row], phases: Sequence[Sequence[Sequence[int]]], guidance: float
) -> list[dict[int, tuple[float, float]]]:
    """For each place in the rows' `phases`, the log probabilities, given the rest of the finished row, of the token
    there and of the likeliest one. It takes one pass, over a copy of the row for each phase."""
    copies = [(number, places) for number, own in enumerate(phases) for places in own if places]

    def own_and_best(log_probs: Tensor, tokens: Tensor) -> Tensor:
        return torch.stack([log_probs.gather(-1, tokens)[:, 0], log_probs.amax(-1)], -1)

    found = asked(sampler, [rows[number] for number, _ in copies], [own for _, own in copies], guidance, own_and_best)
    marks: list[dict[int, tuple[float, float]]] = [{} for _ in rows]
    for (number, places), values in zip(copies, found, strict=True):
        marks[number].update(zip(places, map(tuple, values.tolist()), strict=True))
    return marks


def revise(
    sampler: Sampler, rows: Sequence[Row], written: Sequence[Written], options: Sampling, watch: Watcher | None = None
) -> list[Written]:
    """Up to `options.revise` rounds of proofreading and re-masking. A row with no doubtful token is left there."""
    texts, open_rows = list(written), list(range(len(rows)))
    rewriting = options.model_copy(update={"steps": REWRITING_STEPS})
    for _ in range(options.revise):
        finished = [replace(rows[i], tokens=texts[i].tokens) for i in open_rows]
        own = [in_phases([[place for place, slot in enumerate(row.slots) if slot]]) for row in finished]
        again: dict[int, Row] = {}
        for index, row, marks in zip(
            open_rows, finished, proofread(sampler, finished, own, options.guidance), strict=True
        ):
            texts[index] = texts[index].marked(marks)
            if doubtful := _doubtful(marks):
                again[index] = row.with_open(row.tokens, doubtful, sampler.process.mask)
        open_rows = list(again)
        for (index, row), new in zip(
            again.items(), write(sampler, list(again.values()), rewriting, watch), strict=True
        ):
            texts[index] = texts[index].continued(row, new)
    return texts


def _doubtful(marks: dict[int, tuple[float, float]]) -> set[int]:
    gaps = {place: best - own for place, (own, best) in marks.items() if best - own > math.log(DOUBTFUL_ODDS)}
    return set(sorted(gaps, key=lambda place: -gaps[place])[: math.ceil(REVISED_SHARE * len(marks))])
