"""Each flag of a command is a keyword of the same name in its Python function."""

import inspect
import keyword
from typing import Unpack, get_args, get_origin

import openai
import pytest
from typer.main import get_command

import unmask
from unmask.cli.app import app
from unmask.server.app import create_app

# Flags that select the command's input files and output format. Python takes and returns the values themselves.
TEXT_IO_FLAGS = {"--input", "--document", "--column", "--encoding", "--json", "--animation"}
# For each command: the functions that it calls, and the flags that have no meaning in them.
COMMANDS = {
    "generate": ([unmask.load, unmask.Model.generate], TEXT_IO_FLAGS - {"--document"}),
    "fill": ([unmask.load, unmask.Model.fill], TEXT_IO_FLAGS),
    "rewrite": ([unmask.load, unmask.Model.rewrite], TEXT_IO_FLAGS),
    "score": ([unmask.load, unmask.Model.score], {"--json"}),
    "eval": ([unmask.evaluate], {"--json"}),
    "train": ([unmask.train], {"--json"}),
    "compare": ([unmask.compare], {"--json"}),
    "distill": ([unmask.distill, unmask.train], set()),
    "serve": ([unmask.load, create_app], {"--host", "--port"}),
    "push": ([unmask.Model.push_to_hub], set()),
}
COMMANDS_WITHOUT_FUNCTION = {"demo", "recipes"}


def get_keywords(function):
    names = set()
    for parameter in inspect.signature(function).parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            names.update(get_args(parameter.annotation)[0].__annotations__)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            names.add(parameter.name)
    return names


def get_flags(command_name):
    """Return the flags in the command's help, except abbreviations and the `--no-` forms of booleans."""
    flags = set()
    for parameter in get_command(app).commands[command_name].params:
        if parameter.param_type_name == "option" and not parameter.hidden:
            flags.add(max(parameter.opts, key=len))
            flags.update(flag for flag in parameter.secondary_opts if not flag.startswith("--no-"))
    return flags


def convert_to_keyword(flag):
    name = flag.lstrip("-").replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


@pytest.mark.parametrize("command_name", sorted(get_command(app).commands.keys() - COMMANDS_WITHOUT_FUNCTION))
def test_each_flag_is_a_keyword(command_name):
    functions, exempt_flags = COMMANDS[command_name]
    keywords = set().union(*map(get_keywords, functions))
    assert {flag for flag in get_flags(command_name) if convert_to_keyword(flag) not in keywords} == exempt_flags


def test_parallel_is_negation_of_left_to_right(quick_train, made, serving):
    model = quick_train(made.pairs(100), steps=4)
    expected = {value: model.generate("one two", left_to_right=not value, seed=0) for value in (True, False)}
    assert expected[True] != expected[False]
    with openai.OpenAI(base_url=f"{serving(model)}/v1", api_key="unused", max_retries=0) as client:
        for parallel, results in expected.items():
            assert model.generate("one two", parallel=parallel, seed=0) == results
            response = client.completions.create(
                model="any", prompt="one two", seed=0, extra_body={"parallel": parallel}
            )
            assert response.choices[0].text == results[0].text
    with pytest.raises(unmask.UnmaskError, match="parallel=True conflicts with left_to_right=True"):
        model.generate("one two", parallel=True, left_to_right=True)
    with pytest.raises(unmask.UnmaskError, match="parallel must be a boolean"):
        model.generate("one two", parallel="no")


def test_ban_file_extends_ban(hub_folders, tmp_path):
    model = unmask.load(hub_folders["bert"], "cpu")
    template = "Mia saw a ___{1 word}."
    first, second = (result.blanks[0] for result in model.fill(template, n=2, temperature=0))
    path = tmp_path / "banned.txt"
    path.write_text(f"{first}\n")
    actual = model.fill(template, n=2, temperature=0, ban=second, ban_file=str(path))
    assert actual == model.fill(template, n=2, temperature=0, ban=[second, first])
    assert not {first, second} & {result.blanks[0] for result in actual}
    with pytest.raises(unmask.UnmaskError, match="ban_file must be a path"):
        model.fill(template, ban_file=3)


def test_server_rejects_ban_file(hub_folders, serving, write_files):
    path = write_files({"banned.txt": "duck\n"}) / "banned.txt"
    address = serving(unmask.load(hub_folders["bert"], "cpu"))
    with (
        openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as client,
        pytest.raises(openai.BadRequestError, match=r"ban_file.*not supported"),
    ):
        client.completions.create(model="any", prompt="Mia", extra_body={"ban_file": str(path)})


def test_push_to_hub_is_private_unless_requested(quick_train, monkeypatch):
    model = quick_train(steps=1)
    monkeypatch.setattr("unmask.model.push_model", lambda *_, private, token: "private" if private else "public")
    for options in ({}, {"public": False}, {"private": True}):
        assert model.push_to_hub("user/name", **options) == "private"
    for options in ({"public": True}, {"private": False}):
        assert model.push_to_hub("user/name", **options) == "public"
    with pytest.raises(unmask.UnmaskError, match="public=True conflicts with private=True"):
        model.push_to_hub("user/name", public=True, private=True)
