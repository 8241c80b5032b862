import json

import pandas as pd
import pytest

from unmask import UnmaskError
from unmask.data.column_layouts import PAIR_LAYOUTS, SOURCE_LAYOUTS
from unmask.data.examples import REJECTED_ANSWERS
from unmask.data.sources import open_source


def make_messages(*contents):
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)]


def test_alpaca_source_is_instruction_and_input(read_corpus, inputs):
    corpus = read_corpus(inputs / "alpaca.json")
    assert corpus.pairs[0] == ("Write this town in capitals.\n\nOslo", "OSLO")
    assert corpus.report.format_lines() == []


def test_alpaca_rows_may_differ_in_input_system_and_history(read_corpus):
    rows = [
        {"instruction": "a", "input": "", "output": "b"},
        {"instruction": "c", "input": "d", "output": "e", "system": "s"},
        {"instruction": "h", "output": "i", "history": [["f", "g"]]},
    ]
    assert read_corpus(rows).pairs == [
        ("a", "b"),
        ("System: s\nUser: c\n\nd", "e"),
        ("User: f", "g"),
        ("User: f\nAssistant: g\nUser: h", "i"),
    ]


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("sharegpt_system.jsonl", "System: Answer in capitals.\nUser: Please spell the town Oslo.", "OSLO"),
        ("trl_conv.jsonl", "User: Name a town, number 0.", "Oslo"),
        ("parts_value.jsonl", "User: Spell Oslo.", "OSLO"),
    ],
)
@pytest.mark.parametrize("file_format", ["jsonl", "parquet", "csv", "frame"])
def test_chat_layouts_are_read_without_options(read_corpus, inputs, tmp_path, name, source, target, file_format):
    frame = pd.read_json(inputs / name, lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    data = {"jsonl": inputs / name, "frame": pd.read_parquet(tmp_path / "a.parquet")}
    corpus = read_corpus(data.get(file_format, tmp_path / f"a.{file_format}"))
    assert (corpus.is_chat, len(corpus), corpus.pairs[0]) == (True, 8, (source, target))


@pytest.mark.parametrize("layout", [layout for layout in PAIR_LAYOUTS if "target" in layout.required])
def test_every_pair_layout_gives_examples_and_inputs(read_corpus, layout):
    source_name = layout.required["source"].upper()
    assert read_corpus([{source_name: "a", layout.required["target"]: "b"}]).pairs == [("a", "b")]
    assert list(open_source([{source_name: "a"}], layouts=SOURCE_LAYOUTS).iterate_inputs()) == ["a"]


def test_input_of_a_chat_is_its_messages_and_not_its_provenance():
    rows = [{"source": "web crawl", "messages": make_messages("a", "b")}]
    assert list(open_source(rows, layouts=SOURCE_LAYOUTS).iterate_inputs()) == ["User: a"]


def test_answers_in_a_conversational_prompt_are_context_only(read_corpus):
    rows = [{"prompt": make_messages("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]}]
    assert read_corpus(rows).pairs == [("User: a\nAssistant: b\nUser: c", "d")]


@pytest.mark.parametrize(("name", "answer_count"), [("weight0.jsonl", 8), ("kto.jsonl", 4)])
def test_answers_marked_as_bad_are_counted_and_never_targets(read_corpus, inputs, caplog, name, answer_count):
    corpus = read_corpus(inputs / name)
    assert len(corpus) == answer_count
    assert all(text.startswith("It is") for text in corpus.texts)
    assert f"Skipped {answer_count} {REJECTED_ANSWERS}" in caplog.text


@pytest.mark.parametrize(
    "bad_row",
    [
        {"prompt": "a", "completion": "bad", "label": False},
        {"prompt": "a", "completion": "bad", "label": "FALSE"},
        {"prompt": "a", "completion": "bad", "label": 0},
        {"instruction": "a", "output": "bad", "kto_tag": False},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "bad", "weight": 0.0}]},
    ],
)
def test_every_spelling_of_a_bad_answer_is_skipped(read_corpus, bad_row):
    assert read_corpus([bad_row, {"prompt": "a", "completion": "good", "label": True}]).texts == ["good"]


def test_named_prompt_column_keeps_the_preference_label(read_corpus):
    rows = [{"prompt": "a", "completion": text, "label": text == "good"} for text in ("good", "bad")]
    assert read_corpus(rows, columns={"source": "prompt", "target": "completion"}).texts == ["good"]
    assert read_corpus(rows, columns={"label": ""}).texts == ["good", "bad"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "good", "rejected": "bad"},
        {"prompt": "a", "chosen": make_messages("a", "good"), "rejected": make_messages("a", "bad")},
        {"chosen": make_messages("a", "good"), "rejected": make_messages("a", "bad")},
    ],
)
def test_preference_data_gives_the_chosen_answer(read_corpus, row):
    corpus = read_corpus([row])
    assert (corpus.texts, corpus.report.unused_columns) == (["good"], ["rejected"])
    assert corpus.pairs[0][0] in ("a", "User: a")


def test_class_numbers_beside_a_chat_are_not_taken_for_preferences(read_corpus):
    rows = [{"messages": make_messages("a", "b"), "label": label} for label in range(3)]
    with pytest.raises(UnmaskError, match=r"row 3: .*--column label="):
        read_corpus(rows)


def test_tool_calls_are_targets_and_results_are_turns_of_their_own(read_corpus, inputs):
    (question, call), (conversation, answer) = read_corpus(inputs / "tool_calls.jsonl").pairs[:2]
    assert question == "User: Is it raining in Oslo?"
    assert call == '<tool_call>\n{"name": "weather", "arguments": {"town": "Oslo"}}\n</tool_call>'
    assert conversation.turns[1:] == (
        ("assistant", call),
        ("user", '<tool_response>\n{"rain_mm": 4}\n</tool_response>'),
    )
    assert answer == "Yes, 4 mm in Oslo."


def test_numbers_in_tool_arguments_and_definitions_stay_numbers(read_corpus, jsonl):
    call = {"function": {"name": "add", "arguments": {"a": 1, "b": 2.5, "c": "3"}}}
    tool = {"name": "add", "maxItems": 2}
    row = {"messages": [*make_messages("Add."), {"role": "assistant", "tool_calls": [call]}], "tools": [tool]}
    [(conversation, target)] = read_corpus(jsonl("a.jsonl", [row])).pairs
    assert json.dumps(call["function"]) in target
    assert conversation.turns[0] == ("system", f"<tools>\n{json.dumps(tool)}\n</tools>")


def test_unused_columns_are_reported_from_any_row(read_corpus, caplog):
    rows = [{"id": index, "text": "a"} for index in range(500)] + [{"text": "b", "author": "c"}]
    read_corpus(rows)
    assert "Unused columns: id, author." in caplog.text


def test_labels_that_first_appear_late_are_used(read_corpus, jsonl):
    corpus = read_corpus(jsonl("a.jsonl", [{"text": "a"}] * 300 + [{"text": "b", "label": "x"}]))
    assert (corpus.task, corpus.labels, corpus.pairs[-1]) == ("label", ["x"], ("x", "b"))


def test_targets_that_first_appear_late_are_used(read_corpus):
    assert read_corpus([{"source": "a"}] * 300 + [{"source": "b", "target": "c"}]).pairs == [("b", "c")]


def test_plus_joins_columns_with_a_blank_line(read_corpus):
    rows = [{"Title": "a", "body": "b", "c++": "c"}, {"Title": "d", "body": None, "c++": "e"}]
    assert read_corpus(rows, columns={"source": "title+body", "target": "c++"}).pairs == [("a\n\nb", "c"), ("d", "e")]


def test_class_label_beside_an_instruction_is_not_a_preference(read_corpus):
    corpus = read_corpus(
        [{"instruction": "Classify.", "output": ["neg", "pos"][label], "label": label} for label in (0, 1)]
    )
    assert (corpus.texts, corpus.report.unused_columns) == (["neg", "pos"], ["label"])


def test_one_stray_row_does_not_change_the_task(read_corpus):
    corpus = read_corpus([{"text": "a"}] + [{"source": "b", "target": "c"}] * 50)
    assert (corpus.task, len(corpus), corpus.report.skipped_rows.total()) == ("pairs", 50, 1)


def test_completion_may_repeat_the_end_of_its_prompt(read_corpus):
    rows = [
        {"prompt": make_messages("a", "b", "c"), "chosen": make_messages("c", "d")},
        {"prompt": [{"role": "system", "content": "s"}], "completion": make_messages("e", "f")},
    ]
    assert read_corpus(rows).pairs == [("User: a\nAssistant: b\nUser: c", "d"), ("System: s\nUser: e", "f")]
