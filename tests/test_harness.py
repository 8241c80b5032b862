import json
import math
from types import SimpleNamespace

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from unmask.harness import UnmaskLM


def requests(*arguments):
    return [SimpleNamespace(args=one) for one in arguments]


@pytest.fixture
def harness(tmp_path, jsonl):
    def run(folder, rows, **task):
        files = {"data_files": {"test": str(jsonl("rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
        task |= {"task": "own", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / "own.yaml").write_text(json.dumps(task))
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        report = lm_eval.simple_evaluate(
            "unmask", f"pretrained={folder}", ["own"], task_manager=manager, device="cpu", bootstrap_iters=0
        )
        assert "own" in make_table(report)
        return report["results"]["own"]

    return run


def test_the_harness_runs_a_likelihood_task(harness, story_folder):
    endings = [" lost her ball at the park.", " lost his ball at the park.", " her lost park ball the at."]
    rows = [{"name": name, "endings": endings, "right": right} for name, right in [("Clara", 0), ("Tom", 1)]]
    task = {"doc_to_text": "name", "doc_to_choice": "endings", "doc_to_target": "right", "target_delimiter": ""}
    scores = harness(story_folder, rows, output_type="multiple_choice", metric_list=[{"metric": "acc"}], **task)
    assert scores["acc,none"] == 1


def test_the_harness_runs_a_generation_task(harness, pair_folder, made):
    task = {"doc_to_text": "source", "doc_to_target": "target", "generation_kwargs": {"until": ["\n"]}}
    metrics = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
    scores = harness(pair_folder, made.pairs(20, 9), output_type="generate_until", metric_list=metrics, **task)
    assert scores["exact_match,none"] >= 0.9


def test_its_perplexity_is_the_score(harness, story_folder, story_file, model):
    texts = story_file.read_text().splitlines()[:5]
    task = {"doc_to_text": "", "doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]}
    scores = harness(story_folder, [{"text": text} for text in texts], output_type="loglikelihood_rolling", **task)
    assert scores["bits_per_byte,none"] == pytest.approx(model.score(texts).bits_per_byte)


def test_greedy_continuations_stops_and_long_prompts(translator, model):
    right, wrong = UnmaskLM(translator).loglikelihood(requests(("one six", " eins sechs"), ("one six", " eins vier")))
    assert right[0] > math.log(0.5) > wrong[0] and (right[1], wrong[1]) == (True, False)
    texts = UnmaskLM(model).generate_until(
        requests(("Clara", {"until": "."}), ("Clara was happy. " * 99, {"max_gen_toks": 4}))
    )
    assert texts[0].startswith(" ") and "." not in texts[0] and len(texts[1].split()) <= 4
