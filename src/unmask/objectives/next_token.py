"""Predicting each token from those before it, and drafting those further ahead."""

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.networks.base import Network
from unmask.networks.cross_entropy import chunk_rows, weighted_loss
from unmask.networks.memory import Memory
from unmask.networks.stream import stream
from unmask.objectives.base import TokenPrediction, by_row

# Of the drafts' mean loss, beside that of the next tokens, on which the text's quality rests.
DRAFT_WEIGHT = 0.5

Predicted = tuple[Tensor, Tensor]
"""Hidden states, and on the host the tokens that they should predict."""


class NextToken(TokenPrediction):
    """`end` is the token that ends a text, or None for running text, which has no ends.

    With `drafting`, each step also trains that many masks for each token, in runs of `draft`.
    """

    def __init__(
        self,
        network: Network,
        mask: int,
        end: int | None,
        chances: Tensor | None = None,
        draft: int = 0,
        drafting: float = 0,
    ) -> None:
        super().__init__(network, chances)
        self.mask, self.end, self.draft, self.drafting = mask, end, draft, drafting

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        batch = self.with_conditions_dropped(batch, generator)
        if not (self.draft and self.drafting):
            return self.mean_loss(*self.predictions(batch, self.read(batch)), generator)
        both = self.with_drafts(batch, self.drafting, self.read(batch), generator)
        hidden, targets = map(torch.cat, zip(*both, strict=True))
        shares = zip(both, (1, DRAFT_WEIGHT), strict=True)
        weights = torch.cat([torch.full([len(own)], share / max(1, len(own))) for (_, own), share in shares])
        return weighted_loss(self.network.head, hidden, targets, weights, self.sample(targets, generator))[0]

    def _scored(self, batch: Canvas) -> Tensor:
        return batch.free if self.end is None else batch.with_ends_free(self.end).free

    def _advance(self, batch: Canvas, anchors: Tensor, draft: int, wanted: Tensor, memory: Memory | None) -> Tensor:
        """A row's last token predicts nothing, so it is left out."""
        tokens, rows = self.network.thinned(self.send(batch.tokens[:, :-1])), len(batch.tokens)
        before, start = tokens.new_full([rows], self.mask), tokens.new_zeros(1)
        laid = stream(tokens, before, start, self.send(anchors), draft, self.mask)
        return self.network.advance(laid, self.send(flat_positions(wanted)), memory)

    def predictions(self, batch: Canvas, memory: Memory | None) -> Predicted:
        scored = self._scored(batch)
        return self._advance(batch, batch.tokens[:1, :0], 0, scored[:, 1:], memory), batch.tokens[scored]

    def with_drafts(
        self, batch: Canvas, masks_per_token: float, memory: Memory | None, generator: torch.Generator
    ) -> tuple[Predicted, Predicted]:
        """The `predictions`, and from the same pass those of runs of masks that follow some tokens of each row."""
        scored, (rows, width), draft = self._scored(batch), batch.tokens.shape, self.draft
        runs = max(1, round(masks_per_token * width / draft))
        spread = (torch.arange(runs) + torch.rand(rows, runs, generator=generator)) / runs
        anchors = (spread * (batch.present.sum(-1, keepdim=True) - 2).clamp(min=0)).long()
        places = (anchors[..., None] + 2 + torch.arange(draft)).flatten(1)
        inside = places.clamp(max=width - 1)
        valid = scored.gather(-1, inside) & (places < width)
        everything = torch.ones(rows, width - 1 + places.shape[1], dtype=torch.bool)
        hidden = self._advance(batch, anchors, draft, everything, memory).unflatten(0, (rows, -1))
        following, ahead = hidden.split([width - 1, places.shape[1]], 1)
        if self.network.linked:
            previous = self.send(batch.tokens.gather(-1, inside - 1).view(-1, draft))
            states = list(ahead.reshape(*previous.shape, -1).unbind(1))
            for turn in range(draft):
                states[turn] = self.network.link(states[turn], previous[:, turn], states[max(0, turn - 1)])
            ahead = torch.stack(states, 1)
        following, ahead = (
            own.flatten(0, 1).index_select(0, self.send(flat_positions(flags)))
            for own, flags in ((following, scored[:, 1:]), (ahead, valid))
        )
        return (following, batch.tokens[scored]), (ahead, batch.tokens.gather(-1, inside)[valid])

    def nats(self, batch: Canvas) -> Tensor:
        """Each row's exact -log p, its end included."""
        return self.row_nats(self.predictions(batch, self.read(batch))[0], batch, self._scored(batch))

    def score_targets(self, batch: Canvas, vocabulary_size: int | None = None) -> tuple[Tensor, Tensor]:
        """Score the tokens at `batch.free`. If `end` is set, it is scored too, but need not be the argmax.

        Args:
            vocabulary_size: Normalize over only this many leading token ids. None uses all of them.

        Returns:
            Each row's log-likelihood, and whether each of its targets is the argmax. Both are [batch_size], on the CPU.
        """
        hidden_states, target_ids = self.predictions(batch, self.read(batch))
        chunk_size = chunk_rows(hidden_states, self.network.head(hidden_states[:0]).shape[-1])
        log_probs = []
        mismatches = []
        for states, targets in zip(hidden_states.split(chunk_size), target_ids.split(chunk_size), strict=True):
            logits = self.network.head(states)[:, :vocabulary_size].float()
            log_probs.append(logits.log_softmax(-1).gather(-1, self.send(targets)[:, None])[:, 0].cpu())
            mismatches.append(logits.argmax(-1).cpu() != targets)
        target_mask = self._scored(batch)
        is_mismatch = torch.cat(mismatches)
        if self.end is not None:
            is_mismatch &= target_ids != self.end
        mismatch_counts = by_row(is_mismatch.long(), target_mask)
        return by_row(torch.cat(log_probs).double(), target_mask), mismatch_counts == 0

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        return float(self.nats(batch).sum()), int(batch.free.sum())
