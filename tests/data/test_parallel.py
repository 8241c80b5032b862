import pytest

from unmask import UnmaskError


def test_target_file_makes_pairs(read_corpus, inputs):
    corpus = read_corpus(inputs / "parallel/train.de", target_file=inputs / "parallel/train.en")
    assert (len(corpus), corpus.pairs[0]) == (9, ("Ich sehe zwei Hunde im Garten.", "I see two dogs in the garden."))
    assert read_corpus(f"{inputs}/parallel/train.de,{inputs}/parallel/train.en").pairs == corpus.pairs


def test_directory_of_parallel_files_names_the_target_file_option(read_corpus, inputs):
    with pytest.raises(UnmaskError, match=r"train\.de --target-file .*train\.en"):
        read_corpus(inputs / "parallel")
    assert len(read_corpus(inputs / "parallel", layout="lines")) == 18


@pytest.mark.parametrize(
    "names",
    [
        ("src-train.txt", "tgt-train.txt"),
        ("a.de.txt", "a.en.txt"),
        ("a.article.txt", "a.title.txt"),
        ("a.orig", "a.simp.0", "a.simp.1"),
        ("a.deu", "a.eng"),
    ],
)
def test_parallel_files_are_recognized_by_name_and_line_count(read_corpus, write_files, names):
    with pytest.raises(UnmaskError, match="--target-file"):
        read_corpus(write_files(dict.fromkeys(names, "a\nb\nc\n")))


@pytest.mark.parametrize(
    "names",
    [
        ("input1.txt", "input2.txt"),
        ("part_aa", "part_ab"),
        ("a.pos", "a.neg"),
        ("monday.txt", "friday.txt"),
        ("a.txt", "a.md"),
    ],
)
def test_shards_of_equal_length_are_not_parallel_files(read_corpus, write_files, names):
    assert len(read_corpus(write_files(dict.fromkeys(names, "a\nb\nc\n")))) == 6


def test_empty_lines_and_stray_carriage_returns_keep_the_alignment(read_corpus, write_files):
    directory = write_files({"source": "a\rb\r\n\r\nc\u2028d\r\n\r\n", "first": "1\n2\n3", "second": "4\n5\n\n"})
    corpus = read_corpus(directory / "source", target_file=[directory / "first", directory / "second"])
    assert corpus.pairs == [("a b", "1"), ("a b", "4"), ("c\u2028d", "3")]


def test_files_of_unequal_length_are_refused_with_both_counts(read_corpus, write_files):
    directory = write_files({"source": "a\nb\nc\n", "target": "1\n2\n"})
    with pytest.raises(UnmaskError, match=r"source has 3 lines and .*target has 2"):
        read_corpus(directory / "source", target_file=directory / "target")
