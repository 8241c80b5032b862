"""No JSON value causes a server error."""

import json

import pytest

from unmask.sampling.options import Sampling
from unmask.server.bodies import FillBody, GenerateBody, RewriteBody
from unmask.server.openai_bodies import NEUTRAL_VALUES, ChatBody, CompletionBody

ROUTES = {
    "/v1/completions": (CompletionBody, {"prompt": "a", "max_tokens": 2}),
    "/v1/chat/completions": (ChatBody, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}),
    "/v1/generate": (GenerateBody, {"text": "a", "length": 2}),
    "/v1/fill": (FillBody, {"text": "a [MASK]"}),
    "/v1/rewrite": (RewriteBody, {"text": "a"}),
}
INVALID_VALUES = {
    r'"\ud800"': "lone surrogates",
    r'["a\udfff"]': "lone surrogates",
    r'{"\ud800": 1}': "lone surrogates",
    "NaN": "finite",
    "-Infinity": "finite",
    "1e999": "finite",
    str(2**64): "64 bits",
    "-" + "9" * 5000: "64 bits",
    "[" * 128 + "]" * 128: "128 levels",
}
UNUSUAL_VALUES = [True, 0, -1, 2**63, 1e308, 5e-324, "", "2", "\0", [], [[]], [None], {}, {"a": {}}]


def get_field_names(body_class):
    names = {field.alias or name for name, field in body_class.model_fields.items()}
    return sorted(names | Sampling.model_fields.keys() | NEUTRAL_VALUES.keys() | {"user", "unknown"})


def add_raw_field(body, name, value_json):
    other_fields = {key: value for key, value in body.items() if key != name}
    return json.dumps(other_fields | {name: "PLACEHOLDER"}).replace('"PLACEHOLDER"', value_json)


@pytest.fixture
def address(serving, masked_model):
    return serving(masked_model)


@pytest.mark.parametrize("path", ROUTES)
def test_invalid_value_in_any_field_gives_400_that_names_field(address, send_raw, path):
    body_class, body = ROUTES[path]
    for name in get_field_names(body_class):
        for value_json, reason in INVALID_VALUES.items():
            response = send_raw(address, path, add_raw_field(body, name, value_json))
            error = json.loads(response.text)["error"]
            assert (response.status, error["param"]) == (400, name)
            assert reason in error["message"]
    assert send_raw(address, path, body).status == 200


@pytest.mark.parametrize("path", ROUTES)
def test_unusual_value_in_any_field_gives_no_server_error(address, send_raw, path):
    body_class, body = ROUTES[path]
    failures = []
    for name in get_field_names(body_class):
        for value in UNUSUAL_VALUES:
            response = send_raw(address, path, body | {name: value})
            if response.status not in (200, 400) or "server_error" in response.text:
                failures.append((name, value))
    assert not failures


@pytest.mark.parametrize("depth", [2000, 100_000])
def test_deep_nesting_gives_400_that_states_limit(address, send_raw, depth):
    for opening, closing in [("[", "]"), ('{"a":', "}")]:
        nested = opening * depth + "1" + closing * depth
        for body in (nested, f'{{"schema": {nested}}}', f'{{"metadata": {nested}}}'):
            response = send_raw(address, "/v1/completions", body)
            assert response.status == 400
            assert "128 levels" in response.text


def test_nesting_at_limit_is_accepted(address, send_raw):
    body = add_raw_field({"max_tokens": 1}, "metadata", "[" * 127 + "]" * 127)
    assert send_raw(address, "/v1/completions", body).status == 200


def test_lone_surrogate_in_key_is_not_echoed(address, send_raw):
    response = send_raw(address, "/v1/generate", r'{"\ud800": 1}')
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, r"\ud800")


def test_content_length_with_too_many_digits_gives_400(address, send_raw):
    assert send_raw(address, "/v1/generate", "{}", {"Content-Length": "0" * 5000 + "2"}).status == 400


@pytest.mark.parametrize(("name", "cause"), [("nested30_schema.json", "20 levels"), ("badref_schema.json", "#/nope")])
def test_invalid_schema_gives_400_and_server_keeps_serving(address, send_raw, request, name, cause):
    schema = json.loads((request.config.rootpath / "tests" / "inputs" / name).read_text())
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    for path, fields, param in [
        ("/v1/generate", {"schema": schema}, "schema"),
        ("/v1/fill", {"schema": schema, "stream": True}, "schema"),
        ("/v1/chat/completions", {"response_format": response_format}, "response_format"),
    ]:
        _, body = ROUTES[path]
        response = send_raw(address, path, body | fields)
        error = json.loads(response.text)["error"]
        assert (response.status, error["param"]) == (400, param)
        assert cause in error["message"]
        assert send_raw(address, path, body).status == 200
