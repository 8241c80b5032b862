"""The one thread that runs the model. Jobs that wait together and have the same settings become one call."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.sampling.results import TRACED_RESULTS
from unmask.sampling.watching import Onlooker, View
from unmask.server.jobs import Job

log = logging.getLogger(__name__)

# Clients that were just answered tend to ask again, so a batch waits for them, up to this share of the last one's time.
GATHER_SHARE, GATHER_SECONDS = 0.3, 0.05


class QueueFull(Exception):
    pass


class _NobodyWaits(Exception):
    pass


class _Audience(Onlooker):
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.reads_tokens = jobs, any(job.streams_frames for job in jobs)
        self.owners = [(job, index) for job in jobs for index in range(len(job.inputs))]
        self.is_followed = any(job.follows_passes for job in jobs)

    def see(self, view: View) -> None:
        rows = defaultdict(list)
        for number, row in enumerate(view.rows if self.is_followed else ()):
            job, index = self.owners[row.owner[0]]
            rows[job].append((number, index))
        for job, own in rows.items():
            if job.follows_passes and not job.is_over:
                job.see(view, own)
        if all(job.is_over for job in self.jobs):
            raise _NobodyWaits


class Batcher:
    def __init__(self, model: Model, capacity: int, on_batch: Callable[[int], None]) -> None:
        self.model, self.capacity, self.on_batch = model, capacity, on_batch
        self.waiting: list[Job] = []
        self.running: Sequence[Job] = ()
        self._changed, self._is_closed = threading.Condition(), False
        self._crowd, self._gather_until = 0, 0.0
        self._thread = threading.Thread(target=self._work, name="unmask model", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for job in [*self.waiting, *self.running]:
                job.is_over = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        with self._changed:
            if len(self.waiting) >= self.capacity:
                raise QueueFull
            self.waiting.append(job)
            if len(self.waiting) == 1 or len(self.waiting) >= self._crowd:
                self._changed.notify()

    def abandon(self, job: Job) -> None:
        with self._changed:
            job.is_over = True
            if job in self.waiting:
                self.waiting.remove(job)

    def _work(self) -> None:
        while (batch := self._next()) is not None:
            started = time.monotonic()
            self._run(batch)
            now = time.monotonic()
            self._gather_until = now + min(GATHER_SECONDS, GATHER_SHARE * (now - started))

    def _next(self) -> list[Job] | None:
        with self._changed:
            self.running = ()
            self._changed.wait_for(lambda: self.waiting or self._is_closed)
            self._changed.wait_for(lambda: len(self.waiting) >= self._crowd, self._gather_until - time.monotonic())
            batch, size = list[Job](), 0
            for job in self.waiting:
                if not batch or (self._can_share(batch[0], job) and size + job.size <= TRACED_RESULTS):
                    batch.append(job)
                    size += job.size
            self.waiting, self.running = [job for job in self.waiting if job not in batch], batch
            return None if self._is_closed else batch

    def _can_share(self, first: Job, job: Job) -> bool:
        """In bf16, the shape of a batch changes its rounding enough to change a draw, so there a seed goes alone."""
        is_steady = self.model.sampler.is_exact or (first.seed is None and job.seed is None)
        return job.kind == first.kind and is_steady and "keep" not in job.options

    def _run(self, jobs: Sequence[Job]) -> None:
        if not (jobs := [job for job in jobs if not job.is_over]):
            return
        self.on_batch(len(jobs))
        inputs, seeds = [one for job in jobs for one in job.inputs], [seed for job in jobs for seed in job.seeds]
        try:
            call = getattr(self.model, jobs[0].verb)
            results = iter(call(inputs, seeds=seeds, watch=_Audience(jobs), **jobs[0].options))
            self._crowd, first = len(self.running) + len(self.waiting), 0
            for job in jobs:
                job_results = [
                    replace(result, index=result.index - first).traced(result.trace)
                    for result in islice(results, job.size)
                ]
                job.end(job.build_choices(job_results))
                first += len(job.inputs)
        except _NobodyWaits:
            pass
        except Exception as error:
            if len(jobs) > 1:  # one job's fault must not be another's
                self._run(jobs[: len(jobs) // 2])
                self._run(jobs[len(jobs) // 2 :])
                return
            if not isinstance(error, UnmaskError):
                log.exception("A request failed.")
            jobs[0].end(error.with_traceback(None))
