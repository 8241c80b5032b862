import gzip
import subprocess
import sys

import pytest

from unmask import UnmaskError

MEMORY_LIMIT = 1_500_000_000
READER = f"""
import resource, sys
from unmask.data.sources import ReadOptions, open_source
from unmask.errors import UnmaskError

resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT}, {MEMORY_LIMIT}))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path, layout in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        print(sum(map(len, open_source(path, ReadOptions(layout=layout or None)).iterate_texts())))
    except UnmaskError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_huge_rows_are_refused_at_the_stated_limit_under_memory_and_time_caps(tmp_path):
    two_gigabytes = gzip.compress(b"word " * 2_000_000, 1) * 200
    cases = {
        "a.jsonl.gz": (b'{"text": "', ""),
        "a.csv.gz": (b'id,text\n1,"', ""),
        "a.fasta.gz": (b">name\n", ""),
        "lines.txt.gz": (b"", "lines"),
        "document.txt.gz": (b"", "documents"),
    }
    arguments = []
    for name, (prefix, layout) in cases.items():
        (tmp_path / name).write_bytes(gzip.compress(prefix) + two_gigabytes)
        arguments += [tmp_path / name, layout]
    (tmp_path / "running.txt.gz").write_bytes(gzip.compress(b"word " * 2_000_000, 1) * 10)
    command = [sys.executable, "-c", READER, *arguments, tmp_path / "running.txt.gz", ""]
    *errors, running_length = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["limit of 16,000,000 characters" in error for error in errors] == [True] * len(cases)
    assert running_length == "100000000"


def test_long_text_in_memory_is_refused_with_its_row(read_corpus):
    with pytest.raises(UnmaskError, match="row 2: the text exceeds the limit of 16,000,000"):
        read_corpus(["a", "b" * 16_000_001])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_deeply_nested_json_exits_with_status_2(cli, inputs, write_files, name):
    for content in ((inputs / "deep.jsonl").read_bytes(), "[" * 200_000):
        status, _, errors = cli("train", write_files({name: content}) / name, "--dry-run")
        assert (status, "nested too deeply" in errors) == (2, True)


def test_deeply_nested_setting_exits_with_status_2(cli, inputs):
    status, _, errors = cli("train", inputs / "alpaca.json", "--dry-run", "--set", f"stages={'[' * 2000}{']' * 2000}")
    assert (status, "nested deeper than the limit" in errors) == (2, True)


def test_tokenizer_sample_of_a_long_text_is_bounded_and_spread(read_corpus):
    sample = read_corpus(["a" * 2_000_000 + "b" * 2_000_000]).sample([True], 400_000)
    assert 300_000 < sum(map(len, sample)) <= 450_000
    assert set("".join(sample)) == {"a", "b"}
