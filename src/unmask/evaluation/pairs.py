"""Evaluating text to text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from unmask.data.examples import Example
from unmask.data.sources import Data, ReadOptions
from unmask.errors import UnmaskError
from unmask.evaluation import diffuseq
from unmask.evaluation.diversity import diversity, evenly
from unmask.evaluation.outputs import read_aligned_outputs
from unmask.evaluation.overlap_scores import bleu, overlap_scores, rouges
from unmask.evaluation.suite import Figures, Output, Progress, Suite, tracked
from unmask.model import Model
from unmask.sampling.arguments import Options

QUICK_ROWS = 200


@dataclass(frozen=True)
class Pairs(Suite):
    """With `-n`, a source has several outputs in a row. Quality is that of the first."""

    name: str
    groups: Sequence[Sequence[Example]]
    """The rows of each source, whose targets are its references."""
    row_count: int
    """Of the file, skipped rows included."""
    headline = "bleu_lowercase"

    @cached_property
    def examples(self) -> list[Example]:
        return [
            group[0]._replace(texts=tuple(text for example in group for text in example.texts)) for group in self.groups
        ]

    @property
    def sources(self) -> list[str]:
        return [example.condition for example in self.examples]

    @property
    def references(self) -> list[tuple[str, ...]]:
        return [example.texts for example in self.examples]

    def check(self, model: Model, options: Options) -> None:
        if model.recipe.task != "pairs":
            raise UnmaskError(f"{self.name} holds pairs, and the model was not trained on pairs.")

    def write(self, model: Model, options: Options, progress: Progress = lambda share: None) -> list[Output]:
        sources = self.sources
        results = tracked(model.iter_generate(sources, **options), 0, len(sources) * (options.get("n") or 1), progress)
        return [Output(result.text, sources[result.index], result.calls) for result in results]

    def read(self, data: Data, options: ReadOptions) -> list[Output]:
        texts = read_aligned_outputs(data, options, self.groups, self.row_count, self.name)
        each = len(texts) // len(self.examples)
        return [Output(text, self.examples[number // each].condition) for number, text in enumerate(texts)]

    def _firsts(self, outputs: list[Output]) -> list[str]:
        return [output.text for output in outputs[:: len(outputs) // len(self.examples)]]

    def score(self, outputs: list[Output]) -> Figures:
        texts, sources, references = self._firsts(outputs), self.sources, self.references
        scores, firsts = overlap_scores(texts, references), [row[0] for row in references]
        figures: Figures = {"rows": len(texts), **{name: score.value for name, score in scores.items()}}
        figures["copy_bleu"] = bleu(sources, references, lowercase=False).value
        figures["copy_bleu_lowercase"] = bleu(sources, references).value
        figures["copy_rouge_l"] = rouges(sources, references)["rouge_l"].value
        figures["source_bleu"] = bleu(texts, [[source] for source in sources]).value
        figures |= diversity(texts) | diffuseq.quality(texts, firsts)
        figures["copy_diffuseq_bleu"] = diffuseq.quality(sources, firsts)["diffuseq_bleu"]
        if (each := len(outputs) // len(texts)) > 1:
            groups = [[one.text for one in outputs[first : first + each]] for first in range(0, len(outputs), each)]
            figures |= diffuseq.diversity(groups)
        return figures | {
            "real": diversity(firsts),
            "intervals": {name: score.interval for name, score in scores.items()},
            "signatures": {name: score.signature for name, score in scores.items() if score.signature},
        }

    def brief(self, outputs: list[Output]) -> dict[str, float]:
        return {self.headline: bleu(self._firsts(outputs), self.references).value}

    def part(self, index: int | None = None) -> "Pairs":
        chosen = evenly(len(self.examples), QUICK_ROWS)
        chosen = chosen if index is None else [chosen[index * 37 % len(chosen)]]
        return Pairs(self.name, [self.groups[row] for row in chosen], len(chosen))

    def rows(self, outputs: list[Output]) -> list[dict[str, str]]:
        return [{"source": output.given, "target": output.text} for output in outputs]

    def samples(self, outputs: list[Output]) -> list[dict[str, str]]:
        rows = zip(self.examples, self._firsts(outputs), strict=True)
        return [{"source": example.condition, "output": text, "reference": example.texts[0]} for example, text in rows]
