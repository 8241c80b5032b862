"""Every name that the 0.6.0 manual shows still exists.

`public_api.json` lists those names, and these tests pass on 0.6.0. A command has each flag that the manual mentions and
that its `--help` listed in 0.6.0. The manual says that Python options have the names of the flags, so those are listed.
Remove an entry only together with an upgrade step in CHANGELOG.md.
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import unmask
from unmask.server.app import create_app

PUBLIC_API = json.loads(Path(__file__).with_name("public_api.json").read_text("utf-8"))


def list_dotted_keys(value, prefix=""):
    """Return the keys of nested dicts and lists, spelt as `--set` takes them."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return []
    keys = []
    for key, child in value.items():
        keys.append(f"{prefix}{key}")
        keys.extend(list_dotted_keys(child, f"{prefix}{key}."))
    return keys


@pytest.fixture(scope="module")
def text_model(archive_directory):
    return unmask.load(archive_directory / "models" / "masked-text", "cpu")


@pytest.fixture(scope="module")
def client(text_model):
    with TestClient(create_app(text_model), base_url="http://localhost") as client:
        yield client


@pytest.mark.parametrize(("command", "flags"), PUBLIC_API["commands"].items(), ids=PUBLIC_API["commands"])
def test_command_help_lists_documented_flags(cli, monkeypatch, command, flags):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)  # A narrow table truncates long flags.
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)
    exit_status, stdout, _ = cli(command, "--help")
    assert exit_status == 0
    assert set(flags) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", stdout))


@pytest.mark.parametrize("import_path", PUBLIC_API["signatures"])
def test_callable_has_documented_parameters(import_path):
    expected = PUBLIC_API["signatures"][import_path]
    signature = inspect.signature(pkgutil.resolve_name(import_path))
    bound = signature.bind_partial(*expected["positional"], **dict.fromkeys(expected["keywords"]))
    assert list(bound.arguments)[: len(expected["positional"])] == expected["positional"]
    assert set(expected["keywords"]) <= signature.parameters.keys()


@pytest.mark.parametrize("import_path", PUBLIC_API["attributes"])
def test_object_has_documented_attributes(import_path):
    owner = pkgutil.resolve_name(import_path)
    field_names = getattr(owner, "__dataclass_fields__", {})
    expected = PUBLIC_API["attributes"][import_path]
    assert [name for name in expected if name not in field_names and not hasattr(owner, name)] == []


@pytest.mark.parametrize("call", PUBLIC_API["generate_calls"], ids=lambda call: "-".join(call["keywords"]))
def test_generate_accepts_documented_keywords(archive_directory, call):
    model = unmask.load(archive_directory / "models" / call["model"], "cpu")
    assert [result.index for result in model.generate("the", **call["keywords"])] == [0] * call["keywords"].get("n", 1)


def test_recipes_command_lists_documented_recipes(cli):
    _, stdout, _ = cli("recipes", "--json")
    assert set(PUBLIC_API["recipes"]) <= {json.loads(line)["name"] for line in stdout.splitlines()}


@pytest.mark.parametrize("recipe_name", PUBLIC_API["setting_keys"])
def test_recipe_has_documented_setting_keys(cli, recipe_name):
    _, stdout, _ = cli("recipes", recipe_name, "--json")
    assert set(PUBLIC_API["setting_keys"][recipe_name]) <= set(list_dotted_keys(json.loads(stdout)))


@pytest.mark.parametrize("http_request", PUBLIC_API["http_requests"], ids=lambda http_request: http_request["path"])
def test_route_returns_documented_fields(client, http_request):
    response = client.request(http_request["method"], http_request["path"], json=http_request["body"])
    assert response.status_code == 200, response.text
    assert [substring for substring in http_request["response_substrings"] if substring not in response.text] == []


@pytest.mark.parametrize("task", PUBLIC_API["evaluation_fields"])
def test_evaluate_returns_documented_fields(archive_directory, task):
    lines = (archive_directory / "data" / f"{task}.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines[:12]]
    options = {"judge": "none", "train": rows} if task == "label" else {}
    model_directory = archive_directory / "models" / f"masked-{task}"
    metrics = unmask.evaluate(rows, model_directory, n=2, steps=2, device="cpu", **options)
    assert set(PUBLIC_API["evaluation_fields"][task]) <= metrics.keys()
