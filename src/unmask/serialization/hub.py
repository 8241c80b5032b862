"""Uploading a model directory to the Hugging Face hub."""

import hashlib
import json
import logging
import os
import tempfile
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmask.errors import UnmaskError, first_line
from unmask.serialization import model_directory
from unmask.serialization.download import PUSHED_MODEL_KEY, get_status_code
from unmask.serialization.model_card import get_base_model, is_generated_card
from unmask.serialization.model_directory import CARD, HF_CONFIG, HF_FILES, MANIFEST, MODEL_FILES, WEIGHTS, reading
from unmask.serialization.redaction import redact_hf_config, redact_recipe
from unmask.serialization.transaction import resolve_file

if TYPE_CHECKING:
    from huggingface_hub import HfApi

log = logging.getLogger(__name__)

CARD_CHECKSUM_KEY = "card_sha256"
"""In an uploaded manifest: the checksum of the card that was uploaded with it."""


@dataclass(frozen=True)
class _Upload:
    manifest: dict[str, Any]
    card: bytes
    """Empty if the model has no card."""
    files: dict[str, Path | bytes]
    """Every other file by name: its path, or its content if that differs from the local file's."""


def push_model(directory: str | os.PathLike[str], repository: str, *, private: bool, token: str | None = None) -> str:
    """Upload the model and its card in one commit, and return the repository's URL. No other file is uploaded."""
    from huggingface_hub import HfApi

    directory = Path(directory)
    if not model_directory.has_manifest(directory):
        raise UnmaskError(f"{directory} is not a model directory: it has no {MANIFEST}.")
    upload = _prepare_upload(directory)
    api = HfApi(token=token)
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        _commit_model(api, url.repo_id, upload, private)
    except Exception as error:  # huggingface_hub and its HTTP client raise unrelated types
        if get_status_code(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            reason = "the hub refused. Log in with `hf auth login`, or set HF_TOKEN."
        else:
            reason = first_line(error)
        raise UnmaskError(f"Cannot upload to '{repository}': {reason}") from None
    return str(url)


def _commit_model(api: "HfApi", repository: str, upload: _Upload, private: bool) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    # create_repo does not change the visibility of an existing repository.
    repository_info = api.model_info(repository)
    if private and not repository_info.private:
        raise UnmaskError("the repository exists and is public. To publish the model, pass --public (private=False).")
    remote_names = set(api.list_repo_files(repository, revision=repository_info.sha))
    if MANIFEST not in remote_names and remote_names - {".gitattributes"}:
        raise UnmaskError("it already holds something that is not an unmask model. Choose another name.")

    files = dict(upload.files)
    manifest = dict(upload.manifest)
    managed_names = set(MODEL_FILES)
    if CARD in remote_names and _is_card_edited_on_hub(api, repository, repository_info.sha):
        log.info("The card of '%s' was edited on the hub, so it is not replaced.", repository)
        managed_names.remove(CARD)
    elif upload.card:
        files[CARD] = upload.card
        manifest[CARD_CHECKSUM_KEY] = _compute_checksum(upload.card)
    files[MANIFEST] = _encode_json(manifest)

    operations: list[CommitOperationAdd | CommitOperationDelete] = []
    operations += [CommitOperationAdd(name, content) for name, content in files.items()]
    # A file that only the previous model had would be read as part of this one.
    stale_names = (managed_names & remote_names) - files.keys()
    operations += [CommitOperationDelete(name) for name in sorted(stale_names)]
    api.create_commit(repository, operations, commit_message="Upload the model", parent_commit=repository_info.sha)


def _is_card_edited_on_hub(api: "HfApi", repository: str, revision: str | None) -> bool:
    # In the user's cache, these two files would be an incomplete snapshot of the model.
    with tempfile.TemporaryDirectory() as cache_directory:

        def download_file(name: str) -> bytes:
            return Path(
                api.hf_hub_download(repository, name, revision=revision, cache_dir=cache_directory)
            ).read_bytes()

        card = download_file(CARD)
        return not is_generated_card(card) and _compute_checksum(card).encode() not in download_file(MANIFEST)


def _prepare_upload(directory: Path) -> _Upload:
    with reading(resolve_file(directory, CARD)) as card_file:
        card = card_file.read_bytes() if card_file.exists() else b""
    with reading(resolve_file(directory, MANIFEST)) as manifest_file:
        manifest = json.loads(manifest_file.read_bytes())
        manifest["recipe"] = redact_recipe(manifest["recipe"], get_base_model(card))
        manifest.pop(CARD_CHECKSUM_KEY, None)  # a downloaded model has one

    names = [name for name in model_directory.list_model_files(directory) if name != MANIFEST]
    files: dict[str, Path | bytes] = {name: resolve_file(directory, name) for name in names}
    for name in HF_FILES:
        if name in files and name.endswith(".json"):
            with reading(resolve_file(directory, name)) as config_file:
                config = json.loads(config_file.read_bytes())
                files |= _collect_modules(resolve_file(directory, WEIGHTS).parent, config.get("auto_map", {}))
            if name == HF_CONFIG:
                config[PUSHED_MODEL_KEY] = True
            files[name] = _encode_json(redact_hf_config(config))
    return _Upload(manifest, card, files)


def _collect_modules(directory: Path, auto_map: dict[str, Any] | list[str | None]) -> dict[str, Path]:
    """Return the modules in `directory` that `auto_map` names, and those that they import relatively."""
    from transformers.dynamic_module_utils import get_relative_import_files

    # A tokenizer's entry is a pair of a slow and a fast class, either of which can be None.
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
    class_references = [item for entry in entries for item in (entry if isinstance(entry, list) else [entry]) if item]
    module_names = {reference.rpartition(".")[0] for reference in class_references}
    module_files = [file for file in directory.glob("*.py") if file.stem in module_names]
    imported_files = [Path(path) for file in module_files for path in get_relative_import_files(file)]
    return {file.name: file for file in (*module_files, *imported_files)}


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encode_json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode()
