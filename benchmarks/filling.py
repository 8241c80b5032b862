"""What choosing among drafts is worth, where a word, a phrase or a sentence of a story is an open blank."""

import argparse
import random
import re
from pathlib import Path

from common import describe_machine, header, row

import unmask
from unmask.evaluation.judge import DEFAULT_JUDGE, Judge
from unmask.model import DEFAULT_MODEL


def blanked(story: str, words: int | None, rng: random.Random) -> str:
    """The story's first three sentences with a blank in, or in place of, the second."""
    before, middle, after = re.split(r"(?<=[.!?]) ", story)[:3]
    if words is None:
        return f"{before} ___ {after}"
    tokens = middle.split()
    start = rng.randrange(1, max(2, len(tokens) - words))
    return " ".join([before, *tokens[:start], "___", *tokens[min(start + words, len(tokens) - 1) :], after])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", type=Path)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("-n", type=int, default=16)
    arguments = parser.parse_args()
    describe_machine()
    model = unmask.load(arguments.model)
    judge = Judge(DEFAULT_JUDGE, model.device)
    stories = arguments.stories.read_text("utf-8").splitlines()[: arguments.n]
    real = [" ".join(re.split(r"(?<=[.!?]) ", story)[:3]) for story in stories]
    print(f"GPT-2 perplexity of the original texts: {judge.read(real).perplexity:.1f}\n")
    header("Blank", "Drafts", "GPT-2 perplexity", "Mean words")
    for name, words in [("1 word", 1), ("3 words", 3), ("sentence", None)]:
        templates = [blanked(story, words, random.Random(index)) for index, story in enumerate(stories)]
        for candidates in (1, None):
            results = model.fill(templates, candidates=candidates, seed=0)
            mean = sum(len(result.blanks[0].split()) for result in results) / len(results)
            row(
                name,
                candidates or "default",
                f"{judge.read([result.text for result in results]).perplexity:.1f}",
                f"{mean:.1f}",
            )


if __name__ == "__main__":
    main()
