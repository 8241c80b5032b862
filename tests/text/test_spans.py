import torch

from unmask.data.canvas import canvas_of
from unmask.data.tokenizer import Specials
from unmask.text.spans import alternate_spans, cut_out, prefix_or_scattered, with_one_run_free

SPECIALS = Specials(pad=0, mask=1, start=2, end=3)


def texts(lengths):
    rows = [[2, *range(10, 10 + length), 3] for length in lengths]
    return canvas_of(rows, [[token > 3 for token in row] for row in rows], 0)


def test_putting_a_paragraph_back_restores_its_document():
    batch = texts(range(1, 40))
    cut = cut_out(with_one_run_free(batch, torch.tensor(0.3), torch.Generator().manual_seed(0)), SPECIALS)
    for row, length in enumerate(range(1, 40)):
        source, target = (
            cut.source.tokens[row][cut.source.present[row]].tolist(),
            cut.tokens[row][cut.free[row]].tolist(),
        )
        place = source.index(1)
        assert (source.count(1), len(target)) == (1, max(1, 3 * length // 10))
        assert source[:place] + target + source[place + 1 :] == batch.tokens[row][batch.present[row]].tolist()


def test_the_text_between_two_blanks_is_given_within_the_target():
    cut = cut_out(canvas_of([[2, 10, 1, 11, 1, 12, 3]], [[0, 0, 1, 0, 1, 0, 0]], 0), SPECIALS)
    assert (cut.source.tokens.tolist(), cut.tokens.tolist()) == ([[2, 10, 1, 12, 3]], [[2, 1, 11, 1, 3]])
    assert cut.free.tolist() == [[False, True, False, True, False]]


def test_a_fifth_of_the_rows_have_no_span_given_and_none_has_over_five():
    given = alternate_spans(texts([200] * 2000).free, torch.Generator().manual_seed(0))[:, 1:-1]
    spans = (given[:, 1:] != given[:, :-1]).sum(-1) + 1
    assert torch.allclose(spans.bincount()[1:] / 2000, torch.full([5], 0.2), atol=0.03)
    assert abs(given[:, 0].float().mean() - 0.4) < 0.03


def test_half_the_given_parts_are_prefixes():
    given = prefix_or_scattered(texts([200] * 2000).free, torch.Generator().manual_seed(0))[:, 1:-1]
    assert abs((given[:, 1:] <= given[:, :-1]).all(-1).float().mean() - 0.5) < 0.04
    assert abs(given.float().mean() - 0.5) < 0.03
