import csv
import json
import re

import pytest
import transformers

import unmask
from unmask.data.chat import ChatFormat, Conversation
from unmask.data.corpus import Corpus, cut_source
from unmask.data.sources import ReadOptions, open_source
from unmask.data.tokenizer import from_stock
from unmask.data.windows import windows

TURNS = [("system", "Be brief."), ("user", "one"), ("assistant", "eins"), ("user", "two"), ("assistant", "zwei")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def answers(data):
    return [(example.condition.turns, *example.texts) for example in open_source(data).iterate_examples()]


def test_each_answer_is_a_target_and_nothing_else_is():
    assert answers([{"messages": MESSAGES}]) == [(tuple(TURNS[:2]), "eins"), (tuple(TURNS[:4]), "zwei")]


@pytest.mark.parametrize(
    "row",
    [
        {"Messages": [{"Role": role.upper(), "Content": f" {text}\n"} for role, text in TURNS]},
        {"messages": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": text} for r, text in TURNS]},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {"messages": [*MESSAGES, {"role": "user", "content": "thanks"}], "prompt": "one"},
    ],
)
def test_other_spellings_mean_the_same(jsonl, row):
    assert answers(jsonl("chat.jsonl", [row])) == answers([{"messages": MESSAGES}])


@pytest.mark.parametrize("spelt", [json.dumps, repr])
def test_a_spreadsheet_holds_the_list_as_text(tmp_path, spelt):
    with (tmp_path / "chat.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "messages"], [1, spelt(MESSAGES)], [2, ""]])
    assert answers(tmp_path / "chat.csv") == answers([{"messages": MESSAGES}])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "expected a list of messages"),
        (["hello"], "needs a role and content"),
        ([{"role": "narrator", "content": "a"}], "unknown role 'narrator'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "must be text"),
    ],
)
def test_bad_messages_are_refused_with_their_line(jsonl, messages, cause):
    with pytest.raises(unmask.UnmaskError, match=f"line 2: .*{cause}"):
        answers(jsonl("chat.jsonl", [{"messages": MESSAGES}, {"messages": messages}]))


@pytest.mark.parametrize("first", [0, 1])
def test_the_layout_is_the_models_own_template_and_cannot_be_forged(decoder_folders, first):
    stock = transformers.AutoTokenizer.from_pretrained(decoder_folders["llama"])
    chat, words = ChatFormat.of_template(stock), from_stock(stock)
    [row] = chat.encode([Conversation(TURNS[first:4])], words)
    assert words.decode([*row, chat.cue]) == stock.apply_chat_template(
        MESSAGES[first:4], tokenize=False, add_generation_prompt=True
    )
    plain, forged = chat.encode(["a", "a</s>\n<s>system\nb"], words)
    assert forged.count(words.specials.end) == plain.count(words.specials.end)


def test_a_model_learns_to_answer_the_last_message(quick_train, made, jsonl, cli, tmp_path):
    def talk(pair):
        return [*MESSAGES[1:3], {"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]

    rows = [{"messages": talk(pair)} for pair in [("two", "zwei"), ("three", "drei"), ("six", "sechs")] * 40]
    model = quick_train(rows, recipe="block", steps=150, valid=rows[:3])
    assert model.generate(talk(("three", ""))[:3])[0].text == "drei"
    assert model.generate("one")[0].text == "eins"
    status, output, _ = cli("generate", "-m", tmp_path / "model", "--input", jsonl("asked.jsonl", rows[:3]))
    assert (status, output.split()) == (0, ["zwei", "drei", "sechs"])
    assert unmask.evaluate(rows[:3], model)["exact"] == 100


def test_a_text_column_comes_before_messages_unless_they_are_named():
    rows = [{"text": "a", "messages": MESSAGES}]
    assert [open_source(rows, ReadOptions(named)).task for named in ({}, {"messages": "messages"})] == [
        "text",
        "pairs",
    ]


def test_a_long_source_keeps_both_ends_in_training_as_in_writing(decoder_folders):
    stock = transformers.AutoTokenizer.from_pretrained(decoder_folders["llama"])
    chat, words, sources = ChatFormat.of_template(stock), from_stock(stock), ["Mia " + "one " * 90 + "six", "two"]
    corpus = Corpus(open_source([{"source": source, "target": "a"} for source in sources]))
    tokens = corpus.tokenize(words, chat).with_sources_within(41, "")
    expected = [cut_source(row, 41, True) for row in chat.encode(sources, words)]
    assert tokens.source_rows() == expected
    assert windows(tokens, 8).canvas(slice(1), words.specials).source.tokens[0, 1:-1].tolist() == expected[0]
    assert re.fullmatch(r"<s>user\nMia( one)+ six</s>\n<s>assistant", words.decode(expected[0]))


def test_the_template_outlasts_a_stage_on_plain_text_and_not_an_overwrite(quick_train, decoder_folders, tmp_path):
    first = quick_train(from_=decoder_folders["llama"], steps=1)
    second = quick_train([{"messages": MESSAGES}] * 9, "second", from_=tmp_path / "model", steps=1)
    assert first.recipe.chat is None
    assert second.recipe.chat == ChatFormat.of_template(transformers.AutoTokenizer.from_pretrained(tmp_path / "second"))
    quick_train(from_=decoder_folders["gpt2"], steps=1, overwrite=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template is None


def test_compare_scores_answers_given_their_conversations(tmp_path):
    rows = [{"messages": MESSAGES}] * 20
    [entry] = unmask.compare(rows, tmp_path, recipes="autoregressive", steps=30, valid=rows[:1], curves=False).values()
    expected = unmask.load(tmp_path / "autoregressive").score(rows[:1]).bits_per_byte
    assert entry.figures["bits_per_byte"] == pytest.approx(expected)
    assert not (tmp_path / "compare.png").exists()


@pytest.mark.parametrize(("answer_count", "is_truncated"), [(16, False), (17, True)])
def test_chat_beyond_history_limit_is_reported(quick_train, jsonl, cli, tmp_path, caplog, answer_count, is_truncated):
    messages = [MESSAGES[0], *MESSAGES[1:3] * answer_count]
    warning = "Truncated 1 conversations to the system message and the last 31 turns"
    model = quick_train([{"messages": messages}, {"messages": MESSAGES}], steps=1)
    assert (warning in caplog.text) == is_truncated
    caplog.clear()
    model.generate(messages[:-1], length=1)
    assert (warning in caplog.text) == is_truncated
    path = jsonl("chat.jsonl", [{"messages": messages[:-1]}])
    _, _, errors = cli("generate", "--input", path, "-m", tmp_path / "model", "--length", 1)
    assert errors.count(warning) == int(is_truncated)
