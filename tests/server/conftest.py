import http.client
import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

import unmask


@pytest.fixture(scope="session")
def masked_model(hub_folders):
    """Untrained, with a byte-level tokenizer."""
    return unmask.load(hub_folders["roberta"], "cpu")


@pytest.fixture
def connect(serving):
    """Serve a model, and return the official client for it."""
    clients = []

    def start(model, *arguments, **options):
        address = serving(model, *arguments, **options)
        clients.append(openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0))
        return clients[-1]

    yield start
    for client in clients:
        client.close()


@pytest.fixture
def send_raw():
    """Send a request that the official client would reject. `body` is a string, a JSON value, or None for GET."""

    def send(address, path, body=None, headers=None):
        connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
        data = body if isinstance(body, str | None) else json.dumps(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request("GET" if body is None else "POST", path, data, headers)
        with connection.getresponse() as response:
            text = response.read().decode()
        connection.close()
        return SimpleNamespace(status=response.status, headers=str(response.headers), text=text)

    return send
