"""The files of a model directory: writing them, and opening them or a Hugging Face model."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import Tensor, nn

from unmask import plugins
from unmask.data.chat import ChatFormat
from unmask.data.tokenizer import STOCK_FILES, Specials, Tokenizer, from_stock, load_stock
from unmask.errors import UnmaskError, checked
from unmask.networks.hardware import preserve_rng_state
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.decoders import Decoder, EncoderDecoder
from unmask.networks.pretrained.loading import load_network
from unmask.networks.pretrained.remote import Family, RemoteDenoiser
from unmask.recipes.build import build
from unmask.recipes.parts import Parts
from unmask.recipes.processes import needs_tables
from unmask.recipes.schema import Recipe, read_recipe
from unmask.recipes.sections import DENOISER, FROZEN, HELPERS
from unmask.runtime import MODEL_IO_LOCK
from unmask.sampling.options import MAX_CONTEXT
from unmask.serialization import transaction
from unmask.serialization.download import download_model
from unmask.serialization.transaction import resolve_file

FORMAT = 6
MANIFEST = "unmask.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
FROZEN_WEIGHTS = f"model.{FROZEN}.safetensors"
TABLES = "process.safetensors"
HF_CONFIG = "config.json"
CARD = "README.md"
LOGS = "logs"
HELPER_WEIGHTS = tuple(f"{name}.safetensors" for name in HELPERS.values())
UNMASK_FILES = (MANIFEST, TOKENIZER, WEIGHTS, FROZEN_WEIGHTS, TABLES, *HELPER_WEIGHTS)
HF_FILES = (HF_CONFIG, "generation_config.json", *STOCK_FILES)
MODEL_FILES = (*UNMASK_FILES, *HF_FILES, CARD)
HUB_ID = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")


def get_weights_filename(network_name: str) -> str:
    """The denoiser's file has the name that transformers expects."""
    return WEIGHTS if network_name == DENOISER else f"{network_name}.safetensors"


def write_network(
    name: str, network: nn.Module, staging_directory: Path, gathered_weights: Mapping[str, Tensor] | None = None
) -> None:
    """`gathered_weights` replace those weights of a pretrained model that are sharded across processes."""
    if isinstance(network, Pretrained):
        network.save(staging_directory, FROZEN if name == FROZEN else None, gathered_weights)
    else:
        save_model(network, str(staging_directory / get_weights_filename(name)))


def write_parts(parts: Parts, staging_directory: Path, gathered_weights: Mapping[str, Tensor] | None = None) -> None:
    for name, network in parts.networks.items():
        write_network(name, network, staging_directory, gathered_weights)
    (staging_directory / TOKENIZER).write_text(parts.tokenizer.backend.to_str(), "utf-8")
    for name, text in parts.tokenizer.stock_files.items():
        (staging_directory / name).write_text(text, "utf-8")
    if parts.card:
        (staging_directory / CARD).write_bytes(parts.card)
    if parts.tables:
        save_file(dict(parts.tables), staging_directory / TABLES)
    manifest = {
        "format": FORMAT,
        "specials": parts.tokenizer.specials.model_dump(),
        "recipe": parts.recipe.model_dump(),
    }
    (staging_directory / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")


def save_parts(parts: Parts, output_directory: Path) -> None:
    """Atomically write a model to `output_directory`, which must be new or empty."""
    require_empty(output_directory)
    with transaction.lock_directory(output_directory):
        require_empty(output_directory)  # another process may have saved before the lock was acquired
        with transaction.write_files(output_directory) as staging_directory:
            write_parts(parts, staging_directory)


def list_model_files(directory: Path) -> list[str]:
    """Return the names of the model's files, without its card and code.

    A config.json that transformers did not write is a user's file.
    """
    names = list(UNMASK_FILES)
    config_file = resolve_file(directory, HF_CONFIG)
    if config_file.is_file() and b'"transformers_version"' in config_file.read_bytes():
        names += HF_FILES
    return [name for name in names if resolve_file(directory, name).is_file()]


def has_manifest(directory: Path) -> bool:
    return resolve_file(directory, MANIFEST).is_file()


def is_occupied(directory: Path) -> bool:
    """Whether `directory` holds anything but hidden files and the logs of a run that never saved."""
    if not directory.is_dir():
        return directory.exists()
    if transaction.has_incomplete_commit(directory):
        return True
    return any(not file.name.startswith(".") and file.name != LOGS for file in directory.iterdir())


def require_empty(directory: Path) -> None:
    if is_occupied(directory):
        raise UnmaskError(f"{directory} already exists and is not empty. Choose another directory.")


def open_parts(name: str | os.PathLike[str], trust_remote_code: bool = False) -> Parts:
    """Open a model directory that `train` wrote, or a Hugging Face model by id or directory."""
    with MODEL_IO_LOCK, preserve_rng_state(torch.device("cpu")):
        return read_parts(name, trust_remote_code)


def read_parts(name: str | os.PathLike[str], trust_remote_code: bool) -> Parts:
    """As `open_parts`, for a caller that owns the global random generator, which constructing the networks advances."""
    name = os.fspath(name)
    path = Path(name)
    if path.is_dir():
        return transaction.read_snapshot(path, MODEL_FILES, partial(_open_local_model, name, trust_remote_code))
    if path.exists():
        raise UnmaskError(f"{name} is not a model folder: it is a file.")
    if not HUB_ID.fullmatch(name) or ("/" in name and path.parent.is_dir()):
        raise UnmaskError(f"There is no model at '{name}'. Give a folder that `train` wrote, or a Hugging Face id.")
    patterns = (*MODEL_FILES, "*.py") if trust_remote_code else MODEL_FILES
    if snapshot_directory := download_model(name, MANIFEST, patterns):
        return _read_directory(snapshot_directory, trust_remote_code)
    return _hub_parts(name, load_network(name, trust_remote_code=trust_remote_code))


def _open_local_model(name: str, trust_remote_code: bool) -> Parts:
    directory = Path(name)
    if has_manifest(directory):
        return _read_directory(directory, trust_remote_code)
    if not (directory / HF_CONFIG).exists():
        raise UnmaskError(f"{name} is not a model folder: it has neither {MANIFEST} nor a Hugging Face {HF_CONFIG}.")
    return _hub_parts(name, load_network(name, trust_remote_code=trust_remote_code))


def _hub_parts(name: str, network: Pretrained) -> Parts:
    """The model as it is: a denoiser, or one that writes left to right."""
    is_remote, config = isinstance(network, RemoteDenoiser), network.model.config
    hf_tokenizer = load_stock(name, (network.family if isinstance(network, RemoteDenoiser) else Family()).tokenizer)
    tokenizer = from_stock(hf_tokenizer, getattr(config, "mask_token_id", None) if is_remote else None)
    settings: dict[str, object] = {"pretrained": name, "text.tokenizer": name}
    settings |= {"text.context": min(network.context, MAX_CONTEXT), f"networks.{DENOISER}.shifted": network.shifted}
    if isinstance(network, Decoder):
        network.make_room(tokenizer.size)
        settings["text.chat"] = None if isinstance(network, EncoderDecoder) else ChatFormat.of_template(hf_tokenizer)
    elif tokenizer.specials.mask >= config.vocab_size:
        raise UnmaskError(f"The tokenizer of '{name}' has no mask token that the model knows.")
    recipe = read_recipe("autoregressive" if isinstance(network, Decoder) else "masked")
    return replace(build(recipe.for_task("text", settings).without_lengths(), tokenizer, network), is_stock=True)


@contextmanager
def reading(file: Path) -> Iterator[Path]:
    try:
        yield file
    except Exception as error:  # JSON, tokenizers, safetensors and PyTorch each have their own
        reason = " ".join(str(error).split())[:200] if file.exists() else "the file is missing"
        if str(error).endswith(plugins.UNKNOWN):
            raise UnmaskError(f"{file.parent} needs a part from outside unmask: {error}.") from None
        raise UnmaskError(f"The model folder {file.parent} is damaged: {file.name}: {reason}") from None


def read_network(name: str, network: nn.Module, directory: Path) -> None:
    with reading(resolve_file(directory, get_weights_filename(name))) as file:
        load_model(network, file)


def read_manifest(directory: Path) -> tuple[Recipe, Specials]:
    with reading(resolve_file(directory, MANIFEST)) as file:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] <= FORMAT:
            return checked(Recipe, manifest["recipe"], "recipe"), Specials(**manifest["specials"])
    raise UnmaskError(f"{directory} has format {manifest['format']}, from a newer unmask. Upgrade to open it.")


def _read_tokenizer(directory: Path, recipe: Recipe, specials: Specials) -> Tokenizer:
    with reading(resolve_file(directory, TOKENIZER)) as file:
        tokenizer = Tokenizer(tokenizers.Tokenizer.from_file(str(file)), specials)
    if recipe.pretrained:
        for name in STOCK_FILES:
            with reading(resolve_file(directory, name)) as file:
                if file.exists():
                    tokenizer.stock_files[name] = file.read_text("utf-8")
    return tokenizer


def _read_pretrained(directory: Path, recipe: Recipe, trust_remote_code: bool) -> Pretrained | None:
    if recipe.space.is_latent:
        weights_file = resolve_file(directory, FROZEN_WEIGHTS)
        variant = FROZEN
    elif recipe.pretrained:
        weights_file = resolve_file(directory, WEIGHTS)
        variant = None
    else:
        return None
    network = load_network(str(weights_file.parent), strict=True, trust_remote_code=trust_remote_code, variant=variant)
    _clone_tensors(network)
    return network


def _clone_tensors(network: nn.Module) -> None:
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.clone())  # a buffer can be a view, whose base outlives a change of `data`


def _read_tables(directory: Path, recipe: Recipe) -> dict[str, Tensor]:
    if not needs_tables(recipe):
        return {}
    with reading(resolve_file(directory, TABLES)) as file:
        return {name: tensor.clone() for name, tensor in load_file(file).items()}


def _read_directory(directory: Path, trust_remote_code: bool) -> Parts:
    """Every tensor is copied out of its memory map, because Windows cannot replace a file that is mapped."""
    recipe, specials = read_manifest(directory)
    tokenizer = _read_tokenizer(directory, recipe, specials)
    pretrained = _read_pretrained(directory, recipe, trust_remote_code)
    tables = _read_tables(directory, recipe)
    with reading(resolve_file(directory, MANIFEST)):
        parts = build(recipe, tokenizer, pretrained, tables)
    for name, network in parts.networks.items():
        if network is not pretrained:
            read_network(name, network, directory)
    with reading(resolve_file(directory, CARD)) as file:
        return replace(parts, card=file.read_bytes() if file.exists() else b"")
