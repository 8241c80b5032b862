"""Looking at a batch while it is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from unmask.sampling.film import Piece, Still, written_pieces
from unmask.sampling.sampler import Frame, Row, Sampler
from unmask.sampling.slots import Slot, text_from

# A text in the making: known pieces, and None for each mask.
Draft = list[str | None]

WATCHED_ROWS = 8


@dataclass(frozen=True)
class View:
    """A batch after a pass. It is good only until the next."""

    sampler: Sampler
    rows: Sequence[Row]
    frame: Frame

    def _decoded(self, tokens: Sequence[int]) -> str:
        tokenizer = self.sampler.tokenizer
        return tokenizer.decode_after([token for token in tokens if tokenizer.pieces[token]])

    def drafts(self) -> list[Draft]:
        drafts = []
        for tokens in self.frame.tokens[:WATCHED_ROWS].tolist():
            draft: Draft = []
            for is_mask, run in groupby(tokens, self.sampler.process.mask.__eq__):
                ids = list(run)
                draft += [None] * len(ids) if is_mask else [self._decoded(ids)]
            drafts.append(draft)
        return drafts

    def still(self, number: int) -> Still:
        still: Still = []
        columns = self.rows[number].slots, self.frame.tokens[number].tolist(), self.frame.log_probs[number].tolist()
        for is_open, run in groupby(zip(*columns, strict=False), lambda place: bool(place[0])):
            _, tokens, log_probs = zip(*run, strict=True)
            if is_open:
                still += written_pieces(self.sampler.tokenizer, tokens, log_probs, Slot.ANY if still else Slot.SOLID)
            elif text := self._decoded(tokens):
                still.append(Piece(text if still else text.removeprefix(" ")))
        return still

    def settled(self, number: int) -> str:
        """The beginning of the row's new text that is sure to be in the result."""
        row, tokenizer = self.rows[number], self.sampler.tokenizer
        if row.settles is None:
            return ""
        tokens = (token for slot, token in zip(row.slots, self.frame.tokens[number].tolist(), strict=False) if slot)
        return text_from(row.settles, list(takewhile(tokenizer.pieces.__getitem__, tokens)), tokenizer)


class Onlooker(ABC):
    """A watcher that picks what it wants from each pass. It may raise an exception to stop the work."""

    reads_tokens = True
    """Some samplers have to do more work to show tokens before their last pass."""

    @abstractmethod
    def see(self, view: View) -> None: ...


Watcher = Callable[[list[Draft]], None] | Onlooker
