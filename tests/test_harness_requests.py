"""`UnmaskLM` on models that unmask trained, and the harness's command."""

import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from lm_eval.api.model import CachingLM

import unmask
from unmask.errors import UnmaskError
from unmask.harness import UnmaskLM, language_model
from unmask.networks import hardware

MESSAGES = [{"role": "system", "content": "Translate."}, {"role": "user", "content": "one"}]


def build_requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.fixture
def autoregressive_model(quick_train):
    return quick_train(recipe="autoregressive", steps=2, set={"text.context": 32})


@pytest.fixture
def masked_model(hub_folders):
    return unmask.load(hub_folders["roberta"], "cpu")


def record_generate_calls(monkeypatch):
    calls = []
    iter_generate = unmask.Model.iter_generate

    def record_call(model, prompts, **options):
        calls.append((prompts, options["length"]))
        return iter_generate(model, prompts, **options)

    monkeypatch.setattr(unmask.Model, "iter_generate", record_call)
    return calls


def test_autoregressive_likelihood_obeys_chain_rule_and_reports_truncation(autoregressive_model, caplog):
    model = UnmaskLM(autoregressive_model)
    requests = build_requests(("", "Mia lost her"), ("", "Mia"), ("Mia ", "lost her"), ("", ""), ("Mia", ""))
    whole, first, rest, *empty = model.loglikelihood(requests)
    assert whole[0] == pytest.approx(first[0] + rest[0], abs=1e-4)
    assert empty == [(0, True)] * 2
    assert "truncated" not in caplog.text
    long_results = model.loglikelihood(
        build_requests(("Mia lost. " * 50, " her"), ("Tom. " + "Mia lost. " * 50, " her"))
    )
    assert long_results[0] == pytest.approx(long_results[1])
    assert "2 of 2 requests exceed max_length=32" in caplog.text


def test_prefix_of_greedy_target_is_greedy(request):
    model = UnmaskLM(str(request.config.rootpath / "tests" / "format_6"), "cpu")
    results = model.loglikelihood(build_requests(*[("one two", text) for text in (" eins zwei", " eins", " zwei")]))
    assert [is_greedy for _, is_greedy in results] == [True, True, False]


def test_exact_score_does_not_depend_on_bf16_support(autoregressive_model, monkeypatch):
    scores = []
    for has_bf16 in (False, True):
        monkeypatch.setattr(hardware, "has_bf16", lambda device, has_bf16=has_bf16: has_bf16)
        scores.append(autoregressive_model.score(["Mia lost her ball."]).nats_per_token)
    assert scores[0] == scores[1]


@pytest.mark.parametrize("argument", ["max_gen_toks", "max_new_tokens", "max_tokens"])
def test_prompt_is_truncated_only_by_excess_over_context(masked_model, monkeypatch, caplog, argument):
    calls = record_generate_calls(monkeypatch)
    tokenizer = masked_model.parts.tokenizer
    max_prompt_length = masked_model.parts.context - 3
    fitting_prompt = " a" * max_prompt_length
    assert len(tokenizer.encode(fitting_prompt)) == max_prompt_length
    model = UnmaskLM(masked_model)
    model.generate_until(build_requests((fitting_prompt, {argument: 3})))
    assert "truncated" not in caplog.text
    model.generate_until(build_requests(("東京" + fitting_prompt, {argument: 3, "num_beams": 2})))
    assert calls == [([fitting_prompt], 3)] * 2
    assert f"1 of 1 prompts are truncated from the left to {max_prompt_length} tokens, by up to 6" in caplog.text
    assert "unsupported generation_kwargs: num_beams" in caplog.text


def test_max_gen_toks_beyond_context_is_honoured_or_reported(autoregressive_model, masked_model, monkeypatch, caplog):
    calls = record_generate_calls(monkeypatch)
    requests = build_requests((" a a", {"max_gen_toks": 100}))
    UnmaskLM(autoregressive_model).generate_until(requests)
    assert "does not fit" not in caplog.text
    UnmaskLM(masked_model).generate_until(requests)
    assert calls == [([" a a"], 100), ([" a a"], masked_model.parts.context - 2)]
    assert "max_gen_toks=100 does not fit" in caplog.text


def test_trained_chat_model_receives_turns_after_request_cache(quick_train):
    rows = [{"messages": [*MESSAGES, {"role": "assistant", "content": f"eins {index}"}]} for index in range(200)]
    chat_model = quick_train(rows, steps=6)
    model = UnmaskLM(chat_model)
    context = pickle.loads(pickle.dumps(model.apply_chat_template(MESSAGES)))
    [text] = model.generate_until(build_requests((context, {"max_gen_toks": 4})))
    assert text == chat_model.generate(MESSAGES, length=4, temperature=0)[0].text
    [(log_likelihood, _)] = model.loglikelihood(build_requests((context, "eins")))
    score = chat_model.score([{"messages": [*MESSAGES, {"role": "assistant", "content": "eins"}]}])
    assert log_likelihood == pytest.approx(-score.nats_per_token * score.tokens, abs=1e-4)


def test_model_without_chat_template_rejects_apply_chat_template(masked_model):
    with pytest.raises(UnmaskError, match="no chat template"):
        UnmaskLM(masked_model).apply_chat_template(MESSAGES)


def test_invalid_arguments_are_rejected_at_construction(masked_model):
    for arguments, match in [({"max_length": 1000}, "max_length=1000"), ({"steps": 0}, "steps"), ({"typo": 1}, "typo")]:
        with pytest.raises(UnmaskError, match=match):
            UnmaskLM(masked_model, **arguments)


def test_interrupted_run_keeps_finished_results_in_cache(masked_model, tmp_path, monkeypatch):
    monkeypatch.setattr(language_model, "CACHE_INTERVAL", 1)
    model = CachingLM(UnmaskLM(masked_model), str(tmp_path / "cache.db"))
    requests = build_requests(("Mia", " lost"), ("Tom", " found"))
    add_partial = model.cache_hook.add_partial

    def interrupt_after_write(*arguments):
        add_partial(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(model.cache_hook, "add_partial", interrupt_after_write)
    with pytest.raises(KeyboardInterrupt):
        model.loglikelihood(requests)
    assert list(model.dbdict.values()) == UnmaskLM(masked_model).loglikelihood(requests[:1])


def test_command_runs_with_chat_template_and_both_caches(decoder_folders, tmp_path, jsonl, monkeypatch):
    rows = [{"question": question, "choices": ["eins", "zwei"], "answer": 0} for question in ("one", "two", "six")]
    dataset_kwargs = {"data_files": {"test": str(jsonl("rows.jsonl", rows))}, "cache_dir": str(tmp_path / "datasets")}
    common = {"dataset_path": "json", "dataset_kwargs": dataset_kwargs, "test_split": "test", "doc_to_text": "question"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "question",
            "generation_kwargs": {"max_new_tokens": 3},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    command = [
        *(sys.executable, "-m", "unmask.harness", "--model", "unmask"),
        *("--model_args", f"pretrained={decoder_folders['llama']}", "--tasks", "choose.yaml,write.yaml"),
        *("--apply_chat_template", "--use_cache", "responses", "--cache_requests", "true"),
    ]
    environment = os.environ | {"LM_HARNESS_CACHE_PATH": str(tmp_path / "requests"), "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "|choose" in process.stdout
    assert "|write" in process.stdout

    model = UnmaskLM(str(decoder_folders["llama"]), "cpu")
    assert len(list((tmp_path / "requests").glob(f"*{model.tokenizer_name}*"))) == len(tasks)
    requests = build_requests((model.apply_chat_template([{"role": "user", "content": "one"}]), "eins"))
    [expected] = model.loglikelihood(requests)
    monkeypatch.setattr(model, "loglikelihood", lambda _: pytest.fail("The request is not in the cache."))
    [actual] = CachingLM(model, str(tmp_path / "responses_rank0.db")).loglikelihood(requests)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_several_samples_for_one_request_are_refused(hub_folders):
    with pytest.raises(unmask.UnmaskError, match="n must be 1"):
        UnmaskLM(str(hub_folders["roberta"]), n=2)
