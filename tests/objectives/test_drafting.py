import pytest
import torch

import unmask
from unmask.data.canvas import Canvas, canvas_of, source_canvas
from unmask.recipes.schema import read_recipe


@pytest.fixture
def predicted(translator):
    """For one target: the plain predictions, and those of a pass that drafts behind every token."""
    words, objective = translator.parts.tokenizer, translator.parts.next_token()

    @torch.no_grad()
    def run(target):
        row = [words.specials.start, *words.encode(target), words.specials.end]
        own = canvas_of([row], [[0] + [1] * (len(row) - 2) + [0]], words.specials.pad)
        source = source_canvas([words.encode("one two three four five")], words.specials)
        batch = Canvas(own.tokens, own.present, own.free, source)
        drafted = objective.with_drafts(batch, 4, objective.read(batch), torch.Generator().manual_seed(0))
        return objective.predictions(batch, objective.read(batch)), *drafted

    return run


def test_masks_in_a_pass_leave_its_next_tokens_alone(predicted):
    plain, following, _ = predicted("eins zwei drei vier fünf")
    torch.testing.assert_close(following, plain, atol=1e-4, rtol=1e-4)


def test_a_draft_knows_the_tokens_before_its_own_and_no_others(predicted):
    (states, targets), (others, changed) = (predicted(f"eins zwei {word} vier fünf")[2] for word in ("drei", "sechs"))
    moved = (states - others).norm(dim=-1) > 1e-4
    assert not moved[targets != changed].any()
    assert moved[1:][(targets != changed)[:-1]][0]  # the next in the run, which only the link can have told


def test_drafting_needs_a_stage_that_goes_left_to_right():
    with pytest.raises(unmask.UnmaskError, match="'drafting' belongs"):
        read_recipe("masked").for_task("text", {"stages.1.drafting": 1})
