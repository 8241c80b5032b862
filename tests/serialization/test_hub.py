import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import matplotlib
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import unmask
from unmask.serialization.hub import push_model
from unmask.serialization.redaction import redact_hf_config, redact_recipe

COMMIT = "c" * 40
REPOSITORY = "me/stories"
DISCONNECT = 0


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves one repository, with every file sent inline."""

    def log_message(self, *_):
        pass

    def send_body(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer good":
            return self.send_body({"error": "Invalid token"}, 401)
        url = f"{constants.ENDPOINT}/{REPOSITORY}"
        if self.path.endswith("/create"):
            if hub.is_private is not None:
                return self.send_body({"error": "You already created this model repo", "url": url}, 409)
            settings = json.loads(body)
            hub.is_private = bool(settings.get("private")) or settings.get("visibility") == "private"
        if "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.send_body({"files": files})
        for line in map(json.loads, body.splitlines() if "/commit/" in self.path else []):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        return self.send_body({"url": url, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        etags = {name: hashlib.sha1(data).hexdigest() for name, data in hub.files.items()}
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(hub.files[name]), "oid": etags[name]} for name in etags
            ]
            return self.send_body(entries)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            return self.send_body({"id": REPOSITORY, "sha": COMMIT, "private": hub.is_private, "siblings": siblings})
        name = path.rpartition("/")[2]
        if name == "unmask.json" and hub.manifest_status is not None:
            return None if hub.manifest_status == DISCONNECT else self.send_body({}, hub.manifest_status)
        if name not in hub.files:
            return self.send_body({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.send_body(hub.files[name], headers={"ETag": etags[name]})

    do_HEAD = do_GET


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.files = {}
    server.is_private = None  # until the repository exists
    server.manifest_status = None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    overrides = {
        "ENDPOINT": endpoint,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
    }
    for name, value in overrides.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the backoff between retries
    monkeypatch.setenv("HF_TOKEN", "good")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def model_path(quick_train, tmp_path):
    quick_train(steps=2)
    return tmp_path / "model"


@pytest.fixture
def model(model_path):
    return unmask.load(model_path, "cpu")


@pytest.fixture
def stock_repository(hub, decoder_folders):
    hub.files = {file.name: file.read_bytes() for file in decoder_folders["gpt2"].iterdir()}
    return REPOSITORY


def update_json(file, values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def find_files_containing(hub, text):
    return [name for name, content in hub.files.items() if text.encode() in content]


def test_a_pushed_model_is_private_and_opens_by_name(hub, model):
    assert model.push_to_hub("me/stories").endswith("/me/stories")
    assert hub.is_private
    assert hub.files.keys() == {"README.md", "unmask.json", "tokenizer.json", "model.safetensors", "length.safetensors"}
    assert unmask.load("me/stories", "cpu").generate(seed=0) == model.generate(seed=0)


def test_a_fine_tuned_encoder_decoder_opens_by_name_too(hub, quick_train, decoder_folders, made):
    model = quick_train(made.pairs(99), from_=decoder_folders["bart"], recipe="autoregressive", steps=2)
    model.push_to_hub("me/stories")
    assert unmask.load("me/stories", "cpu").generate("one", length=4) == model.generate("one", length=4)


def test_the_command_sends_only_the_model_and_replaces_only_a_model(hub, model_path, cli, monkeypatch):
    (model_path / "notes.txt").write_text("private")
    (model_path / "config.json").write_text('{"password": "private"}')
    hub.files = {"README.md": b"something else"}
    assert "not an unmask model" in cli("push", model_path, "me/stories")[2] and len(hub.files) == 1
    hub.files = {"unmask.json": b"", "classifier.safetensors": b"", "LICENSE": b"kept"}
    assert cli("push", model_path, "me/stories")[0] == 0 and hub.files["LICENSE"] == b"kept"
    assert not hub.files.keys() & {"notes.txt", "config.json", "checkpoint.safetensors", "classifier.safetensors"}
    monkeypatch.setenv("HF_TOKEN", "bad")
    status, _, errors = cli("push", model_path, "me/stories")
    assert status == 2 and "hf auth login" in errors


def test_the_card_has_data_cost_and_score_and_an_edited_one_is_kept(quick_train, story_file, tmp_path, stop_at):
    quick_train(story_file)
    path = tmp_path / "model" / "README.md"
    card, last = (
        huggingface_hub.ModelCard(path.read_text("utf-8")),
        (path.parent / "metrics.jsonl").read_text().splitlines()[-1],
    )
    assert card.data.library_name == "unmask" and str(story_file.parent) not in card.content
    assert all(
        fact in card.text
        for fact in ("`stories.txt`: 3,000 texts", "20 steps", f"{json.loads(last)['held_out']:.3f} nats")
    )
    with pytest.raises(KeyboardInterrupt):
        quick_train(story_file, steps=22, resume=True, observer=stop_at(21))
    assert not path.exists()
    quick_train(story_file, steps=22, resume=True)
    assert "22 steps" in path.read_text("utf-8")
    path.write_text(edited := path.read_text("utf-8") + "Mine.", "utf-8")
    quick_train(story_file, steps=24, resume=True)
    assert path.read_text("utf-8") == edited


def test_push_to_an_existing_public_repository_requires_the_public_option(hub, model, model_path, cli):
    hub.is_private = False
    status, _, errors = cli("push", model_path, REPOSITORY)
    assert status == 2
    assert "--public" in errors
    with pytest.raises(unmask.UnmaskError, match="exists and is public"):
        model.push_to_hub(REPOSITORY)
    assert hub.files == {}
    assert cli("push", model_path, REPOSITORY, "--public")[0] == 0
    assert "model.safetensors" in hub.files


@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.parametrize("option", ["from_", "latent", "tokenizer", "source_encoder", "font"])
def test_push_uploads_no_local_path(
    hub, quick_train, hub_folders, decoder_folders, made, tmp_path, monkeypatch, jsonl, option, is_relative
):
    monkeypatch.chdir(tmp_path)
    base = Path("customer/base") if is_relative else tmp_path / "customer" / "base"
    shutil.copytree(decoder_folders["bart"] if option == "latent" else hub_folders["roberta"], base)
    update_json(base / "config.json", {"teacher": str(tmp_path / "customer" / "teacher")})
    update_json(base / "tokenizer_config.json", {"merges_file": "customer/merges.txt"})
    font = shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), base)
    encoder_settings = {"networks.denoiser.source_encoder": str(base), "networks.denoiser.conditioning": "cross"}
    options = {
        "from_": {"from_": base},
        "latent": {"from_": base, "recipe": "ld4lg"},
        "tokenizer": {"tokenizer": str(base)},
        "source_encoder": {"tokenizer": str(base), "set": encoder_settings | {"text.source_context": 32}},
        "font": {"recipe": "glyphdiffusion", "set": {"space.font": str(font)}},
    }[option]
    rows = made.pairs(40) if option == "source_encoder" else made.reviews(40)
    model = quick_train(jsonl("customer/rows.jsonl", rows), steps=1, **options)
    monkeypatch.chdir(tmp_path / "model")  # a relative path no longer exists, so it looks like a model id

    push_model(".", REPOSITORY, private=True)

    assert "customer" in (tmp_path / "model" / "unmask.json").read_text()
    assert find_files_containing(hub, "customer") == []
    assert find_files_containing(hub, str(tmp_path)) == []
    assert unmask.load(REPOSITORY, "cpu").parts.denoiser.size == model.parts.denoiser.size


def test_push_keeps_the_id_of_a_base_model_from_the_hub(hub, stock_repository, quick_train, tmp_path):
    quick_train(from_=stock_repository, steps=1)
    shutil.rmtree(tmp_path / "cache")
    hub.files = {}
    push_model(tmp_path / "model", REPOSITORY, private=True)
    assert json.loads(hub.files["unmask.json"])["recipe"]["pretrained"] == stock_repository
    assert huggingface_hub.ModelCard(hub.files["README.md"].decode()).data.base_model == stock_repository


def test_redaction_handles_windows_paths_and_keeps_labels_and_tokens():
    recipe = {
        "labels": ["/Arts/Music"],
        "networks": {},
        "pretrained": ".",
        "pairs": {"text.tokenizer": r"C:\Users\me\bert"},
    }
    assert redact_recipe(recipe, None) == recipe | {"pretrained": "local", "pairs": {"text.tokenizer": "bert"}}
    config = {"eos_token": "/end/", "extra_special_tokens": ["/a/b"], "encoder": {"origin": r"C:\Users\me\bert"}}
    assert redact_hf_config(config) == config | {"encoder": {"origin": "bert"}}


def test_push_uploads_only_the_modules_that_auto_map_needs(hub, hub_folders, tmp_path):
    directory = tmp_path / "model"
    unmask.load(hub_folders["roberta"], "cpu").save(directory)
    auto_map = {"AutoModel": "modeling.Model", "AutoConfig": "other/repository--configuration.Config"}
    update_json(directory / "config.json", {"auto_map": auto_map})
    update_json(directory / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "tokenization.Fast"]}})
    needed_modules = {
        "modeling.py": "from .layers import Layer",
        "layers.py": "from .activations import gelu",
        "activations.py": "",
        "tokenization.py": "",
    }
    for name, source in (needed_modules | {"credentials.py": "", "configuration.py": ""}).items():
        (directory / name).write_text(source)
    push_model(directory, REPOSITORY, private=True)
    assert {name for name in hub.files if name.endswith(".py")} == needed_modules.keys()


@pytest.mark.parametrize("has_local_card", [False, True])
def test_push_keeps_a_card_that_was_edited_on_the_hub(hub, model_path, has_local_card):
    push_model(model_path, REPOSITORY, private=True)
    edited_card = hub.files["README.md"] + b"Edited on the hub."
    hub.files["README.md"] = edited_card
    if not has_local_card:
        (model_path / "README.md").unlink()
    unmask.load(REPOSITORY, "cpu").push_to_hub(REPOSITORY)
    push_model(model_path, REPOSITORY, private=True)
    assert hub.files["README.md"] == edited_card


def test_push_replaces_a_card_that_it_uploaded(hub, model_path):
    card_file = model_path / "README.md"
    push_model(model_path, REPOSITORY, private=True)
    for edit in (b"First local edit.", b"Second local edit."):
        card_file.write_bytes(card_file.read_bytes() + edit)
        push_model(model_path, REPOSITORY, private=True)
        assert hub.files["README.md"] == card_file.read_bytes()


@pytest.mark.parametrize("is_config_cached", [False, True])
@pytest.mark.parametrize(("status", "cause"), [(403, "HTTP 403"), (500, "HTTP 500"), (DISCONNECT, "disconnected")])
def test_load_fails_if_the_manifest_cannot_be_downloaded(hub, decoder_folders, status, cause, is_config_cached):
    unmask.load(decoder_folders["gpt2"], "cpu").push_to_hub(REPOSITORY)
    if is_config_cached:
        huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    hub.manifest_status = status
    with pytest.raises(unmask.UnmaskError, match=f"unmask.json: .*{cause}"):
        unmask.load(REPOSITORY, "cpu")


@pytest.mark.parametrize("manifest_status", [None, 404], ids=["hub", "mirror_without_error_code"])
def test_stock_model_opens_online_and_then_offline(hub, stock_repository, monkeypatch, manifest_status):
    hub.manifest_status = manifest_status
    assert unmask.load(stock_repository, "cpu").parts.is_stock
    hub.manifest_status = DISCONNECT
    assert unmask.load(stock_repository, "cpu").parts.is_stock
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert unmask.load(stock_repository, "cpu").parts.is_stock


def test_pushed_model_opens_offline_from_the_cache(hub, model, monkeypatch):
    model.push_to_hub(REPOSITORY)
    unmask.load(REPOSITORY, "cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert unmask.load(REPOSITORY, "cpu").generate(seed=0) == model.generate(seed=0)
