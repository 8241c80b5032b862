"""The rate at which each file format is read into a corpus, on one core, in megabytes of text per second."""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from common import best_seconds, header, row

from unmask.data.corpus import Corpus
from unmask.data.sources import open_source

ROUNDS = 3


def write_files(text_path: Path, pair_path: Path, directory: Path) -> list[Path]:
    texts = list(open_source(text_path).iterate_texts())
    examples = list(open_source(pair_path).iterate_examples())
    pairs = pd.DataFrame({"source": example.condition, "target": example.texts[0]} for example in examples)
    chats = [
        [{"role": "user", "content": example.condition}, {"role": "assistant", "content": example.texts[0]}]
        for example in examples
    ]
    (directory / "lines.txt").write_text("\n".join(texts), "utf-8")
    pairs.to_csv(directory / "pairs.csv", index=False)
    pairs.to_csv(directory / "pairs.tsv", index=False, sep="\t")
    pairs.to_json(directory / "pairs.jsonl", orient="records", lines=True)
    pairs.to_parquet(directory / "pairs.parquet")
    pairs.to_excel(directory / "pairs.xlsx", index=False)
    pd.DataFrame({"messages": chats}).to_json(directory / "chats.jsonl", orient="records", lines=True)
    return sorted(directory.iterdir())


def read_corpus(path: Path) -> Corpus:
    return Corpus(open_source(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("pairs", type=Path)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    header("File", "MB of text", "MB/s")
    with tempfile.TemporaryDirectory() as directory:
        paths = write_files(arguments.texts, arguments.pairs, Path(directory))
        seconds = best_seconds({path.name: partial(read_corpus, path) for path in paths}, ROUNDS)
        for path in paths:
            megabytes = read_corpus(path).bytes / 1e6
            row(f"`{path.name}`", f"{megabytes:.0f}", f"{megabytes / seconds[path.name]:.0f}")


if __name__ == "__main__":
    main()
