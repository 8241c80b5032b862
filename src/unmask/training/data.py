"""The training and held-out tokens of a run."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from unmask.data.canvas import Canvas
from unmask.data.chat import ChatFormat
from unmask.data.corpus import Corpus, Tokens
from unmask.data.tokenizer import Tokenizer
from unmask.data.windows import windows
from unmask.errors import UnmaskError

log = logging.getLogger(__name__)

RUINOUS_UNKNOWN_SHARE = 0.1


@dataclass(frozen=True)
class TrainingData:
    tokenizer: Tokenizer
    train: Tokens
    valid: Tokens

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return self.train.counts(self.tokenizer.size)

    @property
    def ends(self) -> NDArray[np.int64]:
        """As `counts`, for the end tokens."""
        return np.bincount([self.tokenizer.specials.end], minlength=self.tokenizer.size) * len(self.train.lengths)

    def some_text(self, size: int = 2_000_000) -> NDArray[np.int64]:
        """The tokens of the first training texts, end to end."""
        first = self.train.select(self.train.lengths.cumsum() - self.train.lengths < size)
        texts = [first.ids[start:][:length] for start, length in zip(first.starts, first.lengths, strict=True)]
        return np.concatenate(texts).astype(np.int64)

    def with_sources_within(self, limit: int | None) -> "TrainingData":
        train = self.train.with_sources_within(limit, "the training data")
        return replace(self, train=train, valid=self.valid.with_sources_within(limit, "the held-out data"))

    def in_pieces(self, context: int, most_tokens: int | None) -> "TrainingData":
        """For a model that encodes whole texts: each long one as several, and an even sample of `most_tokens`."""
        train, valid = (windows(own, context).as_texts() for own in (self.train, self.valid))
        if long := int((self.train.lengths > context).sum()) * (not train.running):
            log.info(f"{long:,} texts are longer than the context of {context} tokens, and are learned in pieces.")
        if most_tokens and train.total > most_tokens:
            log.info(f"There is time to encode {most_tokens / train.total:.0%} of the text; space.tokens sets that.")
            count = max(1, len(train.lengths) * most_tokens // train.total)
            train = train.select(np.linspace(0, len(train.lengths) - 1, count).astype(int))
        return replace(self, train=train, valid=valid)

    def held_out_batches(self, context: int, size: int, batch_tokens: int, lead: bool) -> list[Canvas]:
        """About `size` tokens of held-out rows: a fixed sample of many, or a few repeated to steady the figure."""
        cut = windows(self.valid, context)
        count = max(4, min(len(cut.texts) * size // self.valid.total, 8 * len(cut.texts)))
        chosen = cut.select(np.linspace(0, len(cut.texts), count, endpoint=False).astype(int))
        return [chosen.canvas(batch, self.tokenizer.specials, lead) for batch in chosen.batches(batch_tokens)]

    def unigram_nats(self, batches: list[Canvas]) -> float:
        tokens = np.concatenate([batch.tokens[batch.free].numpy() for batch in batches])
        smoothed = self.counts + 0.1
        return float(-np.log(smoothed[tokens] / smoothed.sum()).mean())


def split(
    corpus: Corpus, held_out: NDArray[np.bool_], valid: Corpus | None, tokenizer: Tokenizer, chat: ChatFormat | None
) -> TrainingData:
    tokens = corpus.tokenize(tokenizer, chat)
    train = tokens.select(~held_out)
    if not valid and not held_out.any():
        log.warning("There are too few distinct texts to hold any out, so the figures below are on the training text.")
    checked = valid.tokenize(tokenizer, chat) if valid else tokens.select(held_out) if held_out.any() else train
    data = TrainingData(tokenizer, train, checked.conditioned(bool(train.sources)))
    # Besides the unknown token, these are the parts of characters, which sampling never writes.
    unknown = np.array([not piece or "\ufffd" in piece for piece in tokenizer.pieces])
    if chat:  # its marks are meant to be special
        unknown[[*chat.before_system, *chat.before_first_user, *chat.ending, *chain(*chat.after.values())]] = False
    sides = [data.counts, *([train.sources.counts(tokenizer.size)] if train.sources else [])]
    share = max(counts[unknown].sum() / max(1, counts.sum()) for counts in sides)
    if share > RUINOUS_UNKNOWN_SHARE:
        raise UnmaskError(
            f"{share:.0%} of the tokens in {corpus.name} are unknown to this tokenizer, or only parts of characters. "
            "Leave out --tokenizer and --from to train one on the data, or choose a model for its language."
        )
    if share >= 0.001:
        log.warning("%.2f%% of the tokens are unknown to this tokenizer, or only parts of characters.", 100 * share)
    return data
