"""Writing block after block, each in parallel, with an exact cache of those that are finished."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.networks.stream import Blocks
from unmask.sampling.loop import revealing
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import Condition, Frame, Row, Sampler, laid_out


@torch.no_grad()
def frames(sampler: Sampler, rows: Sequence[Row], options: Sampling) -> Iterator[Frame]:
    """Yield the starting batch, then the batch after each pass. A row stops with the block that holds its end."""
    assert sampler.block, "only a model that was trained in blocks comes here"
    specials = sampler.tokenizer.specials
    canvas, slots, noise = laid_out(rows, specials)
    frame, free, width = Frame.of(sampler.send(canvas.tokens)), canvas.free, slots.shape[1]
    shown = Frame(frame.tokens.masked_fill(sampler.send(free), specials.pad), frame.log_probs, frame.calls)
    reader = _Reader(
        sampler,
        Blocks(sampler.block, sampler.network.shifted, specials.mask),
        frame.tokens,
        sampler.send(canvas.present),
        sampler.read(canvas.source, options.guidance).with_caches(frame.tokens),
        sampler.send(torch.arange(len(rows))),
    )
    yield shown
    for start in range(0, width, sampler.block):
        span = slice(start, min(start + sampler.block, width))
        reader.move_to(range(span.start, span.stop), free[:, start:].any(-1))
        own = Frame(frame.tokens[:, span].clone(), frame.log_probs[:, span].clone(), frame.calls)
        for _ in revealing(sampler, own, free[:, span], slots[:, span], noise[:, span], options, reader.predict):
            frame.tokens[:, span] = shown.tokens[:, span] = own.tokens
            frame.log_probs[:, span] = own.log_probs
            yield shown
        free[((own.tokens.cpu() == specials.end) & free[:, span]).any(-1)] = False
        if not free[:, span.stop :].any():
            return


@dataclass
class _Reader:
    """A block's first pass also reads what was finished since the last, so the cache costs no pass of its own."""

    sampler: Sampler
    blocks: Blocks
    tokens: Tensor
    present: Tensor
    condition: Condition
    rows: Tensor
    """Those that the cache holds."""
    kept: int = 0
    written: range = range(0)

    def move_to(self, written: range, unfinished: Tensor) -> None:
        self.written, staying = written, self.sampler.send(unfinished)[self.rows].nonzero()[:, 0]
        if len(staying) <= 0.75 * len(self.rows):  # dropping rows copies the cache, so it waits for several
            self.rows, self.condition = self.rows[staying], self.condition.select(staying)

    def predict(self, live: Tensor, wanted: Tensor) -> Tensor:
        read, written, tokens = range(self.kept, self.written.start), self.written, self.tokens[self.rows]
        laid = self.blocks.stream(tokens, tokens, self.present[self.rows], read, written)
        row = torch.searchsorted(self.rows, live)[wanted // len(written)]
        at = self.blocks.predictors(row, written.start + wanted % len(written), read, written)
        with self.sampler.precision():
            hidden = self.condition.guided(lambda memory: self.sampler.network.advance(laid, at, memory))
        # A shifted network reads the last clean token in every pass, since its state predicts the block's first.
        done = max(self.kept, written.start - self.blocks.shifted)
        self.condition.keep(self.present[self.rows, self.kept : done])
        self.kept = done
        return hidden
