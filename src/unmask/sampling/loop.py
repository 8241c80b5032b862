"""The loop that reveals masks in parallel, a set number in each step."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from unmask.diffusion.masked import MaskedProcess
from unmask.sampling.draw import draw
from unmask.sampling.options import MAX_STEPS, Sampling
from unmask.sampling.refreshing import Refresher
from unmask.sampling.reveal import DOUBTS, counts_at, entropy, queue_of, within_entropy_bound
from unmask.sampling.sampler import LOGIT_ROWS, Frame, Row, Sampler, laid_out

# Maps rows of the batch, and flat positions counted within those rows, to hidden states.
Predictor = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def frames(sampler: Sampler, rows: Sequence[Row], options: Sampling) -> Iterator[Frame]:
    """Yield the starting batch, then the batch after each pass of the network."""
    canvas, slots, noise = laid_out(rows, sampler.tokenizer.specials)
    everyones, present = (
        sampler.read(canvas.source, options.guidance, options.self_prompts),
        sampler.send(canvas.present),
    )
    frame = Frame.of(sampler.send(canvas.tokens))
    yield frame

    recorded = sampler.recorded() if options.graphs else None

    def predict(live: Tensor, wanted: Tensor) -> Tensor:
        if recorded:
            return recorded(frame.tokens[live], present[live], wanted)
        condition = everyones if len(live) == len(rows) else everyones.select(live)
        return sampler.hidden(frame.tokens[live], present[live], wanted, condition)

    matched = rows if rows[0].automaton else None
    period = options.refresh or (1 if canvas.source else sampler.refresh)
    predictor = Refresher(sampler, frame.tokens, present, period).predict if period > 1 else predict
    yield from revealing(sampler, frame, canvas.free, slots, noise, options, predictor, matched)


def revealing(
    sampler: Sampler,
    frame: Frame,
    free: Tensor,
    slots: Tensor,
    noise: Tensor,
    options: Sampling,
    predict: Predictor,
    matched: Sequence[Row] | None = None,
) -> Iterator[Frame]:
    """Reveal the `free` positions, yielding the frame after each pass.

    The counts of masks live on the host and positions are chosen by index, so a step never waits for the
    device. The exceptions are the entropy bound, where the device decides the counts, and rows that are to be
    `matched` by their automata, for which the host draws.
    """
    assert isinstance(sampler.process, MaskedProcess), "the other processes have no masks to put in order"
    masks, width = free.sum(-1), slots.shape[1]
    queue = queue_of(free, noise[..., 0], options).to(sampler.device)
    uniform, slots = noise[..., 1].flatten().to(sampler.noise_device), slots.flatten().to(sampler.device)
    ranked = options.order in DOUBTS or options.entropy_bound is not None
    for step in range(options.steps or MAX_STEPS):
        live = masks.nonzero()[:, 0]
        if not len(live):
            return
        left, on_device = masks[live], sampler.send(live)
        counts = counts_at(sampler.process, left, step, options)
        # Without ranking it is known beforehand which masks go, and the head runs for those alone.
        row, rank = _first(sampler, left if ranked or matched else counts)
        waiting = queue[on_device]
        hidden = predict(on_device, row * width + waiting[row, rank])
        if matched:
            asked = on_device[row] * width + waiting[row, rank]
            tokens, scores = _matching(sampler, matched, frame, hidden, asked, slots, options)
            row, rank = (row, rank) if ranked else _first(sampler, counts)
        if ranked:
            order, entropies = _rank(
                sampler, hidden, slots[on_device[row] * width + waiting[row, rank]], row, rank, waiting, options
            )
            if options.entropy_bound is not None:
                bounded = within_entropy_bound(entropies, options.entropy_bound).cpu().minimum(left)
                counts = bounded.maximum(counts)
            waiting = waiting.gather(-1, order)
            row, rank = _first(sampler, counts)
            hidden = hidden[sampler.send(left.cumsum(0) - left)[row] + order[row, rank]]
        places = on_device[row] * width + waiting[row, rank]
        if matched:
            frame.tokens.view(-1)[places], frame.log_probs.view(-1)[places] = tokens[places], scores[places]
        else:
            _draw_into(sampler, frame, hidden, places, slots, uniform, options)
        shifted = (torch.arange(width, device=sampler.device) + sampler.send(counts)[:, None]) % width
        queue[on_device] = waiting.gather(-1, shifted)
        masks[live] -= counts
        frame.calls[live] += 1 + options.self_prompts
        yield frame


def _draw_into(
    sampler: Sampler, frame: Frame, hidden: Tensor, places: Tensor, slots: Tensor, uniform: Tensor, options: Sampling
) -> None:
    for part, at in zip(hidden.split(LOGIT_ROWS), places.split(LOGIT_ROWS), strict=True):
        log_probs = sampler.log_probs(part, slots[at])
        tokens = draw(log_probs, uniform[at.to(uniform.device)], options)
        frame.tokens.view(-1)[at] = tokens
        frame.log_probs.view(-1)[at] = log_probs.gather(-1, tokens[:, None])[:, 0]


def _matching(
    sampler: Sampler,
    rows: Sequence[Row],
    frame: Frame,
    hidden: Tensor,
    places: Tensor,
    slots: Tensor,
    options: Sampling,
) -> tuple[Tensor, Tensor]:
    """Flat tokens and their log probabilities, with every mask at the `places` filled so that each blank matches."""
    tokens, width, places = frame.tokens.flatten().cpu().clone(), frame.tokens.shape[1], places.cpu()
    scores = torch.zeros(len(tokens))
    for number in (places // width).unique().tolist():
        row = rows[number]
        for span, first in row.blanks:
            start, stop = number * width + span.start, number * width + span.stop
            if row.automaton and len(own := ((start <= places) & (places < stop)).nonzero()[:, 0]):
                at = places[own]
                log_probs = sampler.log_probs(hidden[sampler.send(own)], slots[sampler.send(at)]).cpu()
                tokens[at] = row.automaton.completed(tokens[start:stop], first, at - start, log_probs, row.rng, options)
                scores[at] = log_probs.gather(-1, tokens[at, None])[:, 0]
    return sampler.send(tokens), sampler.send(scores)


def _first(sampler: Sampler, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the first `counts[i]` entries of each row `i`."""
    row, rank = sampler.send((torch.arange(int(counts.max())) < counts[:, None]).nonzero()).unbind(-1)
    return row, rank


def _rank(
    sampler: Sampler, hidden: Tensor, slots: Tensor, row: Tensor, rank: Tensor, waiting: Tensor, options: Sampling
) -> tuple[Tensor, Tensor]:
    """The order that puts each row's queue surest first, and the entropies in that order."""
    doubts, entropies = [], []
    for part, kinds in zip(hidden.split(LOGIT_ROWS), slots.split(LOGIT_ROWS), strict=True):
        probs = sampler.log_probs(part, kinds).exp_()
        doubts.append(DOUBTS[options.order](probs) if options.order in DOUBTS else probs.new_zeros(len(probs)))
        entropies.append(doubts[-1] if options.entropy_bound is None else entropy(probs))
    table = torch.full(waiting.shape, torch.inf, device=sampler.device)
    order = table.index_put((row, rank), torch.cat(doubts)).argsort(dim=-1, stable=True)
    return order, table.index_put((row, rank), torch.cat(entropies)).gather(-1, order)
