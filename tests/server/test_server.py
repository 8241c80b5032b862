import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from urllib.parse import urlsplit

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

import unmask
from unmask.text.stops import before_stop, clear_of_stops

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls its completions


def ask(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) and body != CHUNKS else body
    connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json", **headers})
    with connection.getresponse() as response:
        text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if response.getheader("Content-Type") == "application/json" else text


CHUNKS = [b" " * 600_000] * 2


def metric(address, name):
    families = text_string_to_metric_families(ask(address, "/metrics")[1])
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def client_of(address, key="none"):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)


@pytest.fixture
def address(serving, model):
    return serving(model)


@pytest.fixture
def gate(model):
    """The model's passes are counted, and wait until it is set."""
    event = threading.Event()
    event.passes = 0

    def wait(*_):
        event.passes += 1
        event.wait(30)

    with model.parts.denoiser.register_forward_pre_hook(wait):
        yield event
        event.set()


def test_the_official_client_gets_what_the_library_writes(address, model):
    client = client_of(address)
    assert [one.id for one in client.models.list()] == [client.models.retrieve("stories").id] == ["stories"]
    answer = client.completions.create(model="stories", prompt=["Mia", "Tom lost"], n=2, seed=3)
    Completion.model_validate(answer.model_dump(), strict=True)
    expected = [result for prompt in ("Mia", "Tom lost") for result in model.generate(prompt, n=2, seed=3)]
    assert [(one.index, one.text, one.finish_reason) for one in answer.choices] == [
        (index, result.text, "stop") for index, result in enumerate(expected)
    ]
    given = sum(map(len, model.parts.tokenizer.encode_batch(["Mia", "Tom lost"])))
    written = sum(result.trace.tokens for result in expected)
    assert answer.usage.model_dump(exclude_none=True) == {
        "prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written
    }  # fmt: skip
    cut = client.completions.create(model="any", prompt="Mia", max_tokens=3, echo=True, seed=0, frequency_penalty=0)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    assert cut.choices[0].text == "Mia" + model.generate("Mia", length=3, seed=0)[0].text


def test_a_suffix_makes_a_fill_and_is_taken_literally(address, model):
    ends = {"prefix": "Mia lost her ", "suffix": " at the ___ park."}
    answer = client_of(address).completions.create(model="m", prompt=ends["prefix"], suffix=ends["suffix"], seed=1)
    assert answer.choices[0].text == model.fill(**ends, seed=1)[0].blanks[0]


@pytest.mark.parametrize("options", [{}, {"order": "routing"}, {"revise": 2}, {"candidates": 2}, {"ban": ["was"]}])
@pytest.mark.parametrize("stop", [None, [". ", "never"]])
def test_streamed_pieces_join_to_the_whole_text(address, options, stop):
    asked = {"model": "m", "prompt": ["Mia ", ""], "n": 2, "seed": 1, "stop": stop, "extra_body": options}
    whole = client_of(address).completions.create(**asked)
    *chunks, last = client_of(address).completions.create(**asked, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert "".join(one.text for one in own) == choice.text != ""
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + ["stop"]
        assert ". " not in choice.text or not stop
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) > 8 if not options else len(chunks) == 8


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_nothing_is_sent_that_a_stop_could_take_back(text, stops):
    for size in range(len(text) + 1):
        begun = text[:size]
        if before_stop(begun, stops) != begun:
            assert before_stop(begun, stops) == before_stop(text, stops)
        else:
            assert before_stop(text, stops).startswith(clear_of_stops(begun, stops))


def test_chat_answers_the_last_question_whole_or_streamed(serving, translator):
    chat = client_of(serving(translator)).chat.completions
    messages = [{"role": "system", "content": "Translate."}, {"role": "user", "content": "two six one five"}]
    answer = ChatCompletion.model_validate(chat.create(model="m", messages=messages).model_dump(), strict=True)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("zwei sechs eins fünf", "stop")
    chunks = [
        ChatCompletionChunk.model_validate(one.model_dump())
        for one in chat.create(model="m", messages=messages, stream=True)
    ]
    assert chunks[0].choices[0].delta.role == "assistant"
    with chat.stream(model="m", messages=messages, max_completion_tokens=20) as stream:
        assert stream.get_final_completion().choices[0].message.content == "zwei sechs eins fünf"
    with pytest.raises(openai.BadRequestError, match="the model reads 128"):
        chat.create(model="m", messages=[{"role": "user", "content": "one " * 500}], stream=True)


def test_fill_and_rewrite_take_constraints_and_stream_frames(address, model):
    text, options = "Mia lost her ___ at the ___.", {"ban": ["ball"], "include": ["park"], "seed": 2}
    assert ask(address, "/v1/fill", {"text": text, **options})[1]["results"] == list(
        map(asdict, model.fill(text, **options))
    )
    options = {"strength": 1, "keep": "Mia", "seed": 2}
    [result] = ask(address, "/v1/rewrite", {"text": "Mia lost her hat.", **options})[1]["results"]
    assert result == asdict(model.rewrite("Mia lost her hat.", **options)[0])
    *events, done = ask(address, "/v1/fill", {"text": text, "stream": True, "frames": True})[1].strip().split("\n\n")
    *frames, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert done == "data: [DONE]" and [None, None] in frames[0]["pieces"] and [None, None] not in frames[-1]["pieces"]
    assert "".join(piece for piece, _ in last["results"][0]["history"][-1]) == last["results"][0]["text"]


def test_waiting_requests_share_a_batch_and_keep_their_own_results(serving, model, gate):
    gate.set()
    prompts = ["Mia", "Tom lost his", "", "Ben found a", "word " * 200, "Anna"]
    alone = [
        None if len(prompt) > 99 else model.generate(prompt, seed=seed)[0].text for seed, prompt in enumerate(prompts)
    ]
    address = serving(model)
    for count, batches in [(4, 2), (6, None)]:
        gate.clear()
        with ThreadPoolExecutor(7) as pool:
            pool.submit(ask, address, "/v1/completions", {})
            until(lambda: metric(address, "unmask_running") == 1)
            bodies = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts[:count])]
            answers = [pool.submit(ask, address, "/v1/completions", body) for body in bodies]
            until(lambda count=count: metric(address, "unmask_waiting") == count)
            gate.set()
        texts = [
            body["choices"][0]["text"] if status == 200 else None for status, body in (one.result() for one in answers)
        ]
        assert texts == alone[:count]
        assert batches in (None, metric(address, "unmask_batch_requests_count"))
        until(lambda: metric(address, "unmask_running") == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_clients_that_leave_free_their_work(serving, model, gate, stream):
    address, body = serving(model, queue=1), json.dumps({"n": 200, "stream": stream})
    connections = []
    for place in ("running", "waiting"):
        connections.append(http.client.HTTPConnection(urlsplit(address).netloc))
        connections[-1].request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        until(lambda place=place: metric(address, f"unmask_{place}") == 1 and gate.passes)
    with pytest.raises(openai.RateLimitError):
        client_of(address).completions.create(model="m", prompt="Mia")
    assert ask(address, "/health") == (200, {"status": "ok"})
    for connection in connections:
        connection.close()
    until(lambda: metric(address, "unmask_abandoned_total") == 2)
    gate.set()
    until(lambda: metric(address, "unmask_running") + metric(address, "unmask_waiting") == 0)
    assert gate.passes == 1


BAD = [
    ("completions", {"n": 10**6}, "n: "),
    ("completions", {"max_tokens": 10**9}, "max_tokens"),
    ("completions", {"prompt": ["a"] * 300}, "256 texts"),
    ("completions", {"prompt": []}, "1 to 256"),
    ("completions", {"n": 256, "max_tokens": 4096}, "131,072"),
    ("completions", {"prompt": "a" * 200_000}, "100,000"),
    ("completions", {"prompt": [1, "a"]}, "prompt"),
    ("completions", {"logprobs": 0}, "logprobs: This field is not supported"),
    ("completions", {"temperature": "hot"}, "temperature"),
    ("completions", {"prompt": "\ud800"}, "prompt: Strings must be valid Unicode"),
    ("completions", {"\ud800": 1}, ""),
    ("completions", {"label": "\ud800"}, ""),
    ("completions", {"seeds": [1]}, "seeds"),
    ("completions", {"solver": "ddim", "stream": True}, "does not apply"),
    ("completions", {"stop": ["a"] * 99}, "stop"),
    ("completions", b"{", "JSON object"),
    ("completions", [], "JSON object"),
    ("completions", b"[" * 100_000, ""),
    ("completions", b'{"temperature": NaN}', "temperature"),
    ("completions", b"\xff\xfe\xfd", ""),
    ("chat/completions", {"messages": []}, "no message"),
    ("chat/completions", {"messages": [{"role": "cat", "content": "a"}]}, "role"),
    ("chat/completions", {"messages": [{"role": "user", "content": "a"}], "tools": [{}]}, "tools"),
    ("fill", {"text": "no blank"}, "no blank"),
    ("fill", {"text": "___", "pattern": "("}, "pattern"),
    ("fill", {}, "text"),
    ("fill", {"text": "a ___{20} " * 9000}, "131,072"),
    ("generate", {"schema": {"type": "string", "pattern": "a{99999999999999999999}"}}, "schema"),
    ("generate", {"schema": json.loads('{"items":' * 250 + "{}" + "}" * 250)}, "schema"),
    ("generate", {"pattern": "(" * 500 + ")" * 500}, "pattern"),
    ("fill", {"text": "___", "schema": "schema.json"}, "schema"),
    ("fill", {"text": "___", "classifier": "a/b"}, "classifier"),
    ("fill", {"text": "___", "toward": "a"}, "start the server"),
    ("rewrite", {"text": "a", "keep": [[5, 9]]}, "kept"),
]


def test_bad_requests_get_a_4xx_in_the_shape_of_openai_and_the_next_one_works(address):
    for path, body, cause in BAD:
        status, answer = ask(address, f"/v1/{path}", body)
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), (body, answer)
        assert cause in answer["error"]["message"] and answer["error"].keys() == {"message", "type", "param", "code"}
    assert ask(address, "/v1/completions", b"", **{"Content-Length": "9999999999"})[0] == 413
    assert ask(address, "/v1/completions", CHUNKS)[0] == 413
    assert [ask(address, path)[0] for path in ("/v1/models/other", "/nothing", "/v1/fill")] == [404, 404, 405]
    assert ask(address, "/v1/completions", {"user": "me", "top_p": 1, "logprobs": None})[0] == 200


def test_only_loopback_needs_no_key(serving, model, address, cli, monkeypatch):
    assert ask(address, "/v1/models", Host="elsewhere.example")[0] == 403
    assert ask(address, "/v1/completions", {}, Origin="http://elsewhere.example")[0] == 403
    assert ask(address, "/v1/completions", {}, Origin=address)[0] == 200
    locked = serving(model, api_key="secret")
    assert [ask(locked, path)[0] for path in ("/", "/health", "/metrics", "/v1/models")] == [200, 200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        client_of(locked, "wrong").completions.create(model="m", prompt="Mia")
    assert client_of(locked, "secret").completions.create(model="m", prompt="Mia").choices
    monkeypatch.delenv("UNMASK_API_KEY", raising=False)
    for arguments, cause in [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--port", urlsplit(address).port], "Cannot listen"),
    ]:
        status, _, errors = cli("serve", *arguments)
        assert status == 2 and cause in errors


@pytest.mark.parametrize("name", ["format_2", "format_4", "format_5/ld4lg"])
def test_other_kinds_of_model_are_served_with_what_they_can_do(serving, request, name):
    model = unmask.load(request.config.rootpath / "tests" / name, "cpu")
    address, prompt = serving(model), "one two" * (model.recipe.task == "pairs")
    verbs = ask(address, "/v1/models")[1]["data"][0]["unmask"]["verbs"]
    assert ("fill" in verbs) == (not model.recipe.space.is_latent)
    assert ("pattern" in verbs["generate"]["options"]) == (model.recipe.process.kind == "masked")
    chunks = client_of(address).completions.create(model="m", prompt=prompt, seed=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == model.generate(prompt, seed=0)[0].text
