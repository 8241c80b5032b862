import pytest
import torch

from unmask.data.canvas import canvas_of, source_canvas
from unmask.data.tokenizer import Specials
from unmask.networks.config import TransformerConfig
from unmask.networks.layers import dropout
from unmask.networks.memory import Memory
from unmask.networks.stream import stream
from unmask.networks.transformer import Transformer

SPECIALS = Specials(pad=0, mask=1, start=2, end=3)
SOURCES, ROWS = [[5, 6, 7, 8, 9], [7]], [[2, 9, 1, 3], [2, 1, 8, 1, 7, 3]]


def network(**settings):
    torch.manual_seed(0)
    made = Transformer(TransformerConfig(width=64, layers=2, **settings), 12, 12, 32, SPECIALS.mask)
    for weight in made.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return made.eval()


def hidden(made, sources, rows, at):
    canvas = canvas_of(rows, rows, 0)
    return made(canvas.tokens, canvas.present, torch.tensor(at), None, made.read(source_canvas(sources, SPECIALS)))


@pytest.mark.parametrize("positions", ["rotary", "learned"])
@pytest.mark.parametrize("conditioning", ["prefix", "joint", "cross"])
def test_a_row_depends_on_its_source_and_not_on_its_batch(conditioning, positions):
    made = network(conditioning=conditioning, positions=positions)
    alone = torch.cat([hidden(made, SOURCES[:1], ROWS[:1], [2]), hidden(made, SOURCES[1:], ROWS[1:], [3])])
    with torch.no_grad():
        torch.testing.assert_close(hidden(made, SOURCES, ROWS, [2, 9]), alone, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(hidden(made, [[8]], ROWS[1:], [3]), alone[1:], atol=1e-3)


@pytest.mark.parametrize("conditioning", ["prefix", "cross", None])
@torch.no_grad()
def test_the_cache_is_exact(conditioning):
    made, tokens = (
        network(conditioning=conditioning, attention="causal", shifted=True),
        torch.tensor([[2, 9, 5, 8, 7, 3]] * 2),
    )

    def read():
        return made.read(source_canvas(SOURCES, SPECIALS)) if conditioning else Memory(tokens[:, :0].bool())

    whole = made(tokens, tokens > 0, torch.arange(7, 12), None, read())
    memory, before, steps = read(), torch.tensor([1, 1]), []
    for place in range(5):
        laid = stream(tokens[:, place, None], before, torch.tensor([place] * 2), tokens[:1, :0], 0, 1)
        steps.append(made.advance(laid, None, memory)[1])
        memory.keep(torch.ones(2, 1).bool())
        before = tokens[:, place]
    torch.testing.assert_close(torch.cat(steps), whole, atol=1e-4, rtol=1e-4)


def test_a_run_of_masks_is_as_if_it_followed_its_anchor():
    made, start, before, none = network(shifted=True), torch.tensor([0]), torch.tensor([1]), torch.zeros(1, 0).long()
    both = made.advance(stream(torch.tensor([[2, 9, 5, 8]]), before, start, torch.tensor([[1, 3]]), 2, 1), None, None)[
        0
    ]
    for run, tokens in [(both[4:6], [2, 9, 1, 1]), (both[6:], [2, 9, 5, 8, 1, 1])]:
        plain = made.advance(stream(torch.tensor([tokens]), before, start, none, 0, 1), None, None)[0]
        torch.testing.assert_close(run, plain[-2:], atol=1e-4, rtol=1e-4)


def test_an_emptied_source_is_no_source():
    emptied = source_canvas(SOURCES, SPECIALS).emptied(torch.tensor([True, False]))
    assert [row[present].tolist() for row, present in zip(emptied.tokens, emptied.present, strict=True)] == [
        [2, 3],
        [2, 7, 3],
    ]


def test_dropout_keeps_the_mean_and_differs_each_time():
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(200, 200), 0.25) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)
