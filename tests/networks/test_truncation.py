import pytest
import torch
import transformers

import unmask
from unmask.evaluation import classifiers
from unmask.evaluation.judge import Judge

CPU = torch.device("cpu")


@pytest.fixture
def save_classifier(hub_folders, tmp_path):
    def save(model_max_length):
        tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folders["bert"], model_max_length=model_max_length)
        tokenizer.save_pretrained(tmp_path)
        config = transformers.AutoConfig.from_pretrained(hub_folders["bert"], max_position_embeddings=512)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def get_truncation_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.endswith(".truncation")]


def test_steering_warns_once_per_call(hub_folders, save_classifier, caplog):
    model = unmask.load(hub_folders["bert"], "cpu")
    options = {"classifier": save_classifier(8), "toward": "LABEL_1", "candidates": 4, "steps": 4, "seed": 0}
    model.fill("a ___{1}", **options)
    assert get_truncation_warnings(caplog) == []
    for call_count in (1, 2):
        model.fill(["a a a a a a a a ___{4}", "a a a a a a a a a ___{4}"], **options)
        assert len(get_truncation_warnings(caplog)) == call_count


def test_evaluation_classifier_warns_once_above_512_tokens(save_classifier, caplog):
    classifier = classifiers.Pretrained(save_classifier(4096), ["0", "1"], CPU)
    special_token_count = classifier.classifier.tokenizer.num_special_tokens_to_add()
    text_at_limit = "a " * (512 - special_token_count)
    classifier.predict([text_at_limit])
    assert get_truncation_warnings(caplog) == []
    classifier.predict(["a", text_at_limit + "a"])
    classifier.predict_real([text_at_limit + "a a"])
    assert get_truncation_warnings(caplog) == [
        "A text of 513 tokens exceeds the classifier's maximum length. Its inputs are truncated to 512 tokens."
    ]


def test_judge_warns_once_above_its_context_length(decoder_folders, caplog):
    judge = Judge(str(decoder_folders["gpt2"]), CPU)
    judge.read(["Mia walked"])
    assert get_truncation_warnings(caplog) == []
    judge.read(["Mia walked " * 200])
    judge.read(["Mia walked " * 300])
    [warning] = get_truncation_warnings(caplog)
    assert "judge's maximum length. Its inputs are truncated to 128 tokens" in warning
