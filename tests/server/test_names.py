"""Responses show names, never the server's paths."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import unmask
from unmask.server.names import PathRedactor, get_public_name

PRIVATE_DIRECTORY = "private-directory"


@pytest.fixture
def model_directory(tmp_path, hub_folders):
    return shutil.copytree(hub_folders["roberta"], tmp_path / PRIVATE_DIRECTORY / "writer")


@pytest.fixture
def classifier_directory(model_directory):
    directory = model_directory.with_name("critic")
    config = transformers.AutoConfig.from_pretrained(model_directory, id2label={0: "bad", 1: "good"})
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(model_directory).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("is_relative", [False, True])
def test_no_response_contains_path(
    serving, send_raw, model_directory, classifier_directory, tmp_path, monkeypatch, is_relative
):
    if is_relative:
        monkeypatch.chdir(tmp_path)
        model_directory = model_directory.relative_to(tmp_path)
        classifier_directory = classifier_directory.relative_to(tmp_path)
    address = serving(unmask.load(model_directory, "cpu"), str(model_directory), classifier=str(classifier_directory))
    [listing] = json.loads(send_raw(address, "/v1/models").text)["data"]
    assert (listing["id"], listing["unmask"]["name"]) == ("writer", "writer")
    assert listing["unmask"]["classifier"]["name"] == "critic"

    steered_body = {"text": "a", "length": 2, "toward": "good", "guidance": "2"}
    responses = [
        send_raw(address, "/v1/generate", steered_body),
        send_raw(address, "/v1/generate", steered_body | {"toward": "unknown"}),
        send_raw(address, "/v1/completions", {"max_tokens": 2, "stream": True}),
    ]
    assert [response.status for response in responses] == [200, 400, 200]
    paths = ["/", "/playground.js", "/openapi.json", "/metrics", "/v1/models", "/v1/models/writer", "/v1/models/other"]
    responses += [send_raw(address, path) for path in paths]
    (classifier_directory / "model.safetensors").rename(classifier_directory / "renamed")
    (classifier_directory / "renamed").touch()  # A newer file makes the next request load the classifier again.
    responses.append(send_raw(address, "/v1/generate", steered_body))
    assert "Cannot load 'critic' as the classifier." in responses[-1].text
    for response in responses:
        assert PRIVATE_DIRECTORY not in response.text + response.headers
        assert str(tmp_path) not in response.text + response.headers


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("organization/model", "organization/model"),
        ("/missing/runs/news", "news"),
        ("missing/runs/news/", "news"),
        ("~/news", "news"),
        ("./news", "news"),
        (Path("runs/news"), "news"),
    ],
)
def test_get_public_name_keeps_hub_ids_and_strips_directories(location, expected):
    assert get_public_name(location) == expected


def test_redactor_leaves_punctuation_when_model_is_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    redactor = PathRedactor([".", "organization/model"])
    assert redactor.redact("Bad option: organization/model.") == "Bad option: organization/model."
    assert redactor.redact(f"'{tmp_path}' cannot steer.") == f"'{tmp_path.name}' cannot steer."
