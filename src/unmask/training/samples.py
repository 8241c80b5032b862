"""The samples that are shown at each validation, and a check on them."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from unmask.model import Model
from unmask.recipes.faults import foreign_options
from unmask.recipes.sections import CLASSIFIER, Stage
from unmask.sampling.arguments import Options
from unmask.training.data import TrainingData

log = logging.getLogger(__name__)

SAMPLES, STEPS, TOKENS, SOURCE_CHARACTERS = 2, 16, 48, 100


def show_samples(model: Model, data: TrainingData, stage: Stage, seed: int) -> list[str]:
    recipe, parts = model.recipe, model.parts
    in_order = stage.objective == "left-to-right" or (recipe.sampling.left_to_right and recipe.reads_left_to_right)
    options: Options = (
        {"left_to_right": True, "draft": 0} if in_order else {"steps": min(STEPS, recipe.sampling.steps or STEPS)}
    )
    options = {} if "steps" in foreign_options(recipe) else options
    options |= {"seed": seed, "length": None if parts.lengths and not in_order else min(TOKENS, parts.context)}
    if CLASSIFIER in recipe.networks and recipe.task == "pairs":  # it is trained last
        options["guidance"] = 0
    if recipe.task == "pairs":
        rows = data.valid.select(np.linspace(0, len(data.valid.lengths) - 1, SAMPLES).astype(int)).source_rows()
        sources = [
            data.tokenizer.decode([token for token in row or [] if data.tokenizer.pieces[token]]) for row in rows
        ]
        shown = slice(-SOURCE_CHARACTERS, None) if recipe.chat else slice(SOURCE_CHARACTERS)
        headings = [f"{' '.join(source.split())[shown]} → " for source in sources]
        job = parts.generation(model.sampler, *model.settings(options))
        samples = [result.text for result in job.results(job.input(i, "", row) for i, row in enumerate(rows))]
    elif recipe.task == "label" and CLASSIFIER not in recipe.networks:
        labels = [recipe.labels[(seed + turn) % len(recipe.labels)] for turn in range(SAMPLES)]
        headings = [f"{label}: " for label in labels]
        samples = [model.generate(label=label, **options)[0].text for label in labels]
    else:
        headings, samples = [""] * SAMPLES, [result.text for result in model.generate([""] * SAMPLES, **options)]
    tokens = data.tokenizer.encode_batch(samples)
    # The first position is kept from ending, so a model that writes only padding still gives one token.
    is_padding = parts.room and max(map(len, tokens)) <= 1 < np.quantile(data.train.lengths, 0.05)
    if fault := "all padding" if is_padding else sample_fault(tokens, data.counts.max() / data.counts.sum()):
        log.warning("The samples are %s. If this lasts, train for longer or lower the learning rate.", fault)
    return [heading + sample for heading, sample in zip(headings, samples, strict=True)]


def sample_fault(samples: Sequence[Sequence[int]], usual_share: float) -> str | None:
    """What is wrong with these tokenized samples, if anything. `usual_share` is the commonest token's in the data."""
    counts = Counter(token for sample in samples for token in sample)
    if not counts:
        return "empty"
    if counts.total() >= 30 and max(counts.values()) / counts.total() > max(0.4, 2 * usual_share):
        return "mostly one token"
    return None
