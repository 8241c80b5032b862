"""Every request field of the official client is honoured, rejected by name, or reported as ignored."""

import json
import math
import shutil
from statistics import fmean

import openai
import pytest
import transformers
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

import unmask

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates its completions route.

IGNORED_HEADER = "Unmask-Ignored-Fields"
USER_MESSAGE = {"role": "user", "content": "Mia"}
FUNCTION = {"name": "get_time"}
TOOL = {"type": "function", "function": FUNCTION}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}

# The tests of this module and of test_server.py check the effects of these fields.
HONOURED_FIELDS = {
    *("best_of", "echo", "max_completion_tokens", "max_tokens", "messages", "model", "n", "prompt", "response_format"),
    *("seed", "service_tier", "stop", "stream", "stream_options", "suffix", "temperature", "top_p"),
}
REJECTED_VALUES = {
    "audio": {"format": "wav", "voice": "alloy"},
    "frequency_penalty": 0.5,
    "function_call": FUNCTION,
    "functions": [FUNCTION],
    "logit_bias": {"5": 100},
    "logprobs": True,
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "prediction": {"type": "content", "content": "a"},
    "presence_penalty": -1,
    "reasoning_effort": "high",
    "store": True,
    "tool_choice": "required",
    "tools": [TOOL],
    "top_logprobs": 2,
    "verbosity": "low",
    "web_search_options": {},
}
IGNORED_VALUES = {
    "metadata": {"a": "b"},
    "parallel_tool_calls": True,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "user": "a",
}
ROUTE_FIELDS = {
    "completions": set(completion_create_params.CompletionCreateParamsStreaming.__annotations__),
    "chat": set(chat_create_params.CompletionCreateParamsStreaming.__annotations__),
}


@pytest.fixture
def client(connect, masked_model):
    return connect(masked_model)


def send_request(client, route, **fields):
    fields = {"model": "any", "max_tokens": 4, "seed": 0} | fields
    if route == "chat":
        return client.chat.completions.with_raw_response.create(**{"messages": [USER_MESSAGE]} | fields)
    return client.completions.with_raw_response.create(**{"prompt": "Mia"} | fields)


def get_texts(client, route, **fields):
    choices = send_request(client, route, **fields).parse().choices
    return [choice.message.content if route == "chat" else choice.text for choice in choices]


def assert_rejected(client, route, field, match=None, **fields):
    with pytest.raises(openai.BadRequestError, match=match) as error:
        send_request(client, route, **fields)
    assert error.value.param == field
    assert error.value.body["message"].startswith(field)


@pytest.mark.parametrize("route", ROUTE_FIELDS)
def test_every_client_field_is_honoured_rejected_or_reported(client, route):
    fields = ROUTE_FIELDS[route]
    assert not fields - HONOURED_FIELDS - REJECTED_VALUES.keys() - IGNORED_VALUES.keys()
    for field in fields & REJECTED_VALUES.keys():
        assert_rejected(client, route, field, **{field: REJECTED_VALUES[field]})
    for field in fields & IGNORED_VALUES.keys():
        assert send_request(client, route, **{field: IGNORED_VALUES[field]}).headers[IGNORED_HEADER] == field
    assert send_request(client, route, stream=True, user="a").headers[IGNORED_HEADER] == "user"
    assert IGNORED_HEADER not in send_request(client, route).headers
    null_fields = dict.fromkeys(fields - {"model", "messages", "prompt", "max_tokens", "seed"})
    assert get_texts(client, route, **null_fields) == get_texts(client, route)


def test_values_that_request_no_feature_are_accepted(client):
    expected = get_texts(client, "chat")
    for fields in [
        {"tool_choice": "auto"},
        {"tool_choice": "none"},
        {"tool_choice": "auto", "tools": []},
        {"tool_choice": "none", "tools": [TOOL]},
        {"function_call": "auto"},
        {"function_call": "none", "functions": [FUNCTION]},
        {"store": False, "logprobs": False, "modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium"},
        {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"}},
        {"stream_options": {"include_obfuscation": False}},
    ]:
        assert get_texts(client, "chat", **fields) == expected
    assert send_request(client, "chat", service_tier="flex").parse().service_tier == "default"


def test_unsupported_and_conflicting_values_are_rejected_by_name(client):
    json_object = {"type": "json_object"}
    for route, field, fields in [
        ("chat", "tools", {"tool_choice": "auto", "tools": [TOOL]}),
        ("chat", "tool_choice", {"tool_choice": TOOL}),
        ("chat", "stream_options", {"stream": True, "stream_options": {"include_obfuscation": True}}),
        ("chat", "max_completion_tokens", {"max_completion_tokens": 5}),
        ("chat", "response_format", {"response_format": {"type": "json_schema"}}),
        ("chat", "response_format", {"response_format": json_object, "extra_body": {"schema": {"type": "null"}}}),
        ("chat", "response_format", {"response_format": json_object, "extra_body": {"pattern": "a"}}),
        ("completions", "logprobs", {"logprobs": 0}),
        ("completions", "max_tokens", {"extra_body": {"length": 5}}),
        ("completions", "max_tokens", {"max_tokens": 4000}),
        ("completions", "best_of", {"best_of": 2, "n": 3}),
        ("completions", "top_p", {"top_p": 1.5}),
        ("completions", "temperature", {"temperature": -1}),
        ("completions", "prompt", {"prompt": "word " * 500}),
    ]:
        assert_rejected(client, route, field, **fields)


def test_fields_that_model_cannot_honour_are_rejected_by_name(connect, decoder_folders):
    client = connect(unmask.load(decoder_folders["gpt2"], "cpu"))
    assert_rejected(client, "chat", "response_format", response_format={"type": "json_object"})
    assert_rejected(client, "completions", "suffix", suffix=" end")


@pytest.mark.parametrize("route", ROUTE_FIELDS)
def test_top_p_zero_is_greedy(client, route):
    greedy_texts = get_texts(client, route, temperature=0)
    assert get_texts(client, route, top_p=0, temperature=1) == greedy_texts != get_texts(client, route, temperature=1)


def test_json_object_generates_json_objects(client):
    texts = get_texts(client, "chat", response_format={"type": "json_object"}, max_tokens=24, n=3)
    assert [type(json.loads(text)) for text in texts] == [dict] * 3


def test_json_schema_is_enforced_and_its_description_is_reported_as_ignored(client):
    json_schema = {"name": "answer", "description": "A flag.", "strict": True, "schema": {"type": "boolean"}}
    response = send_request(
        client, "chat", response_format={"type": "json_schema", "json_schema": json_schema}, max_tokens=8
    )
    assert response.parse().choices[0].message.content in ("true", "false")
    assert response.headers[IGNORED_HEADER] == "response_format.json_schema.description"


@pytest.mark.parametrize("n", [1, 2])
def test_best_of_returns_n_results_with_highest_mean_log_probability(client, masked_model, n):
    def compute_mean_log_prob(result):
        return fmean(math.log(piece.confidence) for piece in result.history[-1] if piece.confidence)

    expected = []
    for prompt in ["Mia", "Tom"]:
        options = {"candidates": 5, "select": "score"} if n == 1 else {"n": 5}
        results = masked_model.generate(prompt, length=4, seed=0, **options)
        expected += [result.text for result in sorted(results, key=compute_mean_log_prob, reverse=True)[:n]]
    assert get_texts(client, "completions", prompt=["Mia", "Tom"], n=n, best_of=5) == expected
    chunks = send_request(client, "completions", prompt=["Mia", "Tom"], n=n, best_of=5, stream=True).parse()
    assert [chunk.choices[0].text for chunk in chunks if chunk.choices[0].text] == expected


def test_token_arrays_equal_their_text(client, masked_model):
    prompts = ["Mia lost", "Tom"]
    rows = masked_model.parts.tokenizer.encode_batch(prompts)
    start_token_id = masked_model.parts.tokenizer.specials.start
    for fields in [{}, {"echo": True}, {"suffix": " park.", "echo": True}, {"extra_body": {"ban": ["was"]}}]:
        expected = send_request(client, "completions", prompt=prompts, **fields).parse()
        actual = send_request(client, "completions", prompt=rows, **fields).parse()
        assert (actual.choices, actual.usage) == (expected.choices, expected.usage)
    expected_texts = get_texts(client, "completions", prompt=prompts[0])
    assert get_texts(client, "completions", prompt=rows[0]) == expected_texts
    assert get_texts(client, "completions", prompt=[start_token_id, *rows[0]]) == expected_texts


def record_input_ids(model):
    rows = []
    embeddings = model.parts.denoiser.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0][0].tolist()))
    return rows


def test_stock_decoder_receives_exact_token_ids(connect, decoder_folders):
    model = unmask.load(decoder_folders["gpt2"], "cpu")
    client = connect(model)
    token_ids = [token_id for character in "one two" for token_id in model.parts.tokenizer.encode(character)]
    assert token_ids != model.parts.tokenizer.encode("one two")
    rows = record_input_ids(model)
    assert send_request(client, "completions", prompt=token_ids).parse().usage.prompt_tokens == len(token_ids)
    assert rows[0] + rows[1] == token_ids


def test_invalid_token_arrays_are_rejected(client, masked_model):
    tokenizer = masked_model.parts.tokenizer
    specials = tokenizer.specials
    for prompt in [
        *([token_id] for token_id in (-1, tokenizer.size, 2**40, specials.mask, specials.pad, 1.5, True, None)),
        [[5], "a"],
        [5, [5]],
        [[[5]]],
        [50] * 500,
        [50] * 100_001,
        7,
    ]:
        assert_rejected(client, "completions", "prompt", prompt=prompt)
    assert_rejected(client, "completions", "prompt", "tokenization", prompt=[specials.end], suffix="a")
    assert len(get_texts(client, "completions", prompt=[[], [specials.end, specials.start, specials.unknown]])) == 2


@pytest.mark.parametrize("directory", ["format_2", "format_4", "format_5/ld4lg", "format_5/latentops", "format_6"])
def test_no_token_id_causes_server_error(serving, send_raw, request, directory):
    model = unmask.load(request.config.rootpath / "tests" / directory, "cpu")
    address = serving(model)
    tokenizer = model.parts.tokenizer
    special_ids = [token_id for token_id in tokenizer.specials.model_dump().values() if token_id is not None]
    for token_id in [0, tokenizer.size - 1, tokenizer.size, *special_ids]:
        body = {"prompt": [[token_id], [50, token_id, 50]], "max_tokens": 2}
        assert send_raw(address, "/v1/completions", body).status in (200, 400)
    assert send_raw(address, "/health").status == 200


def test_unsupported_messages_are_rejected_by_name(client):
    assistant_message = {"role": "assistant", "content": "Hello"}
    image_part = {"type": "image_url", "image_url": {"url": "data:,"}}
    for messages, match in [
        ([USER_MESSAGE, assistant_message], "messages.1: A trailing assistant message"),
        ([USER_MESSAGE, assistant_message, {"role": "system", "content": "a"}], "messages.1: A trailing assistant"),
        ([USER_MESSAGE, assistant_message, {"role": "user", "content": " "}], "messages.2.content"),
        ([USER_MESSAGE, {"role": "assistant", "tool_calls": [TOOL_CALL]}, USER_MESSAGE], "messages.1.tool_calls"),
        ([USER_MESSAGE, assistant_message | {"function_call": FUNCTION}, USER_MESSAGE], "messages.1.function_call"),
        ([USER_MESSAGE, assistant_message | {"audio": {"id": "1"}}, USER_MESSAGE], "messages.1.audio"),
        ([USER_MESSAGE, assistant_message | {"refusal": "No."}, USER_MESSAGE], "messages.1.refusal"),
        ([USER_MESSAGE, {"role": "tool", "content": "12:00", "tool_call_id": "1"}], "messages.1.role"),
        ([USER_MESSAGE, {"role": "function", "content": "12:00", "name": "get_time"}], "messages.1.role"),
        ([USER_MESSAGE | {"name": "Tom"}], "messages.0.name"),
        ([{"role": "user", "content": [image_part]}], "messages.0.content.0.type"),
        ([{"role": "user"}], "messages.0.content"),
    ]:
        assert_rejected(client, "chat", "messages", match, messages=messages)


def test_model_without_chat_template_reports_ignored_messages(client):
    reply = send_request(client, "chat").parse().choices[0].message
    last_message = {"role": "user", "content": [{"type": "text", "text": "To"}, {"type": "text", "text": "m"}]}
    for assistant_message in (reply, reply.model_dump()):
        response = send_request(client, "chat", messages=[USER_MESSAGE, assistant_message, last_message])
        assert response.headers[IGNORED_HEADER] == "messages"
        assert [response.parse().choices[0].message.content] == get_texts(client, "completions", prompt="Tom")


def test_stock_decoder_receives_all_messages_through_its_chat_template(connect, decoder_folders):
    model = unmask.load(decoder_folders["llama"], "cpu")
    client = connect(model)
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    rows = record_input_ids(model)
    response = send_request(client, "chat", messages=messages)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(decoder_folders["llama"])
    assert rows[0] + rows[1] == hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert IGNORED_HEADER not in response.headers


@pytest.mark.parametrize(("turn_count", "expected_header"), [(31, None), (33, "messages")])
def test_chat_beyond_history_limit_is_reported(connect, decoder_folders, tmp_path, turn_count, expected_header):
    directory = shutil.copytree(decoder_folders["llama"], tmp_path / "long_context")
    transformers.AutoConfig.from_pretrained(directory, max_position_embeddings=1024).save_pretrained(directory)
    messages = [{"role": ("user", "assistant")[index % 2], "content": "one"} for index in range(turn_count)]
    response = send_request(connect(unmask.load(directory, "cpu")), "chat", messages=messages)
    assert response.headers.get(IGNORED_HEADER) == expected_header


def test_cache_and_usage_extensions_are_reported_as_ignored(client):
    part = {"type": "text", "text": "Mia", "cache_control": {"type": "ephemeral"}}
    fields = {"messages": [{"role": "user", "content": [part]}], "stream_options": {"continuous_usage_stats": True}}
    header = send_request(client, "chat", stream=True, **fields).headers[IGNORED_HEADER]
    assert header == "stream_options.continuous_usage_stats, messages.content.cache_control"
