"""Starting points for a likelihood fit, from fits to ever larger samples of the rows. They affect only the speed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.engine import Partition
from linfold.core.optimize.batched_newton import BatchedNewton, can_be_batched
from linfold.core.optimize.first_pass import Stage, samples_here
from linfold.core.optimize.hessian import Step
from linfold.core.optimize.lbfgs import QuasiNewton, Start
from linfold.core.optimize.lockstep import RAPID, Point, Progress, Status, run_in_lockstep
from linfold.core.optimize.objective import Objective
from linfold.core.recipe import Recipe
from linfold.core.summaries.derivatives import HessianStructure
from linfold.core.types import Floats

MOST_SAMPLE_PASSES, MOST_SMALL_PASSES = 50, 12
SMALL_HESSIAN = 10_000_000
"""Rows × width², up to which a Hessian takes less time to measure than a safeguarded step takes in Python."""
NEAR = 4
"""A sample's fit ends when its decrement is within so many times that of its sampling error."""
PROBLEMS_PER_TASK = 16
"""At the least, since each task fetches the whole sample."""


@dataclass(frozen=True, eq=False)
class Descents:
    """Problems, and where each starts."""

    structure: HessianStructure
    recipe: Recipe
    problems: Problems
    objectives: list[Objective]
    starts: list[Start]

    def __getitem__(self, some: slice) -> Descents:
        return Descents(self.structure, self.recipe, self.problems[some], self.objectives[some], self.starts[some])

    def warm_starts(self, stages: Sequence[Stage]) -> list[Start]:
        """Where each problem starts on the last of the stages.

        On a cluster, many problems are shared out among the workers, since stepping them is most of the work.
        A few go to one worker for the small samples, and then all the workers share the rows of the largest.
        """
        if len(stages) == 1:
            return self._nearly_solved(stages[0].rows) if self._is_small(stages[0].rows) else self.starts
        if engine.cluster() is None:
            return self._descended(stages).starts
        tasks = min(len(self.problems) // PROBLEMS_PER_TASK, engine.parallelism())
        if tasks > 1:
            return self._shared_out(stages, tasks).starts
        return (self._shared_out(stages[:-1], 1) if len(stages) > 2 else self)._descended(stages[-2:]).starts

    def _is_small(self, rows: Rows) -> bool:
        is_small = self.problems.sizes(rows).max() * self.structure.width**2 <= SMALL_HESSIAN
        return is_small and self.recipe.max_passes is None and self._is_batched

    @property
    def _is_batched(self) -> bool:
        return (
            self.recipe.solver == "auto"
            and not self.structure.design.is_smooth
            and can_be_batched(self.structure, self.objectives)
        )

    def _nearly_solved(self, rows: Rows) -> list[Start]:
        """So near the optimum that one more pass usually proves it."""
        newton = BatchedNewton(self.structure, self.problems, self.objectives, self.starts)
        newton.run(rows, np.full(len(self.starts), 1e-7), MOST_SMALL_PASSES, must_be_rapid=True)
        return [
            replace(end or start, grams=None, values=values)
            for start, end, values in zip(self.starts, newton.ends(), newton.values, strict=True)
        ]

    def _descended(self, stages: Sequence[Stage]) -> Descents:
        descents, weights = self, self.problems.weights
        for stage, later in pairwise(stages):
            ends = descents._sample_optima(stage)
            shares = np.where(weights > 0, stage.rates / np.where(later.rates > 0, later.rates, 1), 1).min(axis=(1, 2))
            starts = [
                replace(end, share=share) if end else Start(start.null, start.null)
                for start, end, share in zip(self.starts, ends, shares, strict=True)
            ]
            descents = replace(self, starts=starts)
        return descents

    def _sample_optima(self, stage: Stage) -> list[Start | None]:
        """Within the sampling error, each with a Hessian for the next stage. None where the fit failed."""
        sizes = np.maximum(self.problems.sizes(stage.rows), 1)
        objectives = list(map(_with_weak_prior, self.objectives, sizes))
        # Each row stands for those that were left out.
        problems = replace(self.problems, weights=self.problems.weights / np.where(stage.rates > 0, stage.rates, 1))
        if self._is_batched:
            newton = BatchedNewton(self.structure, problems, objectives, self.starts)
            newton.run(stage.rows, NEAR * newton.free.sum(axis=1) / sizes, MOST_SAMPLE_PASSES)
            return newton.ends()
        fits = [
            _SampleFit(Progress(self.structure, objective, size, start.theta), self.recipe, start)
            for objective, size, start in zip(objectives, sizes, self.starts, strict=True)
        ]
        run_in_lockstep(stage.rows, problems, [fit.run() for fit in fits], MOST_SAMPLE_PASSES)
        return [fit.end() for fit in fits]

    def _shared_out(self, stages: Sequence[Stage], tasks: int) -> Descents:
        """Each task gets some of the problems, and all of the last sample."""
        rows, rates = stages[-2].rows, [stage.rates for stage in stages]
        sample, blank = Partition.joined(rows.partitions), Rows((), rows.design, rows.counts[None])
        ends = np.linspace(0, len(self.problems), tasks + 1).astype(int)
        shares = [sample.then(partial(self[start:end]._in_task, blank, rates)) for start, end in pairwise(ends)]
        return replace(self, starts=list(chain.from_iterable(engine.each(shares, list, None))))

    def _in_task(self, blank: Rows, rates: list[Floats], blocks: Iterable[Block]) -> list[Start]:
        samples = samples_here(list(blocks), blank, rates[:-1], threads=1)
        with np.errstate(all="ignore"):  # trial points may overflow
            return self._descended([*samples, Stage(blank, rates[-1])]).starts


class _SampleFit(QuasiNewton):
    """Stops within the sampling error, and leaves a fresh Hessian for the next stage."""

    def end(self) -> Start | None:
        progress = self.progress
        if progress.status is not Status.CONVERGED:
            return None
        return Start(progress.theta, self.start.null, progress.null_loss, self.estimate.hessian.measured)

    def _status(self, here: Point, step: Step) -> Status | None:
        return Status.CONVERGED if self.estimate.is_fresh and step.decrement < self._noise else None

    def _should_refresh(self, step: Step) -> bool:
        if step.decrement < RAPID * self._noise:
            return not self.refresh.is_costly or step.decrement < self._noise
        return super()._should_refresh(step)

    @property
    def _noise(self) -> float:
        """The decrement at which a sample's optimum is as near as it is to the full data's."""
        return float(self.objective.free.sum() * self.progress.loss / self.progress.rows)


def _with_weak_prior(objective: Objective, rows: float) -> Objective:
    """A sample may be separable where the data is not. A fraction of a row's worth of ridge keeps it finite."""
    prior = 0.25 * objective.columns.weight / rows * objective.spread**2
    prior[:: 1 + len(objective.columns.mean)] = 0
    return replace(objective, l2=objective.l2 + prior)
