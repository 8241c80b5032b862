"""What each process runs for test_teams.py: the jobs in a file, one after another."""

import json
import signal
import sys
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from torch.optim.optimizer import register_optimizer_step_pre_hook

import unmask
from unmask.networks import hardware
from unmask.training import loop, spreading
from unmask.training.report import Observer


class Stopper(Observer):
    def __init__(self, stop):
        self.step, self.signal = stop or (None, None)

    def stepped(self, state):
        if state.step == self.step:
            signal.raise_signal(self.signal)


def record(job):
    """Train, and return the gradients of each step, and the statistics that the last stage ended with."""
    gradients, statistics, run = [], {}, loop._StageRun.run

    def note(optimizer, *_):
        own = [weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        gradients.append(torch.cat([spreading.whole(one).flatten() for one in own]))

    def noting(stage, interrupt):
        run(stage, interrupt)
        statistics.update(stage.objective.statistics(), step=torch.tensor(stage.state.step))

    loop._StageRun.run = noting
    options = {name: value for name, value in job.items() if name not in ("stop", "environment")}
    try:
        with register_optimizer_step_pre_hook(note), patch_environment(**job.get("environment", {})):
            unmask.train(**options, device="cpu", observer=Stopper(job.get("stop")))
    except KeyboardInterrupt:
        pass
    finally:
        loop._StageRun.run = run
    return gradients, statistics


if __name__ == "__main__":
    hardware.has_bf16, loop.CHECKPOINT_SECONDS, loop.OVERHEAD_RATIO = lambda device: False, 0, 0
    for job in json.loads(Path(sys.argv[1]).read_text()):
        torch.save(record(job), f"{job['out']}.{torch.distributed.get_rank()}.pt")
