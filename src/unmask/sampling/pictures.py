"""Sampling glyphs (Li et al. 2023): denoise a page, perhaps enlarge it, and have a reader turn it into tokens."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.diffusion.pages import Enlarging, reader_states
from unmask.diffusion.spaces import Pictures, ReadOut
from unmask.networks.base import VectorNetwork
from unmask.sampling.gaussian import GaussianSampler, Run
from unmask.sampling.options import Sampling
from unmask.sampling.solvers import fresh_noise, levels, solve

ENLARGING = Sampling(solver="ddim", steps=4)


@dataclass(kw_only=True)
class PictureSampler(GaussianSampler):
    reader: VectorNetwork
    reading: GaussianProcess
    """The reader's, whose space has the full resolution."""
    enlarging: Enlarging | None = None
    film: list[Tensor] | None = None
    """If given, it receives each pass's page."""
    reads_out_cheaply = False

    def estimate(self, run: Run, hidden: Tensor, noisy: Tensor, level: Level) -> Tensor:
        clean = super().estimate(run, hidden, noisy, level)
        self._record(self.process, clean)
        return clean

    def reading_of(
        self, run: Run, hidden: Tensor, noisy: Tensor, level: Level, clean: Tensor, is_last: bool
    ) -> tuple[Tensor, ReadOut]:
        canvas = run.estimator.canvas
        with self.precision():
            if self.enlarging:
                clean = self._enlarged(self.enlarging, run, clean) if is_last else self.enlarging.coarse.enlarged(clean)
            if is_last:
                self._record(self.reading, clean)
            reader = Estimator(self.reader, self.reading, canvas, self.reading.space.table())
            return reader_states(reader, clean).float(), reader.keys

    def _enlarged(self, enlarging: Enlarging, run: Run, coarse: Tensor) -> Tensor:
        canvas, process = run.estimator.canvas, enlarging.process
        estimate = partial(enlarging.estimate, canvas, coarse)
        noise = fresh_noise(run.rngs, run.counts, process.space.width, 1, self.send)
        level_at = levels(process, canvas.free, self.device)
        *_, fine = solve(lambda noisy, level, _: estimate(noisy, level), level_at, noise, ENLARGING)
        return fine

    def _record(self, process: GaussianProcess, lines: Tensor) -> None:
        if self.film is not None and isinstance(process.space, Pictures):
            self.film.append(lines.unflatten(1, process.space.shape).cpu())
