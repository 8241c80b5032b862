"""`unmask serve` on loopback: one client, sixteen, and a long mix of good, bad and abandoned requests."""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from common import describe_machine, header, row

import unmask

CLIENTS, ROUNDS, MIXED = 16, 5, 2000
BAD = [{"n": 10**6}, {"max_tokens": 10**9}, {"temperature": -1}, {"prompt": "word " * 5000}, {"prompt": [1]}]


class Client:
    def __init__(self, address: str) -> None:
        self.connection = http.client.HTTPConnection(address, timeout=300)

    def send(self, path: str, body: dict[str, Any]) -> None:
        self.connection.request("POST", f"/v1/{path}", json.dumps(body), {"Content-Type": "application/json"})

    def ask(self, path: str, body: dict[str, Any]) -> int:
        self.send(path, body)
        response = self.connection.getresponse()
        response.read()
        return response.status

    def metric(self, name: str) -> float:
        self.connection.request("GET", "/metrics")
        [value] = re.findall(rf"(?m)^{name} (.*)", self.connection.getresponse().read().decode())
        return float(value)


def timed(action: Any, *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def speeds(model: unmask.Model, address: str, prompt: str) -> None:
    """The ways take turns, and write the same texts."""
    seeds, direct, single, batched, crowd = range(CLIENTS * 6), [], [], [], []

    def client(first: int) -> None:
        own = Client(address)
        assert {own.ask("completions", {"prompt": prompt, "seed": seed}) for seed in seeds[first::CLIENTS]} == {200}

    for _ in range(ROUNDS):
        alone = Client(address)
        for seed in seeds[:CLIENTS]:
            direct.append(timed(model.generate, prompt, seed=seed))
            single.append(timed(alone.ask, "completions", {"prompt": prompt, "seed": seed}))
        starts = seeds[::CLIENTS]
        batched.append(sum(timed(model.generate, [prompt] * CLIENTS, seeds=seeds[i : i + CLIENTS]) for i in starts))
        with ThreadPoolExecutor(CLIENTS) as pool:
            crowd.append(timed(lambda pool=pool: list(pool.map(client, range(CLIENTS)))))
    one, many, library = len(single) / sum(single), len(seeds) / median(crowd), len(seeds) / median(batched)
    header("Direct call, ms", "One client waits longer, ms", "Texts a second: one client", "16 clients", "Library, 16")
    extra = median(served - own for served, own in zip(single, direct, strict=True))
    shares = f"{many:.0f}: {many / one:.1f} times one client, {many / library:.0%} of the library"
    row(f"{1e3 * median(direct):.1f}", f"{1e3 * extra:.1f}", f"{one:.1f}", shares, f"{library:.0f}")


def mixed(model: unmask.Model, address: str, prompt: str) -> None:
    source = {"source": prompt} if model.recipe.task == "pairs" else {}
    quick = {"steps": 4, "candidates": 2, **source}
    good = [
        ("completions", {"prompt": prompt}),
        ("completions", {"prompt": prompt, "stream": True, "stop": "."}),
        ("chat/completions", {"messages": [{"role": "user", "content": prompt}], "stream": True}),
        ("fill", {"text": "the ___ was good", "ban": ["food"], **quick}),
        ("rewrite", {"text": "the food was good", "stream": True, "frames": True, **quick}),
    ]

    def one(number: int) -> int | str:
        rng, client = random.Random(number), Client(address)
        try:
            if number % 20 == 0:
                client.send("completions", {"prompt": prompt, "n": 64, "stream": rng.random() < 0.5})
                time.sleep(rng.random() / 20)
                return "abandoned"
            return client.ask(*(("completions", rng.choice(BAD)) if number % 20 == 10 else rng.choice(good)))
        finally:
            client.connection.close()

    statuses = Counter[int | str]()
    header("Requests", "Outcomes", "Resident, MB")
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, MIXED, MIXED // 4):
            statuses.update(pool.map(one, range(first, first + MIXED // 4)))
            memory = Client(address).metric("process_resident_memory_bytes")
            row(str(statuses.total()), str(dict(statuses)), f"{memory / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", default="the", help="For a model of pairs, a source.")
    parser.add_argument("--mixed", action="store_true", help=f"Also send {MIXED:,} mixed requests.")
    arguments = parser.parse_args()
    describe_machine()
    command = [sys.executable, "-m", "unmask", "serve", "-m", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            model, address = unmask.load(arguments.model), re.findall(r"127[\d.:]+\d", server.stderr.readline())[0]
            speeds(model, address, arguments.prompt)
            if arguments.mixed:
                mixed(model, address, arguments.prompt)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
