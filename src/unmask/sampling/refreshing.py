"""An approximate cache for networks that see both ways, after the prefix and suffix caches of Wu et al. 2025.

A whole pass keeps its keys and values. The next few run only around the tokens that are new and the masks that are
asked for, and see all other positions as they were. Those would have changed a little, and that is the approximation.
"""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from unmask.networks.memory import Memory
from unmask.networks.stream import two_way
from unmask.sampling.sampler import Sampler

# A token's neighbours pass much of what it says on to the rest, so this many on each side are computed anew too.
MARGIN = 2
# Where this share of a row is due, all of it costs little more.
MOST_SHARE = 0.7
# While less than this share of a row is known, each new token changes all of it, and stale states make it repeat.
LEAST_KNOWN = 0.4


class Refresher:
    """For rows of `tokens` that are written in place. At least one pass in `period` is a whole one."""

    def __init__(self, sampler: Sampler, tokens: Tensor, present: Tensor, period: int) -> None:
        self.sampler, self.tokens, self.present, self.period = sampler, tokens, present, period
        self._passes, self._read = 0, tokens.clone()

    def predict(self, live: Tensor, wanted: Tensor) -> Tensor:
        tokens, present, width = self.tokens[live], self.present[live], self.tokens.shape[1]
        known = (present & (tokens != self.sampler.process.mask)).sum(-1) / present.sum(-1)
        changed = (tokens != self._read[live]) | (known < LEAST_KNOWN)[:, None]
        due = _due(changed, wanted, present) if self._passes % self.period else present
        laid, network = two_way(tokens, present, self.sampler.process.mask), self.sampler.network
        self._passes, self._read[live] = self._passes + 1, tokens
        with self.sampler.precision():
            if torch.equal(due, present):
                self._rows, self._memory = live, Memory(present[:, :0])
                return network.advance(laid, wanted, self._memory)
            if len(live) < len(self._rows):
                self._rows, self._memory = live, self._memory.select(torch.searchsorted(self._rows, live))
            columns = (~due).to(torch.uint8).argsort(dim=-1, stable=True)[:, : int(due.sum(-1).max())]
            real, self._memory.seen = due.gather(-1, columns), present & ~due
            at = wanted // width * columns.shape[1] + due.cumsum(-1).flatten()[wanted] - 1
            hidden = network.advance(laid.narrowed(columns, real), at, self._memory)
        self._memory.renew(columns, real)
        return hidden


def _due(changed: Tensor, wanted: Tensor, present: Tensor) -> Tensor:
    marked = changed.flatten().index_fill(0, wanted, True).view_as(changed)
    near = (max_pool1d(marked.float(), 2 * MARGIN + 1, 1, MARGIN) > 0) & present
    return torch.where((near.sum(-1) >= MOST_SHARE * present.sum(-1))[:, None], present, near)
