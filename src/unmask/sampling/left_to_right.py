"""The loop that writes left to right with a key-value cache, drafting ahead in parallel where the network can.

A pass checks the last draft and makes the next: behind each drafted token stands a run of masks, and the run behind
the last token that holds is the new draft. Each position has one random number, so drafts never change the text.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from unmask.networks.guessing import likeliest
from unmask.networks.stream import stream
from unmask.sampling.draw import draw
from unmask.sampling.options import GREEDY_BELOW, Sampling
from unmask.sampling.sampler import LOGIT_ROWS, Condition, Frame, Row, Sampler, laid_out
from unmask.sampling.slots import Slot

# A pass over this many tokens costs little more than a pass over one.
CPU_FREE_TOKENS, GPU_FREE_TOKENS = 25, 4096


def draft_size(sampler: Sampler, rows: int, options: Sampling) -> int:
    """A draft of k tokens makes a row's pass (k + 1)² wide."""
    if options.draft is not None:
        return options.draft
    free = CPU_FREE_TOKENS if sampler.device.type == "cpu" else GPU_FREE_TOKENS
    affordable = math.isqrt(free // rows) - 1
    return min(sampler.draft, affordable) if affordable > 1 else 0  # one token saves about what it costs


@torch.inference_mode()
def frames(
    sampler: Sampler, rows: Sequence[Row], options: Sampling, condition: Condition | None = None
) -> Iterator[Frame]:
    """Yield the starting batch, then the batch after each pass. A row is a prompt and then the slots it may fill.

    A `condition` takes the place of the rows' sources.
    """
    run = _Run(sampler, rows, options, condition)
    yield run.frame
    while run.step():
        yield run.frame
    yield run.frame


class _Run:
    def __init__(self, sampler: Sampler, rows: Sequence[Row], options: Sampling, condition: Condition | None) -> None:
        self.sampler, self.network, self.options = sampler, sampler.network, options
        self.specials, self.draft = sampler.tokenizer.specials, draft_size(sampler, len(rows), options)
        canvas, slots, noise = laid_out(rows, self.specials)
        # Spare columns let a draft run past a row's limit.
        spare = (0, 2 * self.draft + 2)
        pad = torch.nn.functional.pad
        self.slots = sampler.send(pad(slots, spare).masked_fill(~pad(canvas.free, spare), Slot.ANY))
        self.uniform = pad(noise[..., 1], spare).to(sampler.noise_device)
        tokens = sampler.send(
            pad(canvas.tokens.masked_fill(canvas.free, self.specials.pad), spare, value=self.specials.pad)
        )
        self.frame = Frame.of(tokens)
        self.ahead = torch.arange(self.draft + 1, device=sampler.device)
        self.stop_token_ids = tokens.new_tensor(sampler.stop_token_ids)

        # These shrink as rows finish.
        prompts = (canvas.present & ~canvas.free).sum(-1)
        self.rows, self.known = torch.arange(len(rows), device=sampler.device), sampler.send(prompts)
        self.limits = sampler.send(canvas.present.sum(-1))
        self.drafts = tokens[:, :0]
        self.condition = (condition or sampler.read(canvas.source, options.guidance)).with_caches(tokens)
        if (longest := int(prompts.max()) - 1) > 0:
            nowhere = self.ahead[:0]
            self._advance(
                tokens[:, :longest], torch.full_like(self.known, self.specials.mask), 0 * self.known, 0, nowhere
            )
            self.condition.keep(torch.arange(longest, device=sampler.device) < self.known[:, None] - 1)
            self.frame.calls[prompts > 1] += 1

    def step(self) -> bool:
        """Make one pass, and return whether any row is unfinished."""
        rows, tokens = self.rows[:, None], self.frame.tokens
        before, last = tokens[rows, self.known[:, None] - self.ahead.new_tensor([2, 1])].unbind(-1)
        before = before.masked_fill(self.known < 2, self.specials.mask)
        hidden = self._advance(torch.cat([last[:, None], self.drafts], -1), before, self.known - 1, self.draft, None)
        ahead = self.ahead[: self.drafts.shape[1] + 1]  # the first pass has no draft to check
        places = self.known[:, None] + ahead
        drawn, log_probs = self._draw(hidden[:, : len(ahead)], places)

        # A token stands if every draft before it was right, and the text had not ended.
        is_stop = (drawn[..., None] == self.stop_token_ids).any(-1)
        holds = (drawn[:, :-1] == self.drafts) & ~is_stop[:, :-1]
        stands = (ahead <= holds.cumprod(-1).sum(-1, keepdim=True)) & (places < self.limits[:, None])
        counts = stands.sum(-1)
        tokens[rows, places] = drawn.masked_fill(~stands, self.specials.pad)
        self.frame.log_probs[rows, places] = log_probs * stands
        self.known = self.known + counts
        self.limits = torch.where((stands & is_stop).any(-1), self.known, self.limits)
        counted, unfinished, numbers = torch.stack([counts, self.known < self.limits, self.rows]).cpu()
        self.frame.calls[numbers] += counted > 0
        if not unfinished.any():
            return False
        self.condition.keep(stands[:, : int(counted.max())])
        if self.draft:
            runs = hidden[:, len(ahead) :].unflatten(1, (len(ahead), self.draft))
            latest = torch.arange(len(runs), device=runs.device), (counts - 1).clamp(min=0)
            self.drafts = self._drafted(runs[latest], drawn[latest])
        if unfinished.sum() <= 0.75 * len(unfinished):  # dropping rows copies the cache, so it waits for several
            kept = self.sampler.send(unfinished.nonzero()[:, 0])
            self.rows, self.known, self.limits = self.rows[kept], self.known[kept], self.limits[kept]
            self.drafts, self.condition = self.drafts[kept], self.condition.select(kept)
        return True

    def _drafted(self, hidden: Tensor, last: Tensor) -> Tensor:
        """Guesses at what will be drawn after the tokens `last`, from the (rows, draft, width) states of masks."""
        places = self.known[:, None] + self.ahead[:-1]
        if not self.network.linked:
            return self._draw(hidden, places)[0]
        tokens, state = [last], hidden[:, 0]
        with self.sampler.precision():
            for turn, own in enumerate(hidden.unbind(1)):
                state = self.network.link(own, tokens[-1], state)
                if self.options.temperature < GREEDY_BELOW:  # a guess needs no odds, and a banned one only fails
                    tokens.append(likeliest(self.network.head(state)))
                else:
                    tokens.append(self._draw(state[:, None], places[:, turn, None])[0][:, 0])
        return torch.stack(tokens[1:], -1)

    def _advance(self, tokens: Tensor, before: Tensor, start: Tensor, draft: int, at: Tensor | None) -> Tensor:
        laid = stream(tokens, before, start, self.ahead[None, : tokens.shape[1]], draft, self.specials.mask)
        with self.sampler.precision():
            return self.condition.guided(lambda memory: self.network.advance(laid, at, memory))

    def _draw(self, hidden: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens for these (rows, n) places, and their log probabilities."""
        at = (self.rows[:, None] * self.slots.shape[1] + places).flatten()
        drawn, scores = [], []
        for part, where in zip(hidden.flatten(0, 1).split(LOGIT_ROWS), at.split(LOGIT_ROWS), strict=True):
            log_probs = self.sampler.log_probs(part, self.slots.view(-1)[where])
            if self.sampler.repeat_nats:
                self._discourage_repeats(log_probs, where)
            drawn.append(draw(log_probs, self.uniform.view(-1)[where.to(self.uniform.device)], self.options))
            scores.append(log_probs.gather(-1, drawn[-1][:, None]))
        return torch.cat(drawn).view_as(places), torch.cat(scores).view_as(places)

    def _discourage_repeats(self, log_probs: Tensor, at: Tensor) -> None:
        """Lower the tokens that would repeat, at these flat positions, a run of three from earlier in the row."""
        rows, places = self.frame.tokens[at // self.slots.shape[1]], (at % self.slots.shape[1])[:, None]
        before, last = rows.gather(-1, (places - 2).clamp(min=0)), rows.gather(-1, places - 1)
        is_earlier = torch.arange(2, rows.shape[1], device=at.device) < places
        row, place = ((rows[:, :-2] == before) & (rows[:, 1:-1] == last) & is_earlier).nonzero().unbind(-1)
        log_probs[row, rows[row, place + 2]] -= self.sampler.repeat_nats
