import csv
import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmask import UnmaskError
from unmask.data.sources import open_source

NEWS = '"2","Cup final","They won, 2-1."\n"3","Markets","Shares\nfell."\n"2","Derby","A draw."\n'
NEWS_PAIRS = [("2", "Cup final\n\nThey won, 2-1."), ("3", "Markets\n\nShares\nfell."), ("2", "Derby\n\nA draw.")]
NEWS_COLUMNS = {"label": "1", "text": "2+3"}


@pytest.mark.parametrize("preamble", ["", "News of 2004\n\n", "label,title,text\n"])
def test_columns_are_selected_by_number(read_corpus, write_files, preamble):
    assert read_corpus(write_files({"a.csv": preamble + NEWS}) / "a.csv", columns=NEWS_COLUMNS).pairs == NEWS_PAIRS


@pytest.mark.parametrize(("header", "selector"), [("0,1", "0"), ("2019,2020", "2019")])
def test_numeric_column_names_take_precedence_over_positions(read_corpus, write_files, header, selector):
    assert read_corpus(write_files({"a.csv": f"{header}\na,b\n"}) / "a.csv", columns={"text": selector}).texts == ["a"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [(None, "no header row, give numbers from 1"), ({"text": "0"}, "counts from 1"), ({"text": "4"}, "no column '4'")],
)
def test_headerless_table_names_the_option_that_reads_it(read_corpus, write_files, columns, message):
    with pytest.raises(UnmaskError, match=message):
        read_corpus(write_files({"a.csv": NEWS}) / "a.csv", columns=columns)


@pytest.mark.parametrize(
    ("name", "columns", "first_pair"),
    [
        ("anki.txt", {"source": "1", "target": "2"}, ("I am cold.", "Mir ist kalt.")),
        ("label_first.txt", {"label": "1", "text": "2"}, ("0", "the film was dull from start to finish .")),
    ],
)
def test_table_in_a_text_file_is_read_with_the_options_in_its_error(read_corpus, inputs, name, columns, first_pair):
    options = " ".join(f"--column {role}={number}" for role, number in columns.items())
    with pytest.raises(UnmaskError, match=f"looks like a table.*{options}.*--layout lines"):
        read_corpus(inputs / name)
    corpus = read_corpus(inputs / name, columns=columns)
    assert (len(corpus), corpus.pairs[0]) == (6, first_pair)
    assert read_corpus(inputs / name, layout="lines").texts == (inputs / name).read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    "content", ["source\ttarget\na, b\tc\n", 'Source,Target\n"a, b",c\n', '{"src": "a, b", "trg": "c"}']
)
def test_text_file_with_known_columns_is_a_table(read_corpus, write_files, content):
    assert read_corpus(write_files({"a.txt": content}) / "a.txt").pairs == [("a, b", "c")]


@pytest.mark.parametrize(
    "lines",
    [
        ["1 + 2 = 3", "2 plus 2 is 4"] * 9,
        [f"{number} Mill Lane, Leeds, Yorkshire" for number in range(1, 99)] * 3,
        ["text", "a", "b"],
        ["Text, call or email us", "We are open, daily"],
        ['{"name": "Ana"}'] * 3,
    ],
)
def test_lines_that_resemble_a_table_stay_text(read_corpus, write_files, lines):
    assert read_corpus(write_files({"a.txt": "\n".join(lines)}) / "a.txt").texts == lines


@pytest.mark.parametrize("name", ["a.fasta", "a.txt"])
def test_fasta_gives_one_text_for_each_sequence(read_corpus, inputs, write_files, name):
    texts = read_corpus(write_files({name: (inputs / "seqs.fasta").read_bytes()}) / name).texts
    assert [len(text) for text in texts] == [145] * 3
    assert set("".join(texts)) == set("ACGT")


def test_short_hard_wrapped_file_is_running_text(read_corpus, inputs):
    corpus = read_corpus(inputs / "wrapped.txt")
    assert (corpus.layout, "".join(corpus.texts)) == ("running", (inputs / "wrapped.txt").read_text("utf-8"))


def test_stray_quotes_in_a_tsv_do_not_join_rows(read_corpus, inputs):
    texts = ['"It starts here', "second row", "third row has no label", 'it ends here"', "last row"]
    assert read_corpus(inputs / "stray4.tsv").texts == texts


def test_stray_quotes_in_a_csv_name_the_line_of_the_open_quote(read_corpus, inputs, write_files):
    directory = write_files({"a.csv": 'text,label\n"It starts,pos\nsecond,neg\nit ends",pos\nlast,neg\n'})
    for path in (inputs / "stray_onecol.csv", directory / "a.csv"):
        with pytest.raises(UnmaskError, match="line 2: a quote opens here"):
            read_corpus(path)


@given(
    texts=st.lists(st.text('ab ,;"\né', min_size=1).map(lambda text: f"x{text}y"), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_files_of_a_csv_writer_round_trip(tmp_path_factory, texts, delimiter, quoting):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
    assert list(open_source(path).iterate_texts()) == texts


def test_repeated_header_is_not_a_row(read_corpus, inputs, write_files):
    assert len(read_corpus(inputs / "repeated_header.csv")) == 12
    concatenated = "text,label\na,x\n".encode("utf-8-sig") + "Text,Label\nb,y\n".encode("utf-8-sig")
    assert read_corpus(write_files({"a.csv": concatenated}) / "a.csv").texts == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "encoding", "first_text"),
    [
        ("latin2.txt", "latin2", "Zażółć gęślą jaźń, powiedział młody człowiek."),
        ("sjis_pairs.csv", "sjis", "Good morning"),
    ],
)
def test_legacy_encoding_needs_the_encoding_option(read_corpus, inputs, name, encoding, first_text):
    with pytest.raises(UnmaskError, match="--encoding"):
        read_corpus(inputs / name)
    assert read_corpus(inputs / name, encoding=encoding).texts[0] == first_text


def test_invalid_byte_in_utf8_is_located(read_corpus, inputs):
    assert (inputs / "utf8_polish_one_bad.txt").read_bytes()[1683] == 0xE9
    with pytest.raises(UnmaskError, match="byte 0xE9 at offset 1,683"):
        read_corpus(inputs / "utf8_polish_one_bad.txt")


@pytest.mark.parametrize("encoding", ["klingon", "base64", "idna", "utf-16"])
def test_unusable_encoding_is_an_input_error(read_corpus, inputs, encoding):
    with pytest.raises(UnmaskError, match="--encoding"):
        read_corpus(inputs / "latin2.txt", encoding=encoding)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64", "float32"])
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_numpy_file_is_refused_as_binary(read_corpus, tmp_path, dtype, encoding):
    np.save(tmp_path / "a.npy", (np.arange(900) % 90 + 32).astype(dtype))
    with pytest.raises(UnmaskError, match="binary"):
        read_corpus(tmp_path / "a.npy", encoding=encoding)


def test_tsv_with_commas_lists_its_true_columns(read_corpus, inputs):
    with pytest.raises(UnmaskError, match=r"found: id, sentence, paraphrase\).*--column source=NAME"):
        read_corpus(inputs / "commas.tsv")
    corpus = read_corpus(inputs / "commas.tsv", columns={"source": "sentence", "target": "paraphrase"})
    assert corpus.pairs[0] == ("We bought figs, plums, pears, limes, and nuts.", "We bought fruit and nuts.")


@pytest.mark.parametrize("orientation", ["columns", "index", "records", "split", "table"])
def test_every_json_orientation_of_pandas_gives_the_rows(read_corpus, inputs, tmp_path, orientation):
    expected = read_corpus(inputs / "pandas_columns.json").pairs
    assert (len(expected), expected[0]) == (8, ("Oslo", "OSLO"))
    pd.DataFrame(expected, columns=["source", "target"]).to_json(tmp_path / "a.json", orient=orientation, indent=1)
    assert read_corpus(tmp_path / "a.json").pairs == expected


def test_zip_from_macos_gives_its_only_file(read_corpus, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("__MACOSX/data/._a.csv", b"\0\5")
        archive.mkdir("data")
        archive.writestr("data/a.csv", "text\na\n")
    assert read_corpus(tmp_path / "a.zip").texts == ["a"]


def save_workbook(sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def test_workbook_gives_typed_cells_of_the_sheets_that_have_the_columns(read_corpus, write_files):
    sheets = {
        "About": [["Collected in spring"]],
        "Pairs": [
            ["My pairs"],
            [],
            [None, "Source", "TARGET"],
            [None, "007", 12],
            [],
            [None, 1.5, datetime.date(2020, 1, 2)],
        ],
        "Test": [["source", "target"], ["held", "out"]],
    }
    corpus = read_corpus(write_files({"a.xlsx": save_workbook(sheets)}) / "a.xlsx")
    assert corpus.pairs == [("007", "12"), ("1.5", "2020-01-02")]
    assert sorted(corpus.report.unused_files.values()) == [["About"], ["Test"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"text\na\n", "not a valid .xlsx"), (save_workbook({"A": [["body", "stars"], ["a", 1]]}), "found: body, stars")],
    ids=["renamed", "columns"],
)
def test_unreadable_workbook_names_the_cause(read_corpus, write_files, content, message):
    with pytest.raises(UnmaskError, match=message):
        read_corpus(write_files({"a.xlsx": content}) / "a.xlsx")


def test_long_field_is_read_without_changing_the_limit_of_the_host_program(read_corpus, write_files):
    previous_limit = csv.field_size_limit(100)
    try:
        assert read_corpus(write_files({"a.csv": f"id,text\n1,{'a' * 200_000}\n"}) / "a.csv").texts == ["a" * 200_000]
        assert csv.field_size_limit() == 100
    finally:
        csv.field_size_limit(previous_limit)


@pytest.mark.parametrize("targets", [["def f():\n\treturn 1"], ["a\nb\tc", 'print("hi")'], ["a\nb\tc", "d\ne", "f\ng"]])
def test_quoted_tsv_keeps_fields_that_hold_tabs_and_line_breaks(read_corpus, tmp_path, targets):
    pd.DataFrame({"source": "task", "target": targets}).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert read_corpus(tmp_path / "a.tsv").texts == targets


def test_headerless_rows_that_spell_a_role_are_data(read_corpus, write_files):
    directory = write_files({"a.tsv": "system\tdas System\ncat\t\nlabel\tEtikett\ntext\tText\n"})
    corpus = read_corpus(directory / "a.tsv", columns={"source": "1", "target": "2"})
    assert corpus.texts == ["das System", "Etikett", "Text"]


def test_headerless_table_may_start_with_a_field_that_spans_lines(read_corpus, write_files):
    directory = write_files({"a.csv": '"Loved it, truly.\nWould buy\nagain",pos\n"Bad.\nVery",neg\n'})
    corpus = read_corpus(directory / "a.csv", columns={"text": "1", "label": "2"})
    assert corpus.pairs == [("pos", "Loved it, truly.\nWould buy\nagain"), ("neg", "Bad.\nVery")]


def test_title_rows_are_reported(read_corpus, write_files):
    corpus = read_corpus(write_files({"a.csv": "My export\n\nid,text\n1,a\n"}) / "a.csv")
    assert corpus.report.skipped_rows == {"rows above the table": 1}


def test_empty_cell_of_a_one_column_table_is_an_empty_input(write_files):
    directory = write_files({"a.csv": 'text\none\n""\n\ntwo\n'})
    assert list(open_source(directory / "a.csv").iterate_inputs()) == ["one", "", "two"]


def test_references_as_numpy_prints_them_stay_separate(read_corpus):
    assert read_corpus([{"source": "a", "references": str(np.array(["b c", "d's"]))}]).texts == ["b c", "d's"]
