"""Evaluating open text, with or without labels. Every figure has the same one for real text beside it."""

import logging
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from unmask.data.column_layouts import TEXT_LAYOUTS, ColumnLayout
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.data.values import normalize_name, resolve_label
from unmask.errors import UnmaskError
from unmask.evaluation.classifiers import Classifier
from unmask.evaluation.diversity import diversity, evenly, training_overlap
from unmask.evaluation.judge import Judge, mauve
from unmask.evaluation.overlap_scores import Measured
from unmask.evaluation.suite import Figures, Output, Progress, Suite, tracked
from unmask.model import Model
from unmask.sampling.arguments import Options

log = logging.getLogger(__name__)

SAMPLES, QUICK_SAMPLES = 256, 48


@dataclass(frozen=True)
class OpenText(Suite):
    name: str
    real: Sequence[Output]
    is_running: bool
    judge: Judge | None
    classifier: Classifier | None
    training: Callable[[], Iterable[str]] | None
    count: int | None = None
    """How many to write, in place of the option `n`."""
    offset: int = 0

    @property
    def headline(self) -> str:  # type: ignore[override]
        return "judge_perplexity" if self.judge else "self_bleu"

    def check(self, model: Model, options: Options) -> None:
        if model.recipe.task == "pairs":
            raise UnmaskError(f"The model was trained on pairs, and {self.name} has no source and target columns.")
        for label in {one.given for one in self.real if one.given and model.labels}:
            resolve_label(label, model.labels)

    def write(self, model: Model, options: Options, progress: Progress = lambda share: None) -> list[Output]:
        """Labels are asked for as often as the real texts have them."""
        count, outputs = self.count or options.get("n") or SAMPLES, list[Output]()
        in_order = sorted(one.given for one in self.real)
        real = [in_order[(2 * index + 1) * len(in_order) // (2 * count)] for index in range(count)]
        labels = Counter(resolve_label(label, model.labels) if label and model.labels else "" for label in real)
        for turn, (label, wanted) in enumerate(labels.items()):
            own: Options = {**options, "n": wanted, "seed": (options.get("seed") or 0) * 4096 + self.offset + turn}
            if not label and len(labels) > 1:
                own["guidance"] = None
            results = tracked(model.iter_generate(label=label or None, **own), len(outputs), count, progress)
            outputs += [Output(result.text, label, result.calls) for result in results]
        return outputs

    def read(self, data: Data, options: ReadOptions) -> list[Output]:
        """Columns may have the usual names, or those that they have in the real file."""
        data = list(data) if isinstance(data, Iterator) else data
        options = replace(options, layout=None)
        layouts = [*TEXT_LAYOUTS, ColumnLayout({"text": "target"})]
        try:
            source = open_source(data, replace(options, columns=None), layouts, default_layout="lines")
        except UnmaskError:
            source = open_source(data, options, layouts, default_layout="lines")
        outputs = [Output(example.texts[0], example.condition) for example in source.iterate_examples()]
        if not outputs:
            raise source.build_empty_error()
        if not self.classifier or any(output.given for output in outputs):
            return outputs
        if len(outputs) != len(self.real):
            raise UnmaskError(
                f"{source.name} has {len(outputs):,} outputs, and {self.name} has {len(self.real):,} labels. "
                "Give one output for each, or a label column."
            )
        return [replace(output, given=real.given) for output, real in zip(outputs, self.real, strict=True)]

    def _real_samples(self, texts: list[str]) -> tuple[list[Output], list[Output]]:
        """Two samples of the real texts that share none, the first as large as `texts` if it can be."""
        pool = sorted(self.real, key=lambda one: one.given)  # so that an even stride takes each label fairly
        if self.is_running:
            width = max(20, round(fmean(map(len, texts))))
            cut = textwrap.TextWrapper(width, replace_whitespace=False, expand_tabs=False)
            pool = [Output(piece) for one in pool for piece in cut.wrap(one.text)]
        first = evenly(len(pool), len(texts))
        rest = sorted(set(range(len(pool))) - set(first))
        return [pool[index] for index in first], [pool[rest[index]] for index in evenly(len(rest), len(texts))]

    def score(self, outputs: list[Output]) -> Figures:
        texts = [output.text for output in outputs]
        real, other = self._real_samples(texts)
        if len(real) < len(texts):
            log.warning("%s has only %d texts, so its diversity is not that of %d.", self.name, len(real), len(texts))
        real_texts = [one.text for one in real]
        figures: Figures = {"rows": len(texts)}
        beside: Figures = {"rows": len(real)}
        if self.classifier and (accuracy := _accuracy(outputs, self.classifier.predict)):
            figures |= {"accuracy": accuracy.value, "intervals": {"accuracy": accuracy.interval}}
            figures["classifier"] = self.classifier.name
            if truth := _accuracy(real, self.classifier.predict_real):
                beside["accuracy"] = truth.value
        if self.judge:
            ours, theirs = self.judge.read(texts), self.judge.read(real_texts)
            figures["judge"] = self.judge.name
            figures |= {"judge_perplexity": ours.perplexity, "mauve": mauve(ours.states, theirs.states)}
            # MAUVE depends on the sizes, so real text is set against a second sample only if it is as large.
            second = self.judge.read([one.text for one in other]).states if len(other) == len(real) else None
            beside |= {
                "judge_perplexity": theirs.perplexity,
                "mauve": None if second is None else mauve(second, theirs.states),
            }
        figures, beside = figures | diversity(texts), beside | diversity(real_texts)
        if self.training:
            copied, shared = training_overlap([texts, real_texts], self.training())
            figures, beside = figures | copied, beside | shared
        return figures | {"real": beside}

    def brief(self, outputs: list[Output]) -> dict[str, float]:
        texts = [output.text for output in outputs]
        figures = {"judge_perplexity": self.judge.read(texts).perplexity} if self.judge else {}
        return figures | {name: value for name, value in diversity(texts).items() if name in ("entropy", "self_bleu")}

    def part(self, index: int | None = None) -> "OpenText":
        return replace(self, count=QUICK_SAMPLES) if index is None else replace(self, count=1, offset=index)

    def rows(self, outputs: list[Output]) -> list[dict[str, str]]:
        labelled = any(output.given for output in outputs)
        return [({"label": output.given} if labelled else {}) | {"text": output.text} for output in outputs]


def _accuracy(outputs: list[Output], predict: Callable[[Sequence[str]], list[str]]) -> Measured | None:
    if not (labelled := [output for output in outputs if output.given]):
        return None
    found = predict([output.text for output in labelled])
    return Measured.mean([label == normalize_name(output.given) for label, output in zip(found, labelled, strict=True)])
