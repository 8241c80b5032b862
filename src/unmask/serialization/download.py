"""Downloading a pushed model, and distinguishing it from a plain Hugging Face model."""

import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from unmask.errors import UnmaskError, first_line

PUSHED_MODEL_KEY = "requires_unmask_manifest"
"""Set in an uploaded config.json, which may be the only file of the repository that is in a cache."""


def download_model(repository: str, manifest_name: str, patterns: Sequence[str]) -> Path | None:
    """Return a directory with the files that match `patterns`, or None if `repository` has no `manifest_name`."""
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        hf_hub_download(repository, manifest_name)
    except Exception as error:  # huggingface_hub and its HTTP client raise unrelated types
        status_code = get_status_code(error)
        if _is_manifest_absent(repository, manifest_name, status_code):
            return None
        raise UnmaskError(f"Cannot load '{repository}': {manifest_name}: {_describe_error(error)}") from None
    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:
        raise UnmaskError(f"Cannot download '{repository}': {_describe_error(error)}") from None


def get_status_code(error: BaseException) -> int | None:
    """Return the HTTP status behind `error`. huggingface_hub reports most as the cause of a cache miss."""
    for exception in (error, error.__cause__):
        response = getattr(exception, "response", None)
        if response is not None:
            return int(response.status_code)
    return None


def find_cached_file(repository: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached_file = try_to_load_from_cache(repository, filename)
    return Path(cached_file) if isinstance(cached_file, str) else None


def _is_manifest_absent(repository: str, manifest_name: str, status_code: int | None) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    if status_code == HTTPStatus.NOT_FOUND:
        return True
    if status_code is not None and try_to_load_from_cache(repository, manifest_name) is not _CACHED_NO_EXIST:
        return False
    # Offline, the cache may not record the manifest's absence: transformers never requests that file.
    config_file = find_cached_file(repository, "config.json")
    return config_file is not None and json.dumps(PUSHED_MODEL_KEY).encode() not in config_file.read_bytes()


def _describe_error(error: BaseException) -> str:
    status_code = get_status_code(error)
    if status_code is None:
        return first_line(error.__cause__ or error)
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the hub returned HTTP {status_code}. Check the id, and log in with `hf auth login` if it is private."
    return f"the hub returned HTTP {status_code}."
