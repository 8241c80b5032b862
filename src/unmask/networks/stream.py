"""The layouts of passes that go in order: left to right with masks that draft ahead, or block by block."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    tokens: Tensor
    positions: Tensor
    left: Tensor
    """The token before each."""
    sees: Tensor
    """(rows or 1, width, width): whether a token attends to another."""
    right: Tensor | None = None
    """The token after each, where it may be seen."""

    def narrowed(self, columns: Tensor, real: Tensor) -> "Stream":
        """Of a `two_way` stream, these (rows, n) columns, which are padding where they are not `real`."""
        tokens, left = self.tokens.gather(-1, columns), self.left.gather(-1, columns)
        right = None if self.right is None else self.right.gather(-1, columns)
        return Stream(tokens, columns, left, real[:, None], right)


def neighbours(tokens: Tensor, present: Tensor, mask: int) -> tuple[Tensor, Tensor | None]:
    """The tokens to the left and to the right of each, and the mask where there is none."""
    padded = F.pad(tokens.masked_fill(~present, mask), (1, 1), value=mask)
    return padded[:, :-2], padded[:, 2:]


def two_way(tokens: Tensor, present: Tensor, mask: int) -> Stream:
    """Whole rows, in which every token sees every other."""
    left, right = neighbours(tokens, present, mask)
    return Stream(tokens, torch.arange(tokens.shape[1], device=tokens.device)[None], left, present[:, None], right)


def stream(tokens: Tensor, before: Tensor, start: Tensor, anchors: Tensor, draft: int, mask: int) -> Stream:
    """The (rows, width) `tokens`, which follow the tokens `before` and begin at the positions `start`.

    After them come `draft` masks for each of the (rows or 1, n) `anchors`. They stand for the text that would follow
    the token in that column, and see only the tokens up to it and the earlier masks of their own run.
    """
    rows, width = tokens.shape
    reach, ahead, run = _columns(width, anchors.shape[1], draft, tokens.device)
    reach = torch.cat([reach.expand(len(anchors), -1), anchors.repeat_interleave(draft, -1)], -1)
    is_token, in_order = ahead == 0, ahead[:, None] >= ahead
    sees = torch.where(is_token, reach[:, None] <= reach[..., None], (run[:, None] == run) & in_order)
    previous = torch.cat([before[:, None], tokens], -1).gather(-1, (reach + ahead.clamp(max=1)).expand(rows, -1))
    masks = tokens.new_full((rows, len(ahead) - width), mask)
    return Stream(
        torch.cat([tokens, masks], -1), start[:, None] + reach + ahead, previous.masked_fill(ahead > 1, mask), sees
    )


@lru_cache(maxsize=256)
def _columns(width: int, anchors: int, draft: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens' columns; and for all columns, how far past its anchor each is, and the number of its run of masks."""
    none = torch.zeros(width, dtype=torch.long)
    ahead = torch.cat([none, torch.arange(1, draft + 1).repeat(anchors)])
    run = torch.cat([none, torch.arange(1, anchors + 1).repeat_interleave(draft)])
    return torch.arange(width, device=device)[None], ahead.to(device), run.to(device)


@dataclass(frozen=True)
class Blocks:
    """Blocks of `size` positions (Arriola et al. 2025). A noisy block sees itself and the clean blocks before it.

    A clean token sees clean tokens up to the end of its block. In a `shifted` network it sees only those up to itself,
    as it did in pre-training, and the last of a block predicts the first of the next.
    """

    size: int
    shifted: bool
    mask: int

    def stream(self, clean: Tensor, noisy: Tensor, present: Tensor, read: range, written: range) -> Stream:
        """The columns `read` of the `clean` rows, and then the columns `written` of the `noisy` ones."""
        places = torch.tensor([*read, *written], device=clean.device)
        is_noisy, block = torch.arange(len(places), device=clean.device) >= len(read), places // self.size
        among_clean = places[:, None] >= places if self.shifted else block[:, None] >= block
        sees_clean = torch.where(is_noisy[:, None], block[:, None] > block, among_clean)
        sees = torch.where(is_noisy, is_noisy[:, None] & (block[:, None] == block), sees_clean)
        itself = torch.eye(len(places), dtype=torch.bool, device=clean.device)
        both = F.pad(torch.stack([clean, noisy], 1).masked_fill(~present[:, None], self.mask), (1, 1), value=self.mask)
        left = both[:, (is_noisy & (places % self.size > 0)).long(), places]
        hidden_right = ((places + 1) % self.size == 0) | (~is_noisy & self.shifted)
        right = both[:, is_noisy.long(), places + 2].masked_fill(hidden_right, self.mask)
        tokens = both[:, is_noisy.long(), places + 1]
        return Stream(tokens, places[None], left, sees & present[:, None, places] | itself, right)

    def predictors(self, row: Tensor, place: Tensor, read: range, written: range) -> Tensor:
        """The flat positions in that stream whose states predict these places."""
        column = len(read) + place - written.start
        if self.shifted:
            column = torch.where(place % self.size == 0, place - read.start, column) - 1
        return row * (len(read) + len(written)) + column
