"""Removing local paths from the JSON files of a model before they are uploaded."""

import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from unmask.serialization.download import find_cached_file
from unmask.serialization.model_directory import HF_CONFIG, HUB_ID, TOKENIZER

RECIPE_PATH_KEYS = ("pretrained", "tokenizer", "source_encoder", "font")
HF_PATH_KEY = re.compile(r"_(path|file|dir|directory)$")
ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^\\/\n]+[\\/][^\n]+")


def is_hub_id(name: str) -> bool:
    """Whether `name` is known to be a model id. A relative path has the same form, so the cache is the evidence."""
    if not HUB_ID.fullmatch(name) or Path(name).exists():
        return False
    return any(find_cached_file(name, filename) for filename in (HF_CONFIG, TOKENIZER))


def get_basename(path: str) -> str:
    """Return the last component of a POSIX or Windows path, which is never empty."""
    return PureWindowsPath(path).name or "local"


def redact_recipe(recipe: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    """Replace each path in `recipe` with its last component. Model ids stay, and `base_model` is known to be one."""

    def redact_string(key: str, value: str) -> str:
        is_location = key.rpartition(".")[2] in RECIPE_PATH_KEYS
        if value and is_location and value != base_model and not is_hub_id(value):
            return get_basename(value)
        return value

    redacted_recipe: dict[str, Any] = _map_strings(recipe, redact_string)
    for network in redacted_recipe["networks"].values():
        if encoder_config := network.get("source_encoder_settings"):
            network["source_encoder_settings"] = redact_hf_config(encoder_config)
    return redacted_recipe


def redact_hf_config(config: dict[str, Any]) -> dict[str, Any]:
    """Replace each path in a model, generation or tokenizer config with its last component."""

    def redact_string(key: str, value: str) -> str:
        is_token = key == "content" or key.endswith(("_token", "_tokens"))
        is_location = HF_PATH_KEY.search(key) or (not is_token and ABSOLUTE_PATH.fullmatch(value))
        if value and is_location and not is_hub_id(value):
            return get_basename(value)
        return value

    redacted_config: dict[str, Any] = _map_strings(config, redact_string)
    return redacted_config


def _map_strings(value: Any, transform: Callable[[str, str], str], key: str = "") -> Any:
    """Apply `transform(key, string)` to each string in a JSON value. List items have the key of their list."""
    if isinstance(value, dict):
        return {item_key: _map_strings(item, transform, item_key) for item_key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, transform, key) for item in value]
    if isinstance(value, str):
        return transform(key, value)
    return value
