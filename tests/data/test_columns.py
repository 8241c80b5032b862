import datetime
from decimal import Decimal

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmask import UnmaskError
from unmask.data.canvas import by_size, longest_first
from unmask.data.corpus import Corpus
from unmask.data.sources import ReadOptions, open_source
from unmask.text.overlap import consensus, words

PAIRS = [("007", "1.50"), ("zwei, drei", "2020-01-02")]


def read(data, **columns):
    source = open_source(data, ReadOptions(columns))
    examples = [(example.condition, *example.texts) for example in source.iterate_examples()]
    source.log_report()
    return source.task, examples


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'source,target\n007,1.50\n"zwei, drei",2020-01-02\n'),
        ("a.csv", "Source,a book\n\nid; TARGET ;Source\r\n1;1.50;007\r\n;;\r\n2;2020-01-02;zwei, drei\r\n"),
        ("a.tsv", "source\ttarget\n007\t1.50\n\nzwei, drei\t2020-01-02 \n"),
        ("a.jsonl", '{"source": "007", "target": 1.50}\n{"Source": "zwei, drei", "Target": "2020-01-02"}\n'),
        ("a.json", '{"source": ["007", "zwei, drei"], "target": [1.50, "2020-01-02"]}'),
    ],
)
def test_pairs_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == ("pairs", PAIRS)


def test_typed_cells_stay_as_typed(tmp_path):
    row = {"source": [Decimal("1.50")], "target": [datetime.date(2020, 1, 2)]}
    pq.write_table(pa.table(row), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[1] == [("1.50", "2020-01-02")]


def test_other_and_nested_columns():
    assert read([{"de": "a", "en": "b", "text": "c"}], source="DE", target="en") == ("pairs", [("a", "b")])
    assert read([{"t": {"de": "a", "en": "b"}}], source="t.de", target="t.en") == ("pairs", [("a", "b")])


@pytest.mark.parametrize(
    ("row", "columns", "task"),
    [
        ({"text": "a", "source": "web"}, {}, "text"),
        ({"text": "a", "label": 1}, {}, "label"),
        ({"text": "a", "label": 1}, {"label": ""}, "text"),
        ({"text": "a", "Label": [1, 2]}, {}, "text"),
        ({"text": "a", "stars": 5}, {"label": "stars"}, "label"),
        ({"source": "a", "references": ["b", "c"]}, {}, "pairs"),
    ],
)
def test_the_shape_chooses_the_task(row, columns, task):
    assert read([row], **columns)[0] == task


def test_rows_that_lack_a_side_are_counted(caplog):
    rows = [
        {"source": "a"},
        {"source": " ", "target": "b"},
        {"source": "c", "target": None},
        {"source": "d", "target": "e"},
    ]
    assert read(rows)[1] == [("d", "e")]
    assert "Skipped 2 rows whose 'target'" in caplog.text
    assert "Skipped 1 rows whose 'source'" in caplog.text


def test_a_table_without_a_header_names_the_cure(tmp_path):
    (tmp_path / "a.tsv").write_text("Hallo\tHello\n")
    with pytest.raises(UnmaskError, match=r"found: Hallo, Hello.*--column source=NAME --column target=NAME"):
        read(tmp_path / "a.tsv")


def test_labels_match_in_any_case_and_a_text_without_one_is_kept(caplog):
    rows = [{"text": "a", "label": label} for label in ("Good", " good", "BAD", None)]
    corpus = Corpus(open_source(rows))
    assert (corpus.labels, next(corpus.batches("condition"))) == (["BAD", "Good"], ["Good", "Good", "BAD", ""])
    assert "1 rows have no 'label'" in caplog.text


def test_a_column_of_ids_is_not_a_label():
    rows = [{"text": "a", "label": number} for number in range(1100)]
    assert Corpus(open_source(rows)).task == "text"


def test_a_data_sets_classes_go_by_name():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    assert read(datasets.Dataset.from_dict({"text": ["a"], "label": [1]}, features))[1] == [("yes", "a")]


def test_a_source_stays_on_one_side():
    rows = [{"source": f"s{number % 200}", "target": f"t{number}"} for number in range(1000)]
    held = Corpus(open_source(rows)).held_out().reshape(5, 200)
    assert held.any()
    assert (held == held[0]).all()


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 600)), min_size=1), st.integers(16, 2000))
def test_batches_hold_every_row_within_their_size(widths, tokens):
    table = np.array(widths)[longest_first(*zip(*widths, strict=True))]
    batches = [table[span] for span in by_size(table, tokens)]
    assert sorted(map(tuple, np.concatenate(batches))) == sorted(widths)
    assert all(len(batch) == 1 or len(batch) * batch.max(0).sum() <= tokens for batch in batches)


def test_grouping_by_length_leaves_little_padding():
    rng = np.random.default_rng(0)
    sources = rng.integers(5, 60, 20_000)
    table = np.stack([sources + rng.integers(-4, 12, 20_000), sources], -1)
    table = table[longest_first(*table.T)]
    assert sum(len(table[span]) * table[span].max(0).sum() for span in by_size(table, 2048)) < 1.08 * table.sum()


def test_words_in_any_script():
    assert words("Café, 我爱 GPT-2 नमस्ते!") == ["café", "我", "爱", "gpt", "2", "नमस्ते"]


def test_the_text_most_like_the_others_has_the_least_risk():
    agreement = consensus(["a b c d x", "a b c d e", "y b c d e", "q r s"])
    assert agreement.index(max(agreement)) == 1
    assert agreement[3] == 1 / 4


@pytest.mark.parametrize("cell", ['["a b", "c"]', "['a b', 'c']"])
def test_references_in_one_cell_and_beside_targets(cell):
    rows = [{"source": "s", "references": cell}, {"source": "t", "target": "d"}, {"source": "u", "references": "[x] y"}]
    assert read(rows)[1] == [("s", "a b", "c"), ("t", "d"), ("u", "[x] y")]


def test_whole_numbers_as_labels():
    assert read([{"text": "a", "label": 1.0}, {"text": "b", "label": float("nan")}])[1] == [("1", "a"), ("", "b")]
