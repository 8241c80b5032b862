import pytest

from unmask.data.corpus import Corpus
from unmask.data.parallel import attach_target_files
from unmask.data.sources import ReadOptions, open_source


@pytest.fixture
def read_corpus():
    """Return the corpus of some data, with its rows as (condition, text) under `pairs`."""

    def read(data, *, target_file=None, split="train", **options):
        corpus = Corpus(open_source(attach_target_files(data, target_file), ReadOptions(**options), split=split))
        corpus.pairs = [(condition, text) for text, condition in corpus.rows([True] * len(corpus))]
        corpus.texts = [text for _, text in corpus.pairs]
        return corpus

    return read
