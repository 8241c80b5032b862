"""Oversized and malformed input is an `UnmaskError`, within the limits of the worker process."""

import json
import subprocess
import sys
import time
import tracemalloc
import urllib.error
import urllib.request
from functools import partial, reduce
from types import MappingProxyType

import pytest

import unmask
from unmask import UnmaskError
from unmask.constraints import worker
from unmask.constraints.compiler import compile_constraints
from unmask.constraints.schema_document import read_schema

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")


def build_doubling_schema(combine, depth):
    """Each definition refers twice to the previous one."""
    definitions = {"0": {"type": "null"}}
    for index in range(depth):
        definitions[str(index + 1)] = combine({"$ref": f"#/$defs/{index}"})
    return {"$ref": f"#/$defs/{depth}", "$defs": definitions}


def nest_schema(wrap, depth):
    return reduce(lambda schema, _: wrap(schema), range(depth), {})


def compile_document(schema):
    return compile_constraints(read_schema(schema), "")


OVERSIZED_SCHEMAS = {
    "2,000 levels": (nest_schema(lambda child: {"items": child}, 2000), "100 levels"),
    "shared children": (nest_schema(lambda child: {"anyOf": [child, child]}, 40), "1,000,000 characters"),
    "long enum": ({"enum": list(range(500_000))}, "1,000,000 characters"),
    "irregular enum": ({"enum": [f"{index**9:x}" for index in range(9000)]}, "states.*'enum'"),
    "doubling properties": (build_doubling_schema(lambda ref: {"properties": {"a": ref, "b": ref}}, 18), "states"),
    "doubling anyOf": (build_doubling_schema(lambda ref: {"anyOf": [ref, ref]}, 40), "4,096 alternatives"),
    "long $ref chain": (build_doubling_schema(lambda ref: ref, 2000), "nested too deeply"),
    "surrogate": ({"const": "\ud800"}, "not valid Unicode"),
    "NaN": ({"minimum": float("nan")}, "not JSON"),
    "5,000 digits": ({"minimum": 10**5000}, "not JSON"),
    "set": ({"enum": {1}}, "contains a set"),
    "JSON text": ('{"items":' * 2000 + "{}" + "}" * 2000, "not JSON text"),
}


@pytest.mark.parametrize("name", OVERSIZED_SCHEMAS)
def test_oversized_or_malformed_schema_is_refused(name):
    schema, cause = OVERSIZED_SCHEMAS[name]
    with pytest.raises(UnmaskError, match=cause):
        compile_document(schema)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"items":' * 2000 + "{}" + "}" * 2000, "100 levels"), (" " * 2_000_000, "1,000,000"), ("9" * 5000, "not JSON")],
    ids=["deep", "long", "digits"],
)
def test_oversized_schema_file_is_refused(tmp_path, text, cause):
    (tmp_path / "schema.json").write_text(text)
    with pytest.raises(UnmaskError, match=cause):
        read_schema(tmp_path / "schema.json")


def test_read_schema_accepts_any_mapping():
    schema = MappingProxyType({"items": MappingProxyType({"enum": (1, 2)})})
    assert read_schema(schema).text == '{"items":{"enum":[1,2]}}'


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("((a{999}){999}){999}", "states"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
        (r"\ud800", "matches no text"),
    ],
    ids=["counts", "deep", "surrogate"],
)
def test_oversized_or_empty_pattern_is_refused(pattern, cause):
    with pytest.raises(UnmaskError, match=cause):
        compile_constraints(pattern, "")


def test_doubling_all_of_compiles_without_expansion(make_language):
    schema = build_doubling_schema(lambda ref: {"allOf": [ref, ref]}, 40)
    assert "null" in make_language(*compile_document(schema))


@linux_only
def test_backtracking_in_the_validator_hits_the_cpu_limit(monkeypatch):
    monkeypatch.setattr(worker, "MAX_CPU_SECONDS", 2)
    with pytest.raises(UnmaskError, match="2 seconds of CPU time"):
        compile_document({"const": "a" * 60, "pattern": "^(a+)+b"})


@linux_only
def test_worker_enforces_the_memory_limit():
    with pytest.raises(UnmaskError, match="1,024 MiB"):
        worker.run_in_worker(partial(bytearray, 2 << 30), "schema")


def test_worker_enforces_the_timeout(monkeypatch):
    monkeypatch.setattr(worker, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(UnmaskError, match=r"within 0\.5 seconds"):
        worker.run_in_worker(partial(time.sleep, 60), "schema")


def test_refused_schema_uses_little_memory_in_the_host(input_directory):
    tracemalloc.start()
    try:
        with pytest.raises(UnmaskError, match="20 levels"):
            compile_document(input_directory / "nested30_schema.json")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def post_schema(address, schema):
    body = json.dumps({"schema": schema}).encode()
    request = urllib.request.Request(f"{address}/v1/generate", body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize(("name", "cause"), [("nested30_schema.json", "20 levels"), ("badref_schema.json", "#/nope")])
def test_command_and_server_refuse_schema(hub_folders, cli, serving, input_directory, name, cause):
    status, _, stderr = cli("generate", "-m", hub_folders["roberta"], "--schema", input_directory / name)
    assert status == 2
    assert cause in " ".join(stderr.split())
    address = serving(unmask.load(hub_folders["roberta"], "cpu"))
    status, body = post_schema(address, json.loads((input_directory / name).read_text()))
    assert status == 400
    assert cause in body
    assert post_schema(address, {"type": "boolean"})[0] == 200


def test_output_is_not_matched_against_a_backtracking_pattern(hub_folders):
    schema = {"pattern": "^(?:(a+)+b|a{60})$", "allOf": [{"pattern": "a$"}]}
    [result] = unmask.load(hub_folders["roberta"], "cpu").generate(schema=schema, seed=0, steps=2)
    assert json.loads(result.text) == "a" * 60


def test_generate_with_any_object_schema(hub_folders):
    results = unmask.load(hub_folders["roberta"], "cpu").generate(schema={"type": "object"}, n=3, seed=0, steps=2)
    assert all(isinstance(json.loads(result.text), dict) for result in results)


def test_worker_imports_no_library_whose_memory_grows_with_the_core_count():
    imports = "import sys, unmask.constraints.compiler, unmask.constraints.json_schema; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", imports], capture_output=True, text=True, check=True).stdout.split()
    assert "unmask.constraints.worker" in modules
    assert {"numpy", "torch", "pyarrow"}.isdisjoint(modules)
