"""Classifier guidance in diffusion-lm toward a length and toward a tag for each word, beside no guidance."""

import argparse
from pathlib import Path
from statistics import fmean

from common import describe_machine, header, row

import unmask
from unmask.data.sources import open_source

# Rules, so that a sample's tags can be checked exactly. Any other word is WORD, and punctuation is MARK.
CLASSES = {
    "DET": "the a an this that my our their your his her its some no every",
    "PRON": "i we you he she it they me us them",
    "AUX": "is was are were be been have has had do does did will would can 's 'm 've",
    "PREP": "of in on at for with to from by about",
    "CONJ": "and but or so",
}
TAGS = {word: tag for tag, words in CLASSES.items() for word in words.split()}
TAGGED_RECIPE = 'extends = "diffusion-lm"\ntasks = ["pairs"]\n'


def tags_of(text: str) -> list[str]:
    return [TAGS.get(word, "WORD" if any(map(str.isalnum, word)) else "MARK") for word in text.split()]


def length_hit(wanted: str, text: str) -> float:
    return abs(len(text.split()) - len(wanted.split())) <= 2


def tag_hits(wanted: str, text: str) -> float:
    return sum(a == b for a, b in zip(tags_of(wanted), tags_of(text), strict=False)) / len(wanted.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path, help="Its texts' lengths and tags are asked for.")
    parser.add_argument("--out", type=Path, default=Path("runs/steering"))
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    texts, test_texts = (list(open_source(path).iterate_texts()) for path in (arguments.train, arguments.test))
    test_texts = test_texts[:: max(1, len(test_texts) // arguments.count)][: arguments.count]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (recipe := arguments.out / "steered.toml").write_text(TAGGED_RECIPE)
    controls = {
        "Length within 2 words": (lambda text: str(len(text.split())), length_hit),
        "Words with the tag asked for": (lambda text: " ".join(tags_of(text)), tag_hits),
    }
    describe_machine()
    header("Control", "Unguided", "Guided", "Asked for", "Written")
    for number, (name, (condition, hits)) in enumerate(controls.items()):
        rows = [{"source": condition(text), "target": text} for text in texts]
        model = unmask.train(rows, arguments.out / str(number), recipe=recipe, minutes=arguments.minutes, resume=True)
        ways = [model.generate(list(map(condition, test_texts)), seed=0, guidance=weight) for weight in (0, None)]
        shares = (fmean(hits(one, result.text) for one, result in zip(test_texts, way, strict=True)) for way in ways)
        row(name, *(f"{share:.0%}" for share in shares), condition(test_texts[0]), ways[1][0].text)


if __name__ == "__main__":
    main()
