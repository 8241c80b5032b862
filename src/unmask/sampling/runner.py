"""Running any number of rows through the sampling loop, in batches of bounded size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from unmask.data.canvas import by_size, longest_first
from unmask.sampling import blocks, left_to_right, loop, stepping
from unmask.sampling.film import MOST_STILLS, Recorder, Trail
from unmask.sampling.gaussian import GaussianSampler
from unmask.sampling.latents import LatentSampler
from unmask.sampling.options import STEPPING_ORDERS, Sampling
from unmask.sampling.sampler import Frame, Row, Sampler
from unmask.sampling.slots import Slot
from unmask.sampling.watching import WATCHED_ROWS, Onlooker, View, Watcher

Item = TypeVar("Item")

GROUP_ROWS = 512


@dataclass(frozen=True)
class Written:
    tokens: list[int]
    log_probs: list[float]
    calls: int
    trail: Trail = field(compare=False)

    @classmethod
    def nothing_in(cls, row: Row) -> "Written":
        return cls(row.tokens, [0.0] * len(row.tokens), 0, np.array([row.tokens], np.int32))

    def marked(self, marks: Mapping[int, tuple[float, float]]) -> "Written":
        """With the log probabilities that one more pass, of proofreading, found."""
        log_probs = [marks[place][0] if place in marks else value for place, value in enumerate(self.log_probs)]
        return replace(self, log_probs=log_probs, calls=self.calls + 1)

    def continued(self, row: Row, new: "Written") -> "Written":
        """After the open places of `row` have been written as `new`."""
        choices = zip(row.slots, self.log_probs, new.log_probs, strict=False)
        log_probs = [fresh if slot else old for slot, old, fresh in choices]
        return Written(new.tokens, log_probs, self.calls + new.calls, np.concatenate([self.trail, new.trail]))

    def part(self, span: slice) -> "Written":
        return Written(self.tokens[span], self.log_probs[span], self.calls, self.trail[:, span])

    def followed_by(self, new: "Written", pad: int) -> "Written":
        before = np.pad(self.trail, [(0, 0), (0, len(new.tokens))], constant_values=pad)
        after = np.hstack([self.trail[-1:].repeat(len(new.trail), 0), new.trail])
        trail = np.concatenate([before, after])
        trail = trail[:: -(len(trail) // (2 * MOST_STILLS) + 1)][::-1]
        return Written(self.tokens + new.tokens, self.log_probs + new.log_probs, self.calls + new.calls, trail)


def groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    group: list[Item] = []
    for item in items:
        group.append(item)
        if len(group) >= size:
            yield group
            group = []
    if group:
        yield group


def batches_of(sampler: Sampler, rows: Sequence[Row], in_order: bool = False) -> list[list[int]]:
    """The indices of `rows`, batched with others of like length."""
    lengths, sources = [len(row.tokens) for row in rows], [len(row.source or ()) for row in rows]
    if in_order:  # a pass is narrow, so the cache sets the limit, and most rows end long before theirs
        lengths = [row.slots.count(Slot.GIVEN) + len(row.tokens) // 8 for row in rows]
    elif sampler.block:  # a pass reads only the text so far
        lengths = [row.slots.count(Slot.GIVEN) + len(row.tokens) // 4 for row in rows]
    order = longest_first(lengths, sources).tolist()
    spans = by_size([(lengths[i], sources[i]) for i in order], sampler.batch_tokens * (4 if in_order else 1))
    return [sorted(order[span]) for span in spans]


def _frames(sampler: Sampler, rows: Sequence[Row], options: Sampling, watched: bool) -> Iterator[Frame]:
    if isinstance(sampler, GaussianSampler | LatentSampler):
        return sampler.frames(rows, options, watched)
    if options.left_to_right or sampler.block:
        return (left_to_right.frames if options.left_to_right else blocks.frames)(sampler, rows, options)
    return (stepping.frames if options.order in STEPPING_ORDERS else loop.frames)(sampler, rows, options)


def write(sampler: Sampler, rows: Sequence[Row], options: Sampling, watch: Watcher | None = None) -> list[Written]:
    written: dict[int, Written] = {}
    has_cache = options.left_to_right or (bool(sampler.block) and not isinstance(sampler, GaussianSampler))
    # A few rows are read out after every pass for their history, where that costs little.
    is_read = (watch.reads_tokens if isinstance(watch, Onlooker) else bool(watch)) or (
        len(rows) <= WATCHED_ROWS and sampler.reads_out_cheaply
    )
    for batch in batches_of(sampler, rows, has_cache):
        own, recorder = [rows[index] for index in batch], Recorder()
        for frame in _frames(sampler, own, options, is_read):
            recorder.add(frame.tokens)
            if isinstance(watch, Onlooker):
                watch.see(View(sampler, own, frame))
            elif watch:
                watch(View(sampler, own, frame).drafts())
        outcomes = frame.tokens.tolist(), frame.log_probs.tolist(), frame.calls.tolist(), recorder.trails(frame.tokens)
        for index, *outcome in zip(batch, *outcomes, strict=True):
            written[index] = Written(*outcome).part(slice(len(rows[index].tokens)))
    return [written[index] for index in range(len(rows))]
