import json

import datasets
import pytest

from unmask import UnmaskError


def test_directory_leaves_out_and_reports_its_test_split(read_corpus, inputs, caplog):
    corpus = read_corpus(inputs / "splits")
    assert len(corpus) == 30
    assert all(text.startswith("Training review") for text in corpus.texts)
    assert "test split: reviews_test.csv" in caplog.text


@pytest.mark.parametrize(
    ("training_name", "other_name"),
    [
        ("train.txt", "test.txt"),
        ("ptb.train.txt", "ptb.test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens"),
        ("trainset.txt", "devset.txt"),
        ("trainset.txt", "testset_w_refs.txt"),
        ("TrainData.txt", "ReviewsTest.txt"),
        ("TRAIN.TXT", "Validation2019.txt"),
        ("train/part.txt", "test/part.txt"),
        ("corpus/en/train/a.txt", "corpus/en/val/a.txt"),
        ("training/a.txt", "training/dev.txt"),
        ("train/a.txt", "test/train-ride.txt"),
        ("train_test_split/train.txt", "train_test_split/test.txt"),
        ("evaluation/train.txt", "evaluation/test.txt"),
        ("data.txt", "data_eval.txt"),
        ("latest-contest.txt", "newstest2014.txt"),
        ("reviews(train).txt", "reviews(test).txt"),
        ("Xtrain.txt", "Xtest.txt"),
        ("train.txt", "all.txt"),
        ("train.txt", "README.md"),
    ],
)
def test_only_the_training_split_is_read_wherever_its_name_stands(read_corpus, write_files, training_name, other_name):
    corpus = read_corpus(write_files({training_name: "training text", other_name: "other text"}))
    assert corpus.texts == ["training text"]
    assert list(corpus.report.unused_files.values()) == [[other_name]]


@pytest.fixture
def dataset_dict():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    return datasets.DatasetDict(
        {
            split: datasets.Dataset.from_dict(
                {"text": [f"{split} {i}" for i in range(3)], "label": [0, 1, -1]}, features
            )
            for split in ("train", "validation", "test")
        }
    )


@pytest.mark.parametrize("split", ["train", "validation", "test"])
@pytest.mark.parametrize("file_format", ["parquet", "arrow"])
def test_hub_directory_gives_one_split_with_class_names(read_corpus, tmp_path, dataset_dict, file_format, split):
    if file_format == "arrow":
        dataset_dict.save_to_disk(tmp_path)
    else:
        for name, dataset in dataset_dict.items():
            dataset.to_parquet(tmp_path / "data" / f"{name}-00000-of-00001.parquet")
    assert read_corpus(tmp_path, split=split).pairs == [
        ("bad", f"{split} 0"),
        ("good", f"{split} 1"),
        ("", f"{split} 2"),
    ]


def test_hub_data_set_is_validated_on_its_validation_split(read_corpus, monkeypatch, dataset_dict):
    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda name, config: list(dataset_dict))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: dataset_dict[split])
    assert read_corpus("someone/reviews", split="validation").texts[0] == "validation 0"


def test_json_object_of_splits_gives_its_training_list(read_corpus, write_files):
    document = {"test": [{"text": "held out"}], "train": [{"text": "kept"}]}
    corpus = read_corpus(write_files({"a.json": json.dumps(document)}) / "a.json")
    assert corpus.texts == ["kept"]


def test_document_titled_train_does_not_displace_the_collection(read_corpus, write_files):
    directory = write_files({f"essay {index}.txt": "An essay." for index in range(25)} | {"The train.txt": "Steam."})
    assert len(read_corpus(directory)) == 26


def test_directory_of_held_out_splits_is_not_trained_on(read_corpus, write_files):
    with pytest.raises(UnmaskError, match="has no train split"):
        read_corpus(write_files({"valid.txt": "a", "test.txt": "b"}))


def test_directory_of_one_split_is_read_whole(read_corpus, write_files):
    assert read_corpus(write_files({"test-0.txt": "a", "test-1.txt": "b"}), split="validation").texts == ["a", "b"]


@pytest.mark.parametrize(("split", "row_count"), [("train", 25), ("validation", 1), ("test", 1)])
def test_unnamed_shards_are_not_part_of_the_test_split(read_corpus, write_files, split, row_count):
    names = ["test.jsonl", *(f"part-{index}.jsonl" for index in range(25))]
    assert len(read_corpus(write_files(dict.fromkeys(names, '{"text": "a"}')), split=split)) == row_count


def test_title_that_mentions_training_selects_nothing_without_a_held_out_split(read_corpus, write_files):
    assert len(read_corpus(write_files({"driver_training.txt": "a", "safety.txt": "b"}))) == 2


def test_cache_files_of_a_saved_data_set_are_not_data(read_corpus, tmp_path, dataset_dict):
    dataset_dict.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert len(read_corpus(tmp_path)) == 3
