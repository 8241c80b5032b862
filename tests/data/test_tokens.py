from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmask.data.corpus import Corpus, Tokens
from unmask.data.sources import open_source
from unmask.data.tokenizer import MAX_TOKEN_CHARACTERS, Specials, from_stock, load_stock, train_bpe, train_characters
from unmask.data.windows import training_batches, windows
from unmask.text.stories import is_valid, stories

LOOKALIKES = "<|mask|> <|end|><|pad|> [MASK] [SEP] <0x41>"
TOKENIZERS = [train_bpe([*stories(50), *[LOOKALIKES] * 50], 512), train_characters(stories(50))]
SPECIALS = Specials(pad=0, mask=1, start=2, end=3)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@given(st.text() | st.sampled_from([LOOKALIKES, "汉字 🙂\n\tif x:  y"]))
def test_any_text_round_trips_as_text(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == tokenizer.decode_after(ids) == text
    assert not set(ids) & set(tokenizer.specials.model_dump().values())


def test_tokens_of_a_large_alphabet_are_whole_characters():
    rng = np.random.default_rng(0)
    texts = ["".join(map(chr, 0x4E00 + 37 * rng.zipf(1.3, 30).clip(max=400))) for _ in range(500)]
    tokenizer = train_bpe(texts, 1024)
    rows = tokenizer.encode_batch(texts)
    assert ["".join(tokenizer.pieces[token] for token in row) for row in rows] == texts
    assert max(map(len, rows)) <= 30


def test_hub_tokenizers_keep_lookalikes_as_text(hub_folder):
    tokenizer = from_stock(load_stock(str(hub_folder)))
    assert not set(tokenizer.encode("a [MASK] [SEP]")) & {tokenizer.specials.mask, tokenizer.specials.end}


def test_equal_texts_are_held_out_together():
    texts = np.array(stories(400) * 3)
    held = Corpus(open_source(texts.tolist())).held_out()
    assert 0.03 < held.mean() < 0.07
    assert not set(texts[held]) & set(texts[~held])


def numbered_tokens(lengths, running=False):
    lengths = np.array(lengths)
    return Tokens(np.arange(4, 4 + lengths.sum(), dtype=np.uint16), lengths.cumsum() - lengths, lengths, running)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(2, 12), st.integers(0, 9))
def test_windows_hold_every_token_once_and_mark_true_ends_only(lengths, context, seed):
    source = numbered_tokens(lengths)
    canvas = windows(source, context, np.random.default_rng(seed)).canvas(slice(None), SPECIALS)
    assert sorted(canvas.tokens[canvas.free].tolist()) == source.ids.tolist()
    assert canvas.free.sum(-1).max() <= context
    assert (canvas.tokens == SPECIALS.start).sum() == (canvas.tokens == SPECIALS.end).sum() == len(lengths)
    assert (canvas.present == (canvas.tokens != SPECIALS.pad)).all()


def test_skipping_batches_continues_the_same_stream():
    source = numbered_tokens(range(1, 30))
    whole, later = (training_batches(source, SPECIALS, 8, 40, 5, skip) for skip in (0, 37))
    assert [batch.tokens.tolist() for batch in islice(whole, 37, 45)] == [b.tokens.tolist() for b in islice(later, 8)]


def test_story_checker():
    assert all(map(is_valid, stories(200)))
    assert len(set(stories(1000))) > 950
    good = "Mia walked to the park. She met a grey duck that quacked. She gave the duck some bread. Mia went home calm."
    assert is_valid(good)
    for right, wrong in [
        ("She met", "He met"),
        ("quacked", "barked"),
        ("some bread", "a bone"),
        ("Mia went", "Zoe went"),
    ]:
        assert not is_valid(good.replace(right, wrong))


@pytest.mark.parametrize(
    "secret", ["4111111111111111", "qzjxkvbwpfgmyhdc", "AKIAIOSFODNN7EXAMPLE", "٤١١١٢٢٢٢٣٣٣٣٤٤٤٤", "#!%&*+-/<=>?@^~|"]
)
def test_train_bpe_does_not_store_a_repeated_secret(secret):
    tokenizer = train_bpe([*stories(50), *[f"My key is {secret} now.", secret] * 12], 4096)
    assert max(map(len, tokenizer.pieces)) <= MAX_TOKEN_CHARACTERS
    assert max(sum(map(str.isdigit, piece)) for piece in tokenizer.pieces) <= 3
    assert len(tokenizer.encode(secret)) > 1
    assert tokenizer.decode(tokenizer.encode(secret)) == secret


def test_train_bpe_keeps_every_character_when_it_samples_the_texts(monkeypatch):
    monkeypatch.setattr("unmask.data.tokenizer.MAX_DISTINCT_WORD_BYTES", 100)
    characters = [chr(0x4E00 + index) for index in range(100)]
    tokenizer = train_bpe([character * 5 for character in characters], 1024)
    assert {len(row) for row in tokenizer.encode_batch(characters)} == {1}
    assert sum(len(set(piece)) == 1 and len(piece) == 2 for piece in tokenizer.pieces) < 10
