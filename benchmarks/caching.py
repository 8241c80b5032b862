"""What the cache between whole passes costs: nats for each real token, when tokens are revealed one at a time.

Each text has a gap of masks, of which the next few are revealed. `Blind` reveals them together, with no further pass.
"""

import argparse
from pathlib import Path

import torch
from common import describe_machine, header, own_entropies, row
from sampling import LENGTH, PROMPT

import unmask
from unmask.data.canvas import canvas_of
from unmask.evaluation.judge import DEFAULT_JUDGE, Judge
from unmask.model import DEFAULT_MODEL
from unmask.sampling.refreshing import Refresher
from unmask.sampling.sampler import REFRESH


@torch.no_grad()
def nats(model: unmask.Model, texts: list[str], gap: int, refresh: int) -> dict[str, torch.Tensor]:
    sampler, specials, generator = model.sampler, model.parts.tokenizer.specials, torch.Generator().manual_seed(0)
    rows = [[specials.start, *ids, specials.end] for ids in model.parts.tokenizer.encode_batch(texts)]
    real = canvas_of(rows, rows, specials.pad).to(model.device)
    tokens, upcoming = real.tokens.clone(), []
    for index, own in enumerate(rows):
        order = (len(own) - gap) // 2 + torch.randperm(gap, generator=generator)
        masks = order[: int(torch.randint(refresh, gap + 1, (), generator=generator))]
        tokens[index, masks] = specials.mask
        upcoming.append(masks[:refresh])
    everyone, places = torch.arange(len(rows), device=model.device), torch.stack(upcoming).to(model.device)
    cache, flat = Refresher(sampler, tokens, real.present, refresh), places + tokens.shape[1] * everyone[:, None]

    def cost(hidden: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        return -sampler.log_probs(hidden).gather(-1, real.tokens.view(-1, 1)[at])[:, 0]

    blind = cost(sampler.hidden(tokens, real.present, flat.flatten()), flat.flatten()).view_as(flat).mean(-1)
    exact, cached = [], []
    for at in flat.T:
        exact.append(cost(sampler.hidden(tokens, real.present, at), at))
        cached.append(cost(cache.predict(everyone, at), at))
        tokens.view(-1)[at] = real.tokens.view(-1)[at]
    return {"exact": torch.stack(exact).mean(0), "cached": torch.stack(cached).mean(0), "blind": blind}


def with_error(values: torch.Tensor) -> str:
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def in_samples(model: unmask.Model, count: int, refresh: int) -> None:
    judge = Judge(DEFAULT_JUDGE, model.device)
    header("Refresh", "GPT-2's nats per token", "Entropy within a text")
    for period in (refresh, 1):
        texts = [PROMPT + own.text for own in model.generate(PROMPT, n=count, length=LENGTH, refresh=period, seed=0)]
        judged = torch.tensor([judge.read([text]).perplexity for text in texts]).log()
        row(period, with_error(judged), with_error(torch.tensor(own_entropies(judge, texts))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="held-out text, one per line")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("-n", type=int, default=32)
    parser.add_argument("--gaps", nargs="+", type=int, default=[10, 32])
    parser.add_argument("--refresh", type=int, default=REFRESH)
    parser.add_argument("--samples", type=int, help="Also judge this many free samples, with the cache and without.")
    arguments = parser.parse_args()
    describe_machine()
    model, lines = unmask.load(arguments.model), arguments.texts.read_text("utf-8").splitlines()
    texts = [line for line in lines if len(line.split()) > max(arguments.gaps)][: arguments.n]
    header("Gap", "Exact", "Cached, more", "Blind, more")
    for gap in arguments.gaps:
        found = nats(model, texts, gap, arguments.refresh)
        more = [found[name] - found["exact"] for name in ("cached", "blind")]
        row(gap, f"{found['exact'].mean():.3f}", *map(with_error, more))
    if arguments.samples:
        print()
        in_samples(model, arguments.samples, arguments.refresh)


if __name__ == "__main__":
    main()
