import pytest

from unmask import UnmaskError
from unmask.text.template import Blank, Template, parse_template


def test_every_form():
    text = r"a ___ b _____{5} c ___{0, 12}___{3,4 words} [MASK] \___ __ ___{name}"
    assert parse_template(text) == Template(
        ("a ", " b ", " c ", "", " ", " ___ __ ", "{name}"),
        (Blank(), Blank((5, 5)), Blank((0, 12)), Blank((3, 4), in_words=True), Blank((1, 1)), Blank()),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("none", "no blank"),
        (r"\___", "no blank"),
        ("___{5,2}", "empty"),
        ("___{0}", "empty"),
        ("___{-1}", "Cannot read"),
        ("___{5 words", "Cannot read"),
        ("___{2 cats}", "Cannot read"),
    ],
)
def test_bad_templates(text, cause):
    with pytest.raises(UnmaskError, match=cause):
        parse_template(text)
