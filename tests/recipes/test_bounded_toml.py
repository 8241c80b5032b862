import gzip
import subprocess
import sys

import pytest

from unmask import UnmaskError
from unmask.recipes.bounded_toml import MAX_NESTING_DEPTH, parse_setting_value
from unmask.recipes.schema import read_recipe

DEEP_VALUES = {
    "arrays": "[" * 2000 + "]" * 2000,
    "unclosed": "[" * 2000,
    "tables": "{a=" * 2000 + "1" + "}" * 2000,
    "dotted": "{" + "a." * 2000 + "a=1}",
    "just-over": "[" * (MAX_NESTING_DEPTH + 1) + "]" * (MAX_NESTING_DEPTH + 1),
}
DOCUMENTS = {
    **{name: (f"label = {value}", "limit of 32 levels") for name, value in DEEP_VALUES.items()},
    "key": ("a." * 400_000 + "a = 1", "limit of 32 levels"),
    "quoted-key": ('"a.\\"" . \'b\' .' * 2000 + "a = 1", "limit of 32 levels"),
    "header": ("[" + "a." * 2000 + "a]", "limit of 32 levels"),
    "size": ("# comment\n" * 200_000, "limit of 1 MB"),
    "integer": ("name = " + "9" * 5000, "too many digits"),
    "extends-list": ("extends = [1]", "not list"),
    "extends-long-name": (f"extends = '{'a' * 5000}'", "There is no recipe"),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_recipe_file_beyond_a_limit_exits_with_a_short_message(cli, tmp_path, name):
    document, expected = DOCUMENTS[name]
    (tmp_path / "recipe.toml").write_text(document)
    status, _, error = cli("recipes", tmp_path / "recipe.toml")
    assert status == 2
    assert expected in " ".join(error.split())
    assert len(error) < 700


def test_size_limit_applies_after_decompression(tmp_path):
    (tmp_path / "recipe.toml.gz").write_bytes(gzip.compress(b"# comment\n" * 200_000))
    with pytest.raises(UnmaskError, match="limit of 1 MB"):
        read_recipe(tmp_path / "recipe.toml.gz")


def test_extends_rejects_a_cycle_and_a_long_chain(tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.toml").write_text(f'extends = "{index + 1}.toml"')
    (tmp_path / "40.toml").write_text('extends = "mdlm"')
    assert read_recipe(tmp_path / "10.toml").process == read_recipe("mdlm").process
    with pytest.raises(UnmaskError, match="limit of 32 files"):
        read_recipe(tmp_path / "9.toml")
    (tmp_path / "40.toml").write_text('extends = "38.toml"')
    with pytest.raises(UnmaskError, match=r"38\.toml extends itself, by way of 40\.toml"):
        read_recipe(tmp_path / "36.toml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1", 1), ("true", True), ("cosine", "cosine"), ("owner/model-1.5", "owner/model-1.5"), ("[{a=1}]", [{"a": 1}])],
)
def test_parse_setting_value_reads_toml_or_a_bare_string(text, expected):
    assert parse_setting_value("key", text) == expected


@pytest.mark.parametrize("name", DEEP_VALUES)
def test_parse_setting_value_rejects_deep_nesting(name):
    with pytest.raises(UnmaskError, match="'stages' is nested deeper than the limit of 32 levels"):
        parse_setting_value("stages", DEEP_VALUES[name])


def test_python_settings_beyond_a_limit_are_rejected(quick_train):
    deep = {}
    for _ in range(2000):
        deep = {"a": deep}
    cyclic = []
    cyclic.append(cyclic)
    shared = [0]
    for _ in range(20):
        shared = [shared] * 10
    for settings, expected in [
        ({"label": deep}, "limit of 32 levels"),
        ({"space.cascade": cyclic}, "limit of 32 levels"),
        ({"label.a": shared}, "limit of 1,000,000 values"),
        ({"a." * 2000 + "a": 1}, "limit of 32 levels"),
        ({1: 1}, "must be a string"),
    ]:
        with pytest.raises(UnmaskError, match=expected) as error:
            quick_train(set=settings)
        assert len(str(error.value)) < 300


def test_module_does_not_import_torch():
    script = "import sys, unmask.recipes.bounded_toml; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
