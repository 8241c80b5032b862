import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unmask
from unmask.cli.terminal import difference
from unmask.text.stories import stories


def test_at_low_strength_the_least_likely_word_goes_first(model):
    for story in stories(8, seed=2):
        spoilt = story.replace(" the ", " was ", 1)
        assert model.rewrite(spoilt, strength=0.01, seed=0)[0].text == story or spoilt == story


def test_no_strength_changes_nothing_and_more_changes_more(model):
    texts = stories(12, seed=2)

    def kept(strength):
        results = model.rewrite(texts, strength=strength, seed=0, steps=4, candidates=1)
        return sum(len(set(new.text.split()) & set(old.split())) for new, old in zip(results, texts, strict=True))

    assert [one.text for one in model.rewrite([*texts, "", " ?"], strength=0)] == [*texts, "", " ?"]
    assert kept(0.2) > kept(1)


@settings(max_examples=10)
@given(st.text(max_size=20), st.floats(0, 1))
def test_what_is_kept_comes_back_byte_for_byte(model, kept, strength):
    text = f"Mia went {kept} to\r\nthe  park."
    [result] = model.rewrite(text, strength=strength, keep=[(8, 10 + len(kept)), "the  park"], seed=0, steps=2)
    assert f" {kept} " in result.text
    assert "\r\nthe  park" in result.text


def test_a_banned_word_is_rewritten_at_any_strength(model):
    [result] = model.rewrite("Mia went to the Park today.", strength=0, ban="park", seed=0)
    assert re.fullmatch(r"Mia went to the (?!(?i:park)\b)\S+ today\.", result.text)


def test_a_ban_holds_for_marks_across_seams_and_under_a_label(model, reviewer):
    story = stories(1)[0]
    assert "." not in model.rewrite(story, strength=0, ban=".", seed=0)[0].text
    before = story.split(" the ")[0].split()[-1]
    assert (
        f"{before} the "
        not in model.rewrite(story.replace(" the ", " was ", 1), strength=0.01, ban=f"{before} the", seed=0)[0].text
    )
    assert "soup" not in reviewer.rewrite("the soup was good.", label="Happy", ban="soup", seed=0)[0].text
    with pytest.raises(unmask.UnmaskError, match="kept, and banned"):
        model.rewrite("Mia sat.", keep="Mia", ban="mia")


def test_a_label_changes_the_one_word_that_carries_it(reviewer):
    texts = ["the soup was very good.", "the room was lovely.", "the tea was awful."]
    first, second, third = (one.text for one in reviewer.rewrite(texts, label="Sad", seed=0))
    assert re.fullmatch(r"the soup was very (bad|awful|cold)\.", first)
    assert re.fullmatch(r"the room was (bad|awful|cold)\.", second)
    assert third == texts[2]


def test_a_long_document_is_rewritten_line_by_line(model):
    text = "\n".join(stories(40, seed=4))
    assert model.rewrite(text, strength=0.05, seed=0, steps=2)[0].text.count("\n") == 39


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"strength": 2}, "from 0 to 1"), ({"keep": "Tom"}, "not in the text"), ({"pattern": "a"}, "generate and fill")],
)
def test_refusals(model, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        model.rewrite("Mia sat.", **options)


def test_the_command_prints_plain_text_to_a_pipe(cli, label_folder, tmp_path):
    (tmp_path / "banned").write_text("bad\nawful\n")
    arguments = "rewrite", "the tea was good.", "-m", label_folder, "--label", "sad", "--ban-file", tmp_path / "banned"
    assert cli(*arguments, "--seed", 0)[:2] == (0, "the tea was cold.\n")


def test_the_difference_marks_words_and_spells_out_control_characters():
    assert difference("the tea\x1b was good.", "the tea\x1b was bad.").plain == "the tea\\x1b was [-good-]{+bad+}."
