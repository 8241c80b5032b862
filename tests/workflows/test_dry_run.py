import json

import pytest
import transformers

import unmask
from unmask.text.stories import stories


def test_dry_run_prints_json_and_writes_nothing(cli, inputs, tmp_path):
    status, output, errors = cli("train", inputs / "splits", "--dry-run", "--json", "--out", tmp_path / "model")
    plan = json.loads(output)
    assert (status, plan["task"], plan["row_count"], len(plan["examples"])) == (0, "label", 30, 20)
    assert plan["examples"][0] == {"text": "Training review 0: the soup was bad", "label": "negative"}
    assert plan["unused_files"] == ["reviews_test.csv"]
    assert plan["memory_bytes"] > 4 * plan["parameter_count"] > 0
    assert "reviews_test.csv" in errors
    assert not list(tmp_path.iterdir())


def test_dry_run_predicts_the_model_of_the_real_run(tmp_path):
    plan = unmask.train(stories(50), dry_run=True, steps=1, device="cpu")
    model = unmask.train(stories(50), tmp_path, steps=1, device="cpu")
    assert (plan.parameter_count, plan.context_length) == (model.parts.denoiser.size, model.parts.context)
    assert plan.training_row_count + plan.validation_row_count == plan.row_count == 50


def test_dry_run_shows_sources_under_the_chat_template(cli, inputs, decoder_folders):
    status, output, _ = cli("train", inputs / "sharegpt_system.jsonl", "--dry-run", "--from", decoder_folders["llama"])
    assert status == 0
    assert r"<s>system\nAnswer in capitals.</s>\n<s>user\nPlease spell the town Oslo.</s>" in output


def test_dry_run_shows_data_that_is_too_small_to_train_on(cli, inputs):
    status, output, errors = cli("train", inputs / "stray4.tsv", "--dry-run", "--json")
    assert (status, json.loads(output)["row_count"], "too small" in errors) == (0, 5, True)


@pytest.mark.parametrize(("options", "message"), [([], "--out DIR"), (["--json", "--out", "a"], "--dry-run")])
def test_real_run_needs_out_and_takes_no_json(cli, inputs, options, message):
    status, _, errors = cli("train", inputs / "alpaca.json", *options)
    assert (status, message in errors) == (2, True)


def test_real_run_reports_unused_columns_files_and_rows(quick_train, write_files, caplog):
    rows = "".join(f"{index},{story.replace(',', '')}\n" for index, story in enumerate(stories(20)))
    directory = write_files({"data/train.csv": f"id,text\n{rows}20,\n", "data/test.csv": "id,text\n1,a\n"})
    quick_train(directory / "data", steps=1)
    for message in ("test split: test.csv", "Unused columns: id", "Skipped 1 rows whose 'text'"):
        assert message in caplog.text


def test_input_ids_are_trained_on_exactly(quick_train, hub_folders, jsonl):
    name = str(hub_folders["roberta"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # One token for each character, which is not how the tokenizer would encode these texts.
    rows = [[token_id for character in text[:40] for token_id in tokenizer.encode(character)] for text in stories(30)]
    padding = [tokenizer.sep_token_id, tokenizer.pad_token_id]
    path = jsonl("a.jsonl", [{"input_ids": [tokenizer.cls_token_id, *row, *padding]} for row in rows])
    plan = unmask.train(path, dry_run=True, tokenizer=name, valid=path, steps=1)
    assert (plan.examples[0], plan.training_token_count) == ({"text": stories(30)[0][:40]}, 30 * 40)
    assert quick_train(path, tokenizer=name, steps=1).score(path).tokens == 30 * 40
    assert quick_train(path, steps=2, resume=True).recipe.text.tokenizer == name


@pytest.mark.parametrize(
    ("input_ids", "has_tokenizer", "message"),
    [
        ([9], False, "--tokenizer"),
        ([9, 9999], True, "outside the vocabulary"),
        ([-100], True, "non-negative"),
        ([4], True, "mask"),
    ],
)
def test_invalid_input_ids_name_the_cause(hub_folders, input_ids, has_tokenizer, message):
    tokenizer = str(hub_folders["roberta"]) if has_tokenizer else None
    with pytest.raises(unmask.UnmaskError, match=f"row 1: .*{message}"):
        unmask.train([{"input_ids": input_ids}], dry_run=True, tokenizer=tokenizer)
