import json
import math
import re

import pytest
import torch
import transformers

import unmask
from unmask.evaluation.judge import Judge

ROWS = [
    {"source": "a", "target": "x"},
    {"source": "b", "target": ""},
    {"source": "c", "target": "z"},
    {"source": "d", "target": "w"},
]


@pytest.fixture(scope="module")
def helpers(tmp_path_factory, hub_folders):
    """A tiny random judge, and a classifier that always says "sad"."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("helpers"),
        transformers.AutoTokenizer.from_pretrained(hub_folders["roberta"]),
    )
    tokenizer.bos_token = "[CLS]"
    config = transformers.GPT2Config(
        vocab_size=408, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        hub_folders["roberta"], id2label={0: "HAPPY", 1: "SAD"}
    )
    classifier.classifier.out_proj.bias.data[1] = 100
    for name, model in {"judge": transformers.GPT2LMHeadModel(config), "classifier": classifier}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return {name: str(folder / name) for name in ("judge", "classifier")}


def test_a_model_and_its_saved_outputs_score_the_same(cli, made, jsonl, pair_folder, tmp_path):
    file = jsonl("test.jsonl", made.pairs(30, seed=1))
    for saved in (tmp_path / "out.jsonl", tmp_path / "out.txt"):
        own = json.loads(cli("eval", file, "-m", pair_folder, "--json", "--save", saved, "--temperature", 2)[1])
        theirs = json.loads(cli("eval", file, "--outputs", saved, "--json")[1])
        assert 0 < own["bleu"] < 100
        assert theirs.items() <= own.items()
    assert {"bleu", "bleu_lowercase", "chrf", "rouge_l", "exact", "copy_bleu", "seconds"} <= own.keys()
    assert re.search(r"\| Exact match, % +\| \d+\.\d\d \(", cli("eval", file, "-m", pair_folder)[1])


def test_writing_never_sees_the_references(made, translator, tmp_path):
    rows = made.pairs(20, seed=1)
    for name, data in {"a": rows, "b": [row | {"target": "sechs"} for row in rows]}.items():
        figures = unmask.evaluate(data, translator, save=tmp_path / name, candidates=3, temperature=2)
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()
    assert figures["candidates"] == 3
    assert "single_bleu_lowercase" in figures


def test_several_outputs_for_a_source(made, translator, tmp_path):
    rows = made.pairs(10, seed=1)
    figures = unmask.evaluate(rows, translator, n=3, temperature=2, save=tmp_path / "a.jsonl")
    assert figures["rows"] == 10
    assert unmask.evaluate(rows, outputs=tmp_path / "a.jsonl")["diffuseq_div_4"] == figures["diffuseq_div_4"]


@pytest.mark.parametrize(
    ("lines", "right"),
    [("x\nz\nw\n", 3), ("x\ny\nz\nw", 3), ("x\r\n\r\nz\r\n\r\nw\r\n\r\n", 3), ("x\n\nw\n", 2), ("x\nz\n\n", 2)],
)
def test_outputs_line_up_around_empty_lines_and_skipped_rows(tmp_path, lines, right):
    (tmp_path / "out.txt").write_bytes(lines.encode())
    assert unmask.evaluate(ROWS, outputs=tmp_path / "out.txt")["exact"] == pytest.approx(100 * right / 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outputs": ["x", "z"]}, "has 2 outputs, and the data has 3 sources"),
        ({"outputs": ["x"] * 6}, "has 6 outputs"),
        ({"outputs": [ROWS[0], ROWS[3], ROWS[2]]}, "source of output 2"),
        ({"outputs": ["x"] * 3, "steps": 2}, "--steps is for sampling"),
        ({"outputs": ["x"] * 3, "judge": "gpt2"}, "for open text"),
        ({"outputs": ["x"] * 3, "report": "missing/page.html"}, "Cannot write"),
        ({}, "one thing to evaluate"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        unmask.evaluate(ROWS, **options)


def test_saving_never_replaces_an_input(jsonl, translator, pair_folder):
    file = jsonl("test.jsonl", ROWS)
    with pytest.raises(unmask.UnmaskError, match="would replace"):
        unmask.evaluate(file, translator, save=file)
    with pytest.raises(unmask.UnmaskError, match="already exists"):
        unmask.evaluate(file, pair_folder, save=pair_folder / "tokenizer.json")


def test_the_report_stands_alone_and_text_in_it_is_text(translator, tmp_path):
    unmask.evaluate(
        [{"source": "<script>one</script>", "target": '"><img src=x>'}], translator, report=tmp_path / "a.html"
    )
    page = (tmp_path / "a.html").read_text()
    assert "&lt;script&gt;one" in page
    assert "<script" not in page
    assert re.findall(r'<img[^>]* src="?([^,]*)', page) == ["data:image/png;base64"]
    assert page.count(">parallel<") == 6


def test_the_judges_perplexity_is_that_of_each_text_alone(helpers):
    judge, texts = Judge(helpers["judge"], torch.device("cpu")), ["Mia walked home.", "Tom [SEP]", ""]
    rows = [torch.tensor([[0, *judge.tokenizer(text).input_ids]]) for text in texts[:2]]
    nats = sum(judge.model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    assert judge.read(texts).perplexity == pytest.approx(
        math.exp(nats / sum(row.shape[1] - 1 for row in rows)), rel=1e-4
    )
    assert judge.tokenizer.sep_token_id not in rows[1]


def test_a_masked_model_cannot_judge(hub_folders):
    with pytest.raises(unmask.UnmaskError, match="judge"):
        Judge(str(hub_folders["roberta"]), torch.device("cpu"))


def test_open_text_stands_beside_real_text(made, reviewer, helpers):
    figures = unmask.evaluate(
        made.reviews(200, seed=1), reviewer, judge=helpers["judge"], train=made.reviews(500), n=60
    )
    for name in ("judge_perplexity", "mauve", "entropy", "repetition", "self_bleu", "train_copies", "accuracy"):
        assert figures[name] == pytest.approx(figures["real"][name], rel=0.6, abs=1), name
    assert figures["accuracy"] > 90


def test_label_accuracy_of_other_outputs(made, helpers):
    real, outputs = (
        made.reviews(100),
        [{"text": "the tea was good.", "label": label} for label in ["happy"] * 3 + ["sad"]],
    )
    assert unmask.evaluate(real, outputs=outputs, judge="none")["accuracy"] == 75
    assert unmask.evaluate(real, outputs=outputs, judge="none", classifier=helpers["classifier"])["accuracy"] == 25
    with pytest.raises(unmask.UnmaskError, match="has 1 outputs"):
        unmask.evaluate(real, outputs=["a"], judge="none")
    with pytest.raises(unmask.UnmaskError, match="tells happy, sad apart"):
        unmask.evaluate([{"text": "a", "label": "red"}], outputs=["a"], classifier=helpers["classifier"])


def test_outputs_that_could_line_up_two_ways_are_refused():
    with pytest.raises(unmask.UnmaskError, match="unclear which output is whose"):
        unmask.evaluate(ROWS, outputs=["x", "y", "z", ""])


@pytest.mark.parametrize("prefix", ["", "t."])
def test_outputs_may_have_the_columns_of_the_references(prefix):
    rows = [{"de": "a", "en": "x"}, {"de": "b", "en": "y"}]
    rows, column = [{"t": row} if prefix else row for row in rows], {"source": f"{prefix}de", "target": f"{prefix}en"}
    assert unmask.evaluate(rows, outputs=rows, column=column)["exact"] == 100
    with pytest.raises(unmask.UnmaskError, match="source of output 1"):
        unmask.evaluate(rows, outputs=rows[::-1], column=column)


def test_the_json_of_generate_is_read_in_the_order_of_its_index(made, translator):
    rows = made.pairs(4, seed=1)
    written = [vars(result) for result in translator.generate([row["source"] for row in rows], n=2, temperature=0)]
    assert unmask.evaluate(rows, outputs=written)["diffuseq_self_bleu"] > 0
    with pytest.raises(unmask.UnmaskError, match="order of their index"):
        unmask.evaluate(rows, outputs=written[::-2])


def test_labels_that_alternate_are_all_asked_for(reviewer, tmp_path):
    rows = [{"text": "the tea was good.", "label": label} for label in ["happy", "sad"] * 20]
    unmask.evaluate([{"text": "a", "label": ""}, *rows[:-1]], reviewer, judge="none", n=10, guidance=3)
    unmask.evaluate(rows, reviewer, judge="none", n=10, save=tmp_path / "a.jsonl")
    assert (tmp_path / "a.jsonl").read_text().count('"Sad"') == 5
    with pytest.raises(unmask.UnmaskError, match="lose the labels"):
        unmask.evaluate(rows, reviewer, judge="none", save=tmp_path / "a.txt")


def test_report_accepts_parallel_keyword(quick_train, made, tmp_path):
    model = quick_train(made.pairs(100), steps=2)
    figures = unmask.evaluate(made.pairs(4), model, parallel=True, report=tmp_path / "report.html")
    assert figures["sampling"]["left_to_right"] is False
