"""Writing rows with blanks under whatever a user asked for: constraints that must hold, and a reward to steer by."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from unmask.data.tokenizer import Tokenizer
from unmask.sampling.constraints import Constraints
from unmask.sampling.options import Sampling
from unmask.sampling.particles import Particle, steered
from unmask.sampling.phrases import with_phrases, without_banned
from unmask.sampling.revising import revise
from unmask.sampling.rewards import Reward
from unmask.sampling.runner import write
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.slots import text_from
from unmask.sampling.watching import Watcher


@dataclass(frozen=True)
class Sketch:
    row: Row
    group: Hashable
    """Sketches of one text compete for a reward."""
    join: Callable[[list[str]], str]
    """From the blanks' texts to what a reward is given."""
    constraints: Constraints


def fills_of(row: Row, tokens: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """The text of each blank, up to any end token."""
    blanks = ((list(takewhile(tokenizer.specials.end.__ne__, tokens[span])), first) for span, first in row.blanks)
    return [text_from(first, own, tokenizer) for own, first in blanks]


def write_sketches(
    sampler: Sampler, sketches: Sequence[Sketch], reward: Reward | None, options: Sampling, watch: Watcher | None
) -> list[Particle]:
    """Those that keep to their constraints. All the sketches have the same bans and pattern."""
    if not sketches:
        return []
    tokenizer, shared = sampler.tokenizer, sketches[0].constraints
    sampler = sampler.without(shared.banned_tokens) if shared.banned_tokens else sampler
    rows = [replace(sketch.row, automaton=sketch.constraints.automaton) for sketch in sketches]
    placing = [index for index, sketch in enumerate(sketches) if sketch.constraints.spellings]
    if placing:
        placed = with_phrases(sampler, [rows[index] for index in placing], sketches[placing[0]].constraints, options)
        for index, row in zip(placing, placed, strict=True):
            rows[index] = row

    def text_of(origin: int, tokens: list[int]) -> str:
        return sketches[origin].join(fills_of(rows[origin], tokens, tokenizer))

    if reward:
        particles = steered(sampler, rows, [sketch.group for sketch in sketches], text_of, reward, options, watch)
    else:
        written = revise(sampler, rows, write(sampler, rows, options, watch), options, watch)
        particles = [Particle(index, done) for index, done in enumerate(written)]
    kept = []
    for particle in particles:
        row, constraints = rows[particle.origin], sketches[particle.origin].constraints
        done = replace(particle.written, calls=particle.written.calls + len(constraints.spellings))
        if constraints.ban:
            done = without_banned(sampler, row, done, constraints, options)
        if constraints.hold_for(fills_of(row, done.tokens, tokenizer)):
            kept.append(replace(particle, written=done))
    return kept
