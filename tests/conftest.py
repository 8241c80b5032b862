import itertools
import json
import logging
import os
import random
import secrets
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from hypothesis import settings
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers
from torch import nn

import unmask
from unmask.cli.app import main
from unmask.data.tokenizer import train_characters
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.process import CONTINUOUS
from unmask.diffusion.schedules import Linear, Tabulated
from unmask.diffusion.transitions import Nearest, Uniform
from unmask.networks import hardware
from unmask.networks.base import Network
from unmask.runtime import configure_process
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.slots import Slot
from unmask.text.stories import stories
from unmask.training.report import Observer

configure_process()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

TINY = {"networks.denoiser.width": 32, "networks.denoiser.layers": 1, "training.batch_tokens": 256}


@pytest.fixture(autouse=True)
def repeatable(request, monkeypatch):
    """What a test leaves unseeded is drawn alike in every run, whichever tests ran before. TEST_SEED draws anew."""
    rng = random.Random(f"{request.node.nodeid} {os.environ.get('TEST_SEED', 0)}")
    monkeypatch.setattr(secrets, "randbits", rng.getrandbits)
    torch.manual_seed(rng.getrandbits(63))


@pytest.fixture(scope="session", autouse=True)
def isolated_assets_cache(tmp_path_factory):
    """Keep the records of output files out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        yield


@pytest.fixture(scope="session")
def inputs():
    """The directory of small data files, saved as people save them."""
    return Path(__file__).with_name("inputs")


@pytest.fixture
def write_files(tmp_path):
    """Write text or bytes under relative names, and return their directory."""

    def write(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


@pytest.fixture(scope="session")
def story_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stories.txt"
    path.write_text("\n".join(stories(3000)))
    return path


@pytest.fixture(scope="session")
def story_folder(tmp_path_factory, story_file):
    out = tmp_path_factory.mktemp("model")
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 1024}
    unmask.train(story_file, out, steps=1300, set=size, device="cpu")
    return out


@pytest.fixture(scope="session")
def model(story_folder):
    """Good enough at the built-in stories to be asked about them."""
    return unmask.load(story_folder, "cpu")


@pytest.fixture
def quick_train(tmp_path):
    def train(data=None, name="model", **options):
        options = {"steps": 20, "device": "cpu", **options}
        options["set"] = ({} if options.get("from_") else TINY) | options.get("set", {})
        return unmask.train(stories(300) if data is None else data, tmp_path / name, **options)

    return train


class Stop(Observer):
    def __init__(self, step):
        self.step = step

    def stepped(self, state):
        if state.step == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def stop_at():
    """An observer that presses Ctrl-C at a step."""
    return Stop


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, returning its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["unmask", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    yield run
    log = logging.getLogger("unmask")
    log.handlers, log.propagate = [], True


class Oracle(Network):
    """The exact denoiser of a distribution over strings of one length."""

    def __init__(self, tokenizer, distribution):
        super().__init__()
        self.head, self.unused = nn.Identity(), nn.Parameter(torch.zeros(1))
        self.mask, self.classes = tokenizer.specials.mask, tokenizer.size
        self.texts = torch.tensor(tokenizer.encode_batch(list(distribution)))
        self.weights = torch.tensor(list(distribution.values()))

    def forward(self, tokens, present, at, time=None, memory=None):
        body = tokens[:, None, 1:-1]
        posterior = ((body == self.texts) | (body == self.mask)).all(-1) * self.weights + 1e-20
        marginals = torch.einsum("bt,tlv->blv", posterior, nn.functional.one_hot(self.texts, self.classes).float())
        return nn.functional.pad(marginals, (0, 0, 1, 1)).flatten(0, 1)[at].log()


class LeaveOneOut(Oracle):
    """What makes the plug-in rule exact: each position's token, given the noisy tokens at all the others."""

    def __init__(self, tokenizer, distribution, process):
        super().__init__(tokenizer, distribution)
        self.process = process

    def forward(self, tokens, present, at, time=None, memory=None):
        body, exponents = tokens[:, 1:-1], self.process.schedule.exponent(time)
        arriving = self.process.transition.arriving(body.flatten(), exponents.repeat_interleave(body.shape[1]))
        fits = arriving.unflatten(0, body.shape).gather(-1, self.texts.T.expand(len(body), -1, -1)).clamp(min=1e-30)
        others = fits.prod(1, keepdim=True) / fits * self.weights
        marginals = torch.einsum("blt,tlv->blv", others, nn.functional.one_hot(self.texts, self.classes).double())
        return nn.functional.pad(marginals + 1e-200, (0, 0, 1, 1)).flatten(0, 1)[at].log().float()


@pytest.fixture
def oracle():
    def sampler(distribution, kind="masked", levels=CONTINUOUS):
        tokenizer = train_characters(list(distribution))
        mask, size = tokenizer.specials.mask, tokenizer.size
        process, network = MaskedProcess(Linear(), mask, levels), Oracle(tokenizer, distribution)
        if kind != "masked":
            ring = (torch.arange(size)[:, None] + torch.tensor([1, 7, 40])) % size
            long_enough = Tabulated(torch.cat([30 * torch.linspace(0, 1, 999).double() ** 3, torch.tensor([1e5])]))
            schedule, transition = (Linear(), Uniform(size)) if kind == "uniform" else (long_enough, Nearest(ring))
            process = CategoricalProcess(schedule, mask, levels, transition=transition)
            network = LeaveOneOut(tokenizer, distribution, process)
        return Sampler(network, process, tokenizer, 16, torch.device("cpu"))

    return sampler


@pytest.fixture
def masked_rows():
    def rows(sampler, count, length=3):
        specials = sampler.tokenizer.specials
        tokens = [specials.start, *[specials.mask] * length, specials.end]
        slots = [Slot.GIVEN, *[Slot.ANY] * length, Slot.GIVEN]
        return [Row(np.random.default_rng(seed), tokens, slots) for seed in range(count)]

    return rows


@pytest.fixture
def fp32(monkeypatch):
    """For comparisons that bf16, on a CPU that has it, would blur."""
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)


ARCHITECTURES = {
    "bert": {"hidden_size": 32, "intermediate_size": 32},
    "distilbert": {"dim": 32, "hidden_dim": 32},
    "roberta": {"hidden_size": 32, "intermediate_size": 32},
    "modernbert": {"hidden_size": 32, "intermediate_size": 32, "local_attention": 8},
    "mobilebert": {"hidden_size": 32, "embedding_size": 16, "intra_bottleneck_size": 16, "intermediate_size": 16},
}


@pytest.fixture(scope="session")
def hub_folders(tmp_path_factory):
    """A tiny random model of each architecture, with the kind of tokenizer that its family uses."""
    specials = dict(
        zip(["cls", "pad", "sep", "unk", "mask"], ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"], strict=True)
    )
    folders = {}
    for name, size in ARCHITECTURES.items():
        common = {"vocab_size": 400, "special_tokens": list(specials.values()), "show_progress": False}
        if name in ("roberta", "modernbert"):
            backend = Backend(models.BPE())
            backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
            trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common)
        else:
            backend = Backend(models.WordPiece(unk_token="[UNK]"))
            backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
            backend.decoder, trainer = decoders.WordPiece(), trainers.WordPieceTrainer(**common)
        backend.train_from_iterator(itertools.chain(stories(200), ["[mask] a"]), trainer)
        config = transformers.AutoConfig.for_model(
            name, vocab_size=408, num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=96, **size,
            pad_token_id=1, bos_token_id=0, eos_token_id=2, cls_token_id=0, sep_token_id=2, initializer_range=0.2,
        )  # fmt: skip
        torch.manual_seed(0)
        folders[name] = tmp_path_factory.mktemp(name)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folders[name])
        roles = {f"{role}_token": token for role, token in specials.items()}
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folders[name])
    return folders


@pytest.fixture(params=ARCHITECTURES)
def hub_folder(request, hub_folders):
    return hub_folders[request.param]


CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
DECODERS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "llama": {
        "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "max_position_embeddings": 128,
    },
    "bart": {
        "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "init_std": 0.2,
        "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 128,
    },
}  # fmt: skip


@pytest.fixture(scope="session")
def decoder_folders(tmp_path_factory):
    """Tiny random models that write left to right. Only BART has a mask token, and only Llama a chat template."""
    folders = {}
    for name, size in DECODERS.items():
        roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
        roles = {"gpt2": {"bos_token": "<s>", "eos_token": "<s>"}, "llama": dict(list(roles.items())[:3])}.get(
            name, roles
        )
        backend = Backend(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False,
            special_tokens=list(dict.fromkeys(roles.values())),
        )  # fmt: skip
        backend.train_from_iterator([*stories(50), *(" ".join(row.values()) for row in number_pairs(300))], trainer)
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
        words.chat_template = CHAT_TEMPLATE if name == "llama" else None
        ids = {f"{role}_id": getattr(words, f"{role}_id") for role in ("bos_token", "pad_token", "eos_token")}
        config = transformers.AutoConfig.for_model(name, vocab_size=len(words), initializer_range=0.2, **ids, **size)
        stock = transformers.AutoModelForSeq2SeqLM if name == "bart" else transformers.AutoModelForCausalLM
        torch.manual_seed(0)
        folders[name] = tmp_path_factory.mktemp(name)
        stock.from_config(config).save_pretrained(folders[name])
        words.save_pretrained(folders[name])
    return folders


@pytest.fixture(params=DECODERS)
def decoder_folder(request, decoder_folders):
    return decoder_folders[request.param]


@pytest.fixture
def start_for(hub_folders, decoder_folders):
    """A tiny model in place of the one that a recipe would download."""
    bart, gpt2 = decoder_folders["bart"], decoder_folders["gpt2"]
    return {"diffusionbert": hub_folders["roberta"], "diffusion-nat": bart, "ld4lg": bart, "latentops": gpt2}.get


NUMBERS = dict(
    zip(["one", "two", "three", "four", "five", "six"], ["eins", "zwei", "drei", "vier", "fünf", "sechs"], strict=True)
)


def number_pairs(count, seed=0):
    """Runs of English numbers, and the same in German."""
    rng = random.Random(seed)
    runs = [rng.choices(list(NUMBERS), k=rng.randint(2, 7)) for _ in range(count)]
    return [{"source": " ".join(run), "target": " ".join(map(NUMBERS.get, run))} for run in runs]


def reviews(count, seed=0):
    rng, words = random.Random(seed), {"Happy": ["good", "great", "lovely"], "Sad": ["bad", "awful", "cold"]}
    things = ["soup", "tea", "cake", "room"]
    return [
        {
            "text": f"the {rng.choice(things)} was {'very ' * rng.randrange(3)}{rng.choice(words[label])}.",
            "label": label,
        }
        for label in rng.choices(list(words), k=count)
    ]


@pytest.fixture(scope="session")
def made():
    """Generators of data, for the tests' own files."""
    return SimpleNamespace(pairs=number_pairs, reviews=reviews)


@pytest.fixture(scope="session")
def pair_folder(tmp_path_factory):
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}
    shares = {"stages.0.share": 0.15, "stages.1.share": 0.25, "stages.2.share": 0.6, "stages.2.checking": 0.3}
    unmask.train(
        number_pairs(3000), out := tmp_path_factory.mktemp("pairs"), steps=500, set=size | shares, device="cpu"
    )
    return out


@pytest.fixture(scope="session")
def translator(pair_folder):
    return unmask.load(pair_folder, "cpu")


@pytest.fixture(scope="session")
def label_folder(tmp_path_factory):
    size = TINY | {"networks.denoiser.layers": 2, "stages.0.share": 0.2}
    unmask.train(reviews(2000), out := tmp_path_factory.mktemp("labels"), steps=400, set=size, device="cpu")
    return out


@pytest.fixture(scope="session")
def reviewer(label_folder):
    return unmask.load(label_folder, "cpu")


@pytest.fixture
def jsonl(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def serving():
    """Start a live server on a free port of loopback, and return its address."""
    from unmask.server.app import create_app
    from unmask.server.listening import address_of, listen, server_for

    started = []

    def start(model, name="stories", **options):
        listener, server = listen("127.0.0.1", 0), server_for(create_app(model, name, **options))
        started.append((server, threading.Thread(target=server.run, args=([listener],))))
        address = address_of(listener)
        started[-1][1].start()
        return address

    yield start
    for server, thread in started:
        server.should_exit = True
        thread.join()
