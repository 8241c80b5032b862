"""From a recipe, the data and perhaps a model to start from, to the tokenizer and networks of a new run."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.data.chat import ChatFormat
from unmask.data.corpus import Corpus
from unmask.data.tokenizer import Tokenizer, from_stock, has_useful_merges, load_stock, train_bpe, train_characters
from unmask.data.windows import windows
from unmask.diffusion.gaussian import GaussianProcess
from unmask.errors import UnmaskError
from unmask.networks.base import Network
from unmask.networks.config import TransformerConfig
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.decoders import Decoder, EncoderDecoder
from unmask.networks.pretrained.encoder import FrozenEncoder, stock_encoder
from unmask.networks.transformer import Transformer
from unmask.objectives.axes import state_axes
from unmask.recipes.build import build
from unmask.recipes.latents import frozen_model
from unmask.recipes.parts import Parts, context_of
from unmask.recipes.processes import fit_tables
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import CLASSIFIER, DENOISER, EMBEDDER, ENLARGER, READER
from unmask.sampling.lengths import Room
from unmask.sampling.options import MAX_CONTEXT
from unmask.training import sizing
from unmask.training.data import TrainingData
from unmask.training.memory_guard import validate_training_memory

log = logging.getLogger(__name__)

SHORTEST_PAGE = 14
TOKENIZER_SAMPLE_BYTES, STATISTICS_TOKENS = 8_000_000, 4000
# Fine-tuning moves weights that are already good. Frozen embeddings also spare a third of the head's work.
FINE_TUNING = {
    "training.optimizer": "adamw",
    "training.embedding_rate_factor": 0,
    "training.weight_decay": 0.01,
    "training.clip": 1.0,
}


def choose_tokenizer(
    recipe: Recipe, start: Parts | None, corpus: Corpus, among: NDArray[np.bool_], resources: sizing.Resources
) -> Tokenizer:
    kind, size = recipe.text.tokenizer, recipe.text.vocabulary
    if start:
        return start.tokenizer
    if kind != "bpe" and size:
        raise UnmaskError("text.vocabulary applies only to the bpe tokenizer.")
    if kind not in ("bpe", "char"):
        return from_stock(load_stock(kind))
    sample = corpus.sample(among, TOKENIZER_SAMPLE_BYTES)
    if kind == "char":
        return train_characters(sample)
    merged = train_bpe(sample, size or sizing.vocabulary_size(recipe, corpus.bytes, resources))
    if corpus.task == "pairs" and not size and not has_useful_merges(sample[:: len(sample) // 20_000 + 1], merged):
        log.info("The pairs have a small alphabet and no words, so each character is a token.")
        return train_characters(sample)
    return merged


def adapted(recipe: Recipe, start: Parts | None, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with the network and tokenizer of the model that training starts from."""
    if not start:
        if any(stage.distilled for stage in recipe.stages):
            raise UnmaskError("A 'distilled' stage needs a teacher. Name one with --from, or use distill.")
        if recipe.training.lora:
            raise UnmaskError("LoRA adapts a pretrained model. Name one with --from.")
        if (encoder := recipe.networks[DENOISER].source_encoder) and recipe.text.tokenizer != encoder:
            raise UnmaskError(f"A source_encoder reads its own tokens. Add --tokenizer {encoder}.")
        return recipe
    if recipe.space.is_latent:
        return _around_frozen(recipe, start, settings)
    _check_same_space(recipe, start.recipe)
    fixed = [key for key in settings if key.startswith((f"networks.{DENOISER}", "text.tokenizer", "text.vocabulary"))]
    if fixed:
        raise UnmaskError(f"--from brings its own network and tokenizer, so {fixed[0]} cannot be set.")
    if (recipe.text.context or 0) > start.context:
        raise UnmaskError(f"--max-length is beyond the starting model's context of {start.context} tokens.")
    has_position_table = not start.recipe.pretrained and start.recipe.networks[DENOISER].positions == "learned"
    if has_position_table and recipe.text.context not in (None, start.context):
        raise UnmaskError(f"The starting model has learned positions, so its context stays at {start.context} tokens.")
    if recipe.training.lora and not start.recipe.pretrained:
        raise UnmaskError("LoRA adapts a pretrained model, and this one was trained from scratch.")
    wanted, had = recipe.networks[DENOISER], start.recipe.networks[DENOISER]
    own = _pretrained_network(recipe, start.denoiser) if start.recipe.pretrained else _own_network(recipe, had)
    if recipe.reads_left_to_right and recipe.denoises and (not own["shifted"] or own["conditioning"] == "joint"):
        log.info("The starting model does not read left to right, so this one will write in parallel only.")
        recipe = recipe.without_left_to_right()
    inherited: dict[str, Any] = {
        "pretrained": start.recipe.pretrained,
        "text.tokenizer": start.recipe.text.tokenizer,
        "text.chat": start.recipe.text.chat,
        f"networks.{DENOISER}": had.model_dump() | {"attention": wanted.attention} | own,
    }
    if EMBEDDER in start.helpers:  # its vectors are what the denoiser has learned to read
        kept = {"embedding_rate_factor": 0}
        again = [stage.model_dump() for stage in recipe.stages]
        inherited["stages"] = [
            one | {"max_steps": 1, "training": kept} if one["objective"] == "embed" else one for one in again
        ]
    tuning = {key: value for key, value in FINE_TUNING.items() if start.recipe.pretrained and key not in settings}
    return recipe.updated(inherited | tuning)


def _around_frozen(recipe: Recipe, start: Parts, settings: Mapping[str, Any]) -> Recipe:
    frozen_model(recipe, None if start.recipe.denoises else start.denoiser)
    if fixed := [key for key in settings if key in ("text.tokenizer", "text.vocabulary", "training.lora")]:
        raise UnmaskError(f"The pretrained model is frozen and brings its own tokenizer, so {fixed[0]} cannot be set.")
    if (recipe.text.context or 0) > start.context:
        raise UnmaskError(f"--max-length is beyond the starting model's context of {start.context} tokens.")
    return recipe.updated({"space.pretrained": start.recipe.pretrained, "text.tokenizer": start.recipe.text.tokenizer})


def _check_same_space(recipe: Recipe, had: Recipe) -> None:
    def inputs(one: Recipe) -> tuple[object, ...]:
        method = one.gaussian.model_dump(include={"prediction", "head", "self_conditioning", "warp"})
        return one.process.kind == "gaussian", one.space, method, method["warp"] != "none" and one.process.schedule

    if inputs(recipe) != inputs(had) and not (had.pretrained and recipe.space.kind == "simplex"):
        raise UnmaskError(
            f"'{recipe.name}' cannot start from this model, since their networks read or predict different things. "
            "Gaussian noise needs a start with the same space, prediction, head, self-conditioning and warp."
        )


def _own_network(recipe: Recipe, had: TransformerConfig) -> dict[str, Any]:
    wanted = recipe.networks[DENOISER]
    keeps_conditioning = "classifier" not in (wanted.conditioning, had.conditioning)
    return {
        "conditioning": wanted.conditioning and ((keeps_conditioning and had.conditioning) or wanted.conditioning),
        "shifted": had.shifted or not recipe.denoises,
        "linked": wanted.linked and had.shifted,
        "time": wanted.time if wanted.time != "none" or recipe.process.block else had.time,
    }


def _pretrained_network(recipe: Recipe, network: Network) -> dict[str, Any]:
    """A decoder always predicts from the position before. An encoder-decoder may be taught not to."""
    wanted, conditioning, shifted = recipe.networks[DENOISER], "joint", network.shifted
    if isinstance(network, Decoder) and recipe.process.kind == "gaussian":
        raise UnmaskError("The simplex starts from a masked language model such as RoBERTa, not from a decoder.")
    if isinstance(network, EncoderDecoder):
        conditioning, shifted = "cross", wanted.shifted
    elif isinstance(network, Decoder):
        conditioning = "prefix"
    elif not recipe.denoises or (recipe.process.block and recipe.process.kind == "masked"):
        raise UnmaskError(
            f"'{recipe.name}' writes left to right, which a masked language model cannot. "
            "Start from a decoder such as GPT-2, or leave out --from."
        )
    return {"conditioning": wanted.conditioning and conditioning, "shifted": shifted, "time": "none", "dropout": None}


def with_chat(recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer) -> Recipe:
    """Conversations need a layout. The starting model's own, if it has one, serves plain pairs as well."""
    return recipe.completed({"text.chat": ChatFormat.plain(tokenizer)}) if corpus.is_chat else recipe


def with_limits(recipe: Recipe, start: Parts | None, data: TrainingData) -> Recipe:
    """Fill in how long a text and a source may be, and whether texts have ends."""
    context = sizing.context_size(data.train, start.context if start else MAX_CONTEXT)
    if start and not start.recipe.pretrained:
        context = start.context
    elif recipe.space.kind == "glyphs" and not data.train.running:  # every page is this long
        context = min(context, max(SHORTEST_PAGE, int(np.quantile(data.train.lengths, 0.995, method="higher"))))
    limits: dict[str, Any] = {}
    if data.train.sources:
        source = recipe.text.source_context or sizing.source_context_size(data.train.sources, recipe.task == "label")
        if start and recipe.pretrained and isinstance(start.denoiser, Pretrained):  # they share its positions
            copies = 2 if recipe.process.self_prompting else 1
            shared = start.denoiser.context - 2 * copies
            context = recipe.text.context or min(context, max(shared // 2, shared - source) // copies)
            source = recipe.text.source_context or min(source, shared - copies * context)
            if source < 1 or copies * context + source > shared:
                raise UnmaskError(f"A source and its target must fit {shared} tokens together. Lower --max-length.")
        limits["text.source_context"] = source
    if data.train.running:
        recipe = recipe.without_lengths()
    in_order = any(stage.objective == "left-to-right" or stage.checking for stage in recipe.stages)
    if recipe.space.is_latent:  # its decoder ends the text
        limits["text.room"] = (0, recipe.text.context or context)
    elif not data.train.running and (recipe.text.length == "end-token" or in_order):
        # A denoiser that is only steered must not learn the condition from the size of its canvas.
        limits["text.room"] = Room.line_for(data.train.conditioned(CLASSIFIER not in recipe.networks))
    return recipe.completed(limits | {"text.context": context})


def new_parts(recipe: Recipe, start: Parts | None, data: TrainingData, resources: sizing.Resources) -> Parts:
    if len({tuple(row) for row in data.tokenizer.encode_batch(recipe.labels)}) < len(recipe.labels):
        raise UnmaskError(
            f"The tokenizer cannot tell these labels apart: {', '.join(recipe.labels[:12])}. Rename them."
        )
    frozen = start.denoiser if start and recipe.space.is_latent else None
    start = None if frozen else start
    recipe = sizing.resolve(recipe, data.train, data.tokenizer.size, resources, start.denoiser if start else None)
    counts = torch.from_numpy(data.counts + data.ends * bool(recipe.text.room))
    tables = fit_tables(recipe, data.tokenizer, counts, lambda: torch.from_numpy(data.some_text()))
    if start and recipe.space.pretrained:
        tables = start.tables
    if isinstance(frozen, EncoderDecoder):
        width = min(recipe.space.width, frozen.model.config.d_model)
        recipe = recipe.updated({"space.width": width})
        encoder = sum(weight.numel() for weight in frozen.model.get_encoder().layers.parameters())
        recipe = recipe.completed({"space.tokens": sizing.encoded_tokens(encoder, resources)})
        whole = replace(data, valid=windows(data.train.conditioned(False), context_of(recipe)).as_texts())
        sample = whole.held_out_batches(context_of(recipe), STATISTICS_TOKENS, 512, False)
        tables = state_axes(frozen.to(resources.device), sample, width, data.tokenizer.specials)
    name = None if start else recipe.networks[DENOISER].source_encoder
    if stock := stock_encoder(name) if name else None:
        if (longest := recipe.text.source_context or recipe.text.context or 0) > stock.context:
            raise UnmaskError(f"'{name}' reads {stock.context} tokens, not {longest}. Lower text.source_context.")
        recipe = recipe.updated({f"networks.{DENOISER}.source_encoder_settings": FrozenEncoder.settings_of(stock)})
    pretrained = start.denoiser if start and recipe.pretrained else frozen
    build_parts = partial(build, recipe, data.tokenizer, pretrained, tables)
    validate_training_memory(build_parts, data, resources.device, resources.processes)
    parts = build_parts()
    if isinstance(parts.process, GaussianProcess):
        parts.process.space.start_from_counts(counts)
    if stock and isinstance(parts.denoiser, Transformer) and parts.denoiser.source_encoder:
        parts.denoiser.source_encoder.start_from(stock)
    for name in [DENOISER] * (not recipe.pretrained) + [EMBEDDER, READER, ENLARGER]:
        if isinstance(network := parts.networks.get(name), Network):
            network.start_from_counts(counts)
            if start and name in start.networks:
                network.start_from_network(start.networks[name])
    if parts.lengths:
        parts.lengths.start_from_lengths(data.train)
    return parts
