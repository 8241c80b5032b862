import bz2
import gzip
import json
import lzma
import textwrap
import zipfile

import datasets
import pandas as pd
import pytest

from unmask import UnmaskError
from unmask.data.column_layouts import TEXT_LAYOUTS
from unmask.data.sources import ReadOptions, open_source
from unmask.text.stories import stories

TEXTS = ["Café “Noir”, open; late", 'She said "no"', "007", "1.50", "NA"]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
CSV = "id,text\n" + "".join(f"{number},{text}\n" for number, text in enumerate(QUOTED))
PLAY = "ROMEO:\nBut soft, what light\nthrough yonder window breaks?\n\nJULIET:\nAy me.\n\n" * 90


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_source(tmp_path / name, ReadOptions(**options), TEXT_LAYOUTS).iterate_texts())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "\n".join(TEXTS)), ("a.csv", CSV)])
def test_encodings_and_line_ends(tmp_path, encoding, line_end, name, content):
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read(tmp_path, name, content.replace("\n", line_end).encode(encoding), **options) == TEXTS


def test_decoding_error_names_the_offset_of_a_late_byte(tmp_path):
    content = ("plain line\n" * 50_000 + "café\n").encode("cp1252")
    with pytest.raises(UnmaskError, match=r"byte 0xE9 at offset 550,003 .* --encoding"):
        read(tmp_path, "a.txt", content)
    assert read(tmp_path, "a.txt", content, encoding="cp1252")[-1] == "café"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Text;ID\n" + "".join(f"{text};1\n" for text in QUOTED)),
        ("A.CSV", "My export, with text\n\n" + CSV + ",\n,\n"),
        (
            "a.csv",
            "sep=;\nText;;\n;;\nid; TEXT ;x\n".replace("Text;;", "Title;;") + "".join(f"1;{t};\n" for t in QUOTED),
        ),
        ("a.csv", "text\n" + "\n".join(TEXTS)),
        ("a.csv", "text\n" + "\n".join(QUOTED)),
        ("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in QUOTED)),
        ("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS)),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": text}) for text in [*TEXTS, None, " "])),
        ("a.jsonl", "\n".join(json.dumps({"text": text}) for text in TEXTS).replace('"1.50"', "1.50")),
        ("a.json", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", json.dumps([{"text": text} for text in TEXTS])),
        ("a.jsonl", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}, indent=2)),
        ("a.csv.gz", gzip.compress(CSV.encode())),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.csv.xz", lzma.compress(CSV.encode())),
        ("a.parquet", pd.DataFrame({"TEXT": TEXTS}).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_tables_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    assert list(open_source(tmp_path / "a.zip").iterate_texts()) == TEXTS


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\tid\n"Go," he said\t1\n" open\t2\n') == ['"Go," he said', '" open']


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\ncall, text, or write\nb\n", ["call, text, or write", "b"]),
        ("a.csv", "Text\nid,text\n1,a\n", ["a"]),
        ("a.tsv", 'text\n"Go," he said\n', ['"Go," he said']),
        ("a.tsv", 'text\tid\n"open\t1\nb\t2\nit was 5"\t3\n', ['"open', "b", 'it was 5"']),
        ("a.tsv", 'text\tid\n"two\nlines"\t1\n', ["two\nlines"]),
    ],
)
def test_rows_that_look_like_headers_or_quoting(tmp_path, name, content, texts):
    assert read(tmp_path, name, content) == texts


@pytest.mark.parametrize(
    ("text", "encoding"), [("今天天气很好，我们去公园散步。", "gb18030"), ("Привет, как у тебя дела?", "cp1251")]
)
def test_other_scripts_are_not_read_as_western(tmp_path, text, encoding):
    with pytest.raises(UnmaskError, match="--encoding"):
        read(tmp_path, "a.txt", f"{text}\n".encode(encoding) * 9)
    assert read(tmp_path, "a.txt", f"{text}\n".encode(encoding) * 9, encoding=encoding) == [text] * 9


def test_an_accent_across_the_edge_of_the_sample(tmp_path):
    assert read(tmp_path, "a.txt", "a" * 65_534 + "\nété", layout="lines")[-1] == "été"


def test_column_mapping(tmp_path):
    assert read(tmp_path, "a.csv", "Review,text\ngood,x\n", columns={"text": "review"}) == ["good"]


def test_rows_in_memory():
    rows = [{"text": text} for text in [*TEXTS, None]]
    for data in (TEXTS, rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert list(open_source(data).iterate_texts()) == TEXTS


def test_hub_data_set(monkeypatch):
    served = {("someone/poems", "short", "train"): datasets.Dataset.from_dict({"text": TEXTS})}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: served[name, config, split])
    assert list(open_source("someone/poems:short").iterate_texts()) == TEXTS
    with pytest.raises(UnmaskError, match="did not load as a hub data set"):
        open_source("someone/else")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", bytes(range(256)) * 9, "binary"),
        ("a.txt", "café\n".encode() * 50 + b"caf\xe9 x", "byte 0xE9 at offset 303"),
        ("a.csv", "id,type,body\n1,text,hello\n2,text,bye\n", "no column 'text'"),
        ("a.txt.gz", b"not gzip", "Cannot read"),
        ("a.txt.gz", gzip.compress(b"abc\n" * 999)[:-9], "Cannot read"),
        ("a.csv", "body,stars\nx,1\n", "no column 'text' .found: body, stars"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: broken quoting"),
        ("a.csv", "text,Text\na,b\n", "several columns"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: expected text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: the text is not valid Unicode"),
        ("a.parquet", b"nonsense" * 9, "not a Parquet file"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_bad_files_name_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UnmaskError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "content",
    [PLAY, textwrap.fill(" ".join(stories(99))), " ".join(stories(99)), "def f():\n    return 1\n" * 200],
    ids=["play", "wrapped", "one line", "code"],
)
def test_running_text_is_kept_whole(tmp_path, content):
    pieces = read(tmp_path, "a.txt", content)
    assert open_source(tmp_path / "a.txt").layout == "running"
    assert len(pieces) > 1
    assert "".join(pieces) == content


@pytest.mark.parametrize("texts", [stories(200), ["MKVLA", "GHTW"] * 100])
@pytest.mark.parametrize("every", [1, 3, 50])
def test_empty_rows_do_not_make_a_list_into_running_text(tmp_path, texts, every):
    content = "".join(text + "\n" * (1 + (number % every == 0)) for number, text in enumerate(texts))
    assert read(tmp_path, "a.txt", content) == texts


def test_layout_can_be_chosen(tmp_path):
    assert read(tmp_path, "a.txt", PLAY, layout="lines")[:2] == ["ROMEO:", "But soft, what light"]
    assert read(tmp_path, "a.txt", PLAY, layout="documents") == [PLAY.strip()]


def test_a_folder_of_documents(tmp_path):
    documents = [f"Title {number}\n\nBody." for number in range(25)]
    for number, document in enumerate(documents):
        (tmp_path / f"{number:02}.txt").write_text(document)
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert list(open_source(tmp_path).iterate_texts()) == documents
