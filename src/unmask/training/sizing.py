"""Choosing what a recipe leaves open, from the data, the hardware and the budget."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unmask.data.corpus import Tokens
from unmask.networks.base import Network
from unmask.networks.hardware import can_compile, has_bf16, matrix_rate
from unmask.networks.pretrained.base import Pretrained
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import DENOISER
from unmask.sampling.simplex import most_batch_tokens
from unmask.training.budget import Budget

# (width, layers), smallest first.
SHAPES = [(64, 2), (96, 2), (96, 3), (128, 3), (128, 4), (192, 4), (256, 4), (256, 6), (384, 8), (512, 10), (768, 14)]
# A short run wants a small network: one that can see this many tokens for each of its parameters.
TOKENS_PER_PARAMETER = 15
# Masks differ on every pass, so text can be repeated far more often than for a left-to-right model.
PARAMETERS_PER_DISTINCT_TOKEN = 4
SMALL_NETWORK = 10_000_000
# A U-Net's parameters for each token, over its width squared, with the blank part of a page.
UNET_COST = 90
# The same for a sentence's encoder, and the ways into its latent and out.
AUTOENCODER_COST = 17
# Each takes two bytes of disk for each of its channels.
ENCODED_TOKENS = (10_000, 30_000_000)
# Under noise on a graph, the work for each position grows with the square of the vocabulary.
GRAPH_VOCABULARY = 768
RUNNING_CONTEXT, LONGEST_CONTEXT, LONGEST_SOURCE = 128, 256, 1024
# Dropout begins when the data will be seen this many times. Without masks a network learns it by heart much sooner.
MASKED_PASSES, ORDERED_PASSES, TOKEN_DROPOUT_PASSES = 60, 4, 12
# Batches are sized for at most this many, since such a run is likely to stop early.
MOST_ORDERED_PASSES = 100
# Left to right, embeddings forget what they have not been shown for this many passes over the data.
EMBEDDING_MEMORY_PASSES, SHORTEST_PASS_STEPS = 1.5, 80
# On two cores compiling takes half a minute and gains up to a tenth.
COMPILE_FROM_SECONDS = 900


@dataclass(frozen=True)
class Resources:
    budget: Budget
    device: torch.device
    processes: int = 1
    rate: float | None = None
    """Of all their matrix products together, where there are several."""

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def tokens(self, parameters: float) -> float:
        """How many tokens a network of this size will see. Under `--steps` no timing enters, so the run repeats."""
        if self.budget.steps:
            return self.budget.steps * (2048 if self.on_cpu else 16_384)
        # Beside products in bf16, the rest of a small network's step weighs twice as much.
        is_diluted = has_bf16(self.device) and parameters < SMALL_NETWORK
        utilisation = (0.25 if is_diluted else 0.5) if self.on_cpu else 0.15
        return self.budget.total * utilisation * (self.rate or matrix_rate(self.device)) / (6 * parameters)


def default_budget(size_bytes: int, is_pretrained: bool) -> Budget:
    return Budget(minutes=10 if is_pretrained else int(np.clip(round(5 * (size_bytes / 1e6) ** 0.5), 1, 10)))


def vocabulary_size(recipe: Recipe, size_bytes: int, resources: Resources) -> int:
    """Every token needs examples, and a head that is trained in full needs time."""
    for_data = (3 if recipe.task == "pairs" else 6) * size_bytes**0.5
    for_budget = (500 if recipe.training.vocabulary_sample else 160) * resources.tokens(1e6) ** 0.25
    size = int(2 ** np.clip(round(np.log2(min(for_data, for_budget))), 9, 15))
    return min(size, GRAPH_VOCABULARY) if recipe.process.kind == "nearest" else size


def encoded_tokens(parameters: int, resources: Resources) -> int:
    """As many as an encoder of this size reads in a quarter of the budget."""
    return int(np.clip(0.75 * resources.tokens(parameters), *ENCODED_TOKENS))


def context_size(tokens: Tokens, limit: int) -> int:
    """Room for nearly every text whole, where that is affordable. Rows are only as long as their texts."""
    if tokens.running:
        return min(RUNNING_CONTEXT, limit)
    wanted = max(RUNNING_CONTEXT, 16 * int(np.ceil(np.quantile(tokens.lengths, 0.99) / 16)))
    return min(wanted, LONGEST_CONTEXT, limit)


def source_context_size(sources: Tokens, is_label: bool) -> int:
    """Room for the longest source, where that is affordable, and for somewhat longer ones to come."""
    longest = int(sources.lengths.max())
    return max(1, longest) if is_label else min(max(RUNNING_CONTEXT, 64 * -(-longest * 5 // 256)), LONGEST_SOURCE)


def resolve(recipe: Recipe, tokens: Tokens, vocabulary: int, resources: Resources, start: Network | None) -> Recipe:
    """Fill in the network's size and the optimiser's settings, keeping any that the user gave."""
    network, distinct = recipe.networks[DENOISER], tokens.total_with_sources

    def cost(width: int, layers: int) -> float:
        """Parameters that a token passes through. The head runs for the masked half only."""
        if recipe.space.kind == "glyphs":
            return UNET_COST * width**2 * layers
        classes = min(vocabulary, 2 * recipe.training.vocabulary_sample or vocabulary) * (recipe.space.kind != "states")
        attention = 6 if network.conditioning == "cross" else 4
        besides = AUTOENCODER_COST * (recipe.space.kind == "sentence")
        return ((attention + 2 * network.expansion) * layers + besides) * width**2 + classes * width / 2

    shapes = [
        (network.width or -(-width // network.head_width) * network.head_width, network.layers or layers)
        for width, layers in SHAPES
        # BART cannot read states that have been through a network narrower than they are.
        if recipe.space.kind != "states" or width >= min(recipe.space.width, SHAPES[-1][0])
    ]
    affordable = [
        shape
        for shape in shapes
        if cost(*shape)
        <= min(resources.tokens(cost(*shape)) / TOKENS_PER_PARAMETER, PARAMETERS_PER_DISTINCT_TOKEN * distinct)
    ]
    width, layers = (affordable or shapes[:1])[-1]
    seen = resources.tokens(start.size if start else cost(width, layers))
    if recipe.reads_in_order:
        seen = min(seen, MOST_ORDERED_PASSES * distinct)
    # Batches grow with the root of the run, as the critical batch size does.
    batch = int(2 ** np.clip(round(np.log2(1.2 * seen**0.5)), 9, 13 if resources.on_cpu else 16))
    batch = max(512, batch // resources.processes) if resources.budget.minutes else batch
    chosen: dict[str, Any] = {"training.batch_tokens": batch if resources.on_cpu else max(batch, 8192)}
    most = _most_batch_tokens(recipe, vocabulary, resources)
    chosen["training.batch_tokens"] = min(most, chosen["training.batch_tokens"])
    chosen["training.held_out_tokens"] = int(np.clip(seen / 100, 1024, 16_384 if resources.on_cpu else 131_072))
    if isinstance(start, Pretrained):
        chosen |= {"training.learning_rate": 5e-4 if recipe.training.lora else 1e-4, "training.compile": False}
        # Its own dropout takes a good share of a step on a CPU, and text that is seen once needs none.
        chosen["networks.denoiser.dropout"] = 0.1 * (seen > ORDERED_PASSES * distinct)
        chosen["training.batch_tokens"] = min(most, min(batch, 1024) if resources.on_cpu else 4096)
        return recipe.completed(chosen)
    is_long = resources.budget.total >= COMPILE_FROM_SECONDS if resources.budget.minutes else seen > 3e7
    is_one_graph = recipe.task == "text" and not recipe.reads_in_order  # the others need several, and gain less
    chosen |= {
        "networks.denoiser.width": width,
        "networks.denoiser.layers": layers,
        "training.learning_rate": (0.006 if recipe.training.optimizer == "muon" else 0.003)
        * min(1, 128 / width) ** 0.5,
        "training.compile": is_long
        and is_one_graph
        and not recipe.training.checkpointing
        and can_compile(resources.device),
    }
    return _regularised(recipe.completed(chosen), seen / distinct, distinct)


def _most_batch_tokens(recipe: Recipe, vocabulary: int, resources: Resources) -> int:
    """To bound memory. Padding nearly doubles a Gaussian batch, and so does a second pass. Latents are slower than
    their networks' size says, and need the steps."""
    most = 1 << 20
    if recipe.process.kind == "gaussian" and resources.on_cpu:
        is_doubled_twice = recipe.text.length == "end-token" and recipe.gaussian.self_conditioning == "two-pass"
        most = 1024 if recipe.space.is_latent else 2048 if is_doubled_twice else 4096
    if recipe.space.kind == "simplex":
        most = min(most, most_batch_tokens(vocabulary, recipe.process.block or 1, resources.device))
    return most


def _regularised(recipe: Recipe, passes: float, distinct_tokens: int) -> Recipe:
    training, in_order = recipe.training, recipe.reads_in_order
    rate = (training.learning_rate or 0) * training.embedding_rate_factor
    pass_steps = max(SHORTEST_PASS_STEPS, distinct_tokens / (training.batch_tokens or 1))
    decay = min(1, 1 / (rate * EMBEDDING_MEMORY_PASSES * pass_steps)) if in_order and rate else 0
    return recipe.completed(
        {
            "networks.denoiser.dropout": 0.1 * (passes > (ORDERED_PASSES if in_order else MASKED_PASSES)),
            "networks.denoiser.token_dropout": 0.05 * (in_order and passes > TOKEN_DROPOUT_PASSES),
            "training.embedding_decay": decay,
        }
    )
