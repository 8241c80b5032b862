"""What the sampling loops work with: rows, and a network that is asked about them."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from unmask.data.canvas import Canvas, canvas_of, padded, sent, source_canvas
from unmask.data.tokenizer import Specials, Tokenizer
from unmask.diffusion.process import Process
from unmask.networks import graphs
from unmask.networks.base import Network
from unmask.networks.guessing import guessed, prompted
from unmask.networks.hardware import has_bf16, mixed_precision
from unmask.networks.inference import is_rounded
from unmask.networks.memory import Memory
from unmask.networks.transformer import Transformer
from unmask.sampling.patterns import TokenAutomaton
from unmask.sampling.slots import Slot, allowed_tokens

# Logits exist for this many positions at a time, whatever the size of the batch.
LOGIT_ROWS = 256
BANNED_NATS = 1e4
SMALL_NETWORK, LARGE_NETWORK = 4_000_000, 50_000_000
REFRESH = 4

Pass = Callable[[Memory | None], Tensor]


@dataclass
class Row:
    """One row of a canvas to be, with its own source of randomness so that its batch mates cannot affect it."""

    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    source: Sequence[int] | None = None
    """None for a model that takes no source or label. Empty for no condition."""
    original: Sequence[int] | None = None
    """For a model of latents, the text whose latent it starts from."""
    blanks: list[tuple[slice, Slot]] = field(default_factory=list)
    """Where a filled row's new parts are, and what the seam before each allows."""
    automaton: TokenAutomaton | None = None
    """What each of the `blanks` must match."""
    owner: tuple[int, ...] = ()
    """The index of its input, and for a text that is generated freely the number of the sample."""
    settles: Slot | None = None
    """Where each token that is written will be in the result, what the seam before the first allows."""

    def add(self, tokens: Sequence[int], slots: Sequence[Slot] | None = None) -> slice:
        start = len(self.tokens)
        self.tokens += tokens
        self.slots += slots or [Slot.GIVEN] * len(tokens)
        return slice(start, len(self.tokens))

    def with_open(self, tokens: Sequence[int], places: Collection[int], mask: int) -> "Row":
        """A later state of this row, in which just these `places` are to be written."""
        slots = [slot if place in places else Slot.GIVEN for place, slot in enumerate(self.slots)]
        return replace(
            self, tokens=[mask if slot else token for slot, token in zip(slots, tokens, strict=True)], slots=slots
        )


def laid_out(rows: Sequence[Row], specials: Specials) -> tuple[Canvas, Tensor, Tensor]:
    """The rows as a canvas, its slots, and two uniform numbers for each position: for its turn, and for its token."""
    slots = padded([row.slots for row in rows], Slot.GIVEN)
    canvas = canvas_of([row.tokens for row in rows], [row.slots for row in rows], specials.pad)
    noise = np.zeros((*slots.shape, 2))
    for index, row in enumerate(rows):
        noise[index, : len(row.tokens)] = row.rng.random((len(row.tokens), 2))
    source = source_canvas([row.source for row in rows], specials)
    return Canvas(canvas.tokens, canvas.present, canvas.free, source), slots, torch.from_numpy(noise)


@dataclass(frozen=True)
class Frame:
    """The batch after a step. The loop writes on in the same tensors."""

    tokens: Tensor
    log_probs: Tensor
    """Of each written token, at the moment it was drawn."""
    calls: Tensor

    @classmethod
    def of(cls, tokens: Tensor) -> "Frame":
        return cls(tokens, torch.zeros(tokens.shape, device=tokens.device), torch.zeros(len(tokens), dtype=torch.long))


@dataclass(frozen=True)
class Condition:
    """A batch's sources as the network has read them, and under guidance the absence of a source as well."""

    memories: Sequence[Memory | None] = (None,)
    guidance: float = 1.0
    source: Canvas | None = None
    """Kept where there are `self_prompts`, since each of those reads it anew."""
    self_prompts: int = 0

    def select(self, rows: Tensor) -> "Condition":
        memories = [memory.select(rows) if memory else None for memory in self.memories]
        return replace(self, memories=memories, source=self.source and self.source.select(rows))

    def with_caches(self, tokens: Tensor) -> "Condition":
        """For writing these rows in order, which needs a memory even without a source."""
        return replace(self, memories=[memory or Memory(tokens[:, :0].bool()) for memory in self.memories])

    def keep(self, flags: Tensor) -> None:
        for memory in filter(None, self.memories):
            memory.keep(flags)

    def guided(self, hidden_of: Pass, unaided: Pass | None = None) -> Tensor:
        """Classifier-free guidance, p ∝ p(x | c)^w · p(x)^(1 - w). The head is linear, so mixing its inputs will do.

        The `unaided` pass does without more than the source.
        """
        given = hidden_of(self.memories[0])
        if self.guidance == 1:
            return given
        return torch.lerp((unaided or hidden_of)(self.memories[-1]).float(), given.float(), self.guidance)


@dataclass
class Sampler:
    network: Network
    process: Process
    tokenizer: Tokenizer
    context: int
    device: torch.device
    draft: int = 0
    """How many tokens the network has learned to draft ahead."""
    block: int | None = None
    """The size of the blocks that it writes in turn."""
    resizes: bool = field(default=False, kw_only=True)
    """Whether the network has learned to tell that a blank is too short or too long."""
    eos_token_ids: tuple[int, ...] | None = field(default=None, kw_only=True)
    """The tokens that end autoregressive generation, where they are not just the tokenizer's end token."""
    _recorded: dict[int, graphs.Pass] = field(default_factory=dict, kw_only=True)
    """For the latest edition of the weights. Copies share it."""
    repeat_nats: ClassVar[float] = 0.0
    """What it costs a token, written left to right, to repeat a run of three."""
    reads_out_cheaply: ClassVar[bool] = True

    @cached_property
    def _is_small(self) -> bool:
        return isinstance(self.network, Transformer) and self.network.size < SMALL_NETWORK

    @cached_property
    def is_exact(self) -> bool:
        """Whether it works in float32, where a row's batch mates change its odds by about a millionth at most."""
        return (self._is_small or not has_bf16(self.device)) and not is_rounded(self.network)

    def precision(self) -> AbstractContextManager[object]:
        """A small network loses more by converting to bf16 than its products gain."""
        return nullcontext() if self._is_small else mixed_precision(self.device)

    @cached_property
    def refresh(self) -> int:
        """The cache between whole passes pays where their time is in the products: a large network, on a CPU."""
        pays = self.device.type == "cpu" and self.network.size > LARGE_NETWORK
        return REFRESH if pays and self.network.can_refresh else 1

    @property
    def batch_tokens(self) -> int:
        """A CPU is no faster on larger batches."""
        return 2048 if self.device.type == "cpu" else 32_768

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return (self.tokenizer.specials.end,) if self.eos_token_ids is None else self.eos_token_ids

    @cached_property
    def _bans(self) -> Tensor:
        """What to add to the logits for each kind of slot. Adding is several times as fast as masking."""
        allowed = allowed_tokens(self.tokenizer).clone()
        allowed[Slot.ANY_OR_END] = allowed[Slot.ANY]
        allowed[Slot.ANY_OR_END, list(self.stop_token_ids)] = True
        return allowed.float().log().to(self.device)

    def without(self, tokens: Collection[int]) -> Self:
        """A sampler that writes these tokens only where a slot allows no other."""
        other = copy(self)
        other._bans = self._bans.clone()
        other._bans[:, list(tokens)] -= BANNED_NATS
        return other

    @property
    def noise_device(self) -> torch.device:
        """Apple GPUs have no float64."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    def read(self, source: Canvas | None, guidance: float = 1.0, self_prompts: int = 0) -> Condition:
        if source is None:
            return Condition()
        sources = [source]
        if guidance != 1:
            sources += filter(None, [source_canvas([[]] * len(source.tokens), self.tokenizer.specials)])
        with self.precision():
            memories = [self.network.read(one.to(self.device)) for one in sources]
        return Condition(memories, guidance, source.to(self.device) if self_prompts else None, self_prompts)

    def hidden(
        self,
        tokens: Tensor,
        present: Tensor,
        at: Tensor,
        condition: Condition | None = None,
        time: Tensor | None = None,
    ) -> Tensor:
        condition, masked = condition or Condition(), tokens == self.process.mask
        time = self.process.time_of(masked, present) if time is None else time
        with self.precision():
            for _ in range(condition.self_prompts):
                assert condition.source, "self-prompting is for pairs"
                draft = guessed(self.network, tokens, present, masked, time, condition.memories[0])
                memory = self.network.read(prompted(condition.source, draft, present))
                condition = replace(condition, memories=[memory, *condition.memories[1:]])
            return condition.guided(lambda memory: self.network(tokens, present, at, time, memory))

    def recorded(self) -> graphs.Pass:
        """`hidden` without a condition, through CUDA graphs."""
        if (edition := graphs.edition(self.network)) not in self._recorded:
            self._recorded.clear()
            self._recorded[edition] = graphs.bucketed(graphs.replayed(self.hidden, self.device), self.context + 2)
        return self._recorded[edition]

    def log_probs(self, hidden: Tensor, slots: Tensor | None = None) -> Tensor:
        with self.precision():
            logits: Tensor = self.network.head(hidden)
        return self._normalize_logits(logits, slots)

    def _normalize_logits(self, logits: Tensor, slots: Tensor | None) -> Tensor:
        """Return log probabilities. With `slots`, they are over the tokens that each slot allows."""
        if slots is not None:
            classes = min(logits.shape[-1], self.tokenizer.size)
            logits = self._bans[:, :classes].index_select(0, slots).add_(logits[:, :classes])
        return logits.float().log_softmax(-1)

    def send(self, tensor: Tensor) -> Tensor:
        return sent(tensor, self.device)
