"""Descents on ever larger samples, which give those on all the rows a start and a Hessian."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from linfold.core.data.problems import Problems
from linfold.core.optimize.descent import Descent, Start
from linfold.core.optimize.directions import Step
from linfold.core.optimize.first_pass import Stage
from linfold.core.optimize.iteration import RAPID, Ending, Point, Progress
from linfold.core.optimize.lockstep import run_in_lockstep
from linfold.core.optimize.objective import Objective
from linfold.core.recipe import Recipe
from linfold.core.summaries.derivatives import HessianStructure

MOST_PASSES = 50


def rehearse(
    stages: Sequence[Stage],
    structure: HessianStructure,
    recipe: Recipe,
    problems: Problems,
    objectives: Sequence[Objective],
    starts: list[Start],
) -> list[Start]:
    """Where each problem starts on the last of the stages."""
    for stage, later in pairwise(stages):
        sizes = np.maximum(problems.sizes(stage.rows), 1)
        rehearsals = [
            _Rehearsal(Progress(structure, _with_weak_prior(objective, size), size, start.theta), recipe, start)
            for objective, size, start in zip(objectives, sizes, starts, strict=True)
        ]
        run_in_lockstep(stage.rows, stage.reweigh(problems), [own.run() for own in rehearsals], MOST_PASSES)
        shares = np.where(problems.weights > 0, stage.rates / np.where(later.rates > 0, later.rates, 1), 1)
        starts = list(map(_Rehearsal.handover, rehearsals, shares.min(axis=(1, 2))))
    return starts


class _Rehearsal(Descent):
    """Stops within the sample's own noise, and leaves fresh curvature for the next stage."""

    def handover(self, share: float) -> Start:
        """Where the next stage starts, of whose rows this one had a `share`."""
        progress = self.progress
        if progress.ending is not Ending.CONVERGED:
            return Start(self.start.null, self.start.null)
        return Start(progress.theta, self.start.null, progress.null_loss, self.gauge.curvature.measured, share)

    def _ending(self, here: Point, step: Step) -> Ending | None:
        return Ending.CONVERGED if self.gauge.is_fresh and step.decrement < self._noise else None

    def _should_measure(self, step: Step) -> bool:
        if step.decrement < RAPID * self._noise:
            return not self.measuring.is_dear or step.decrement < self._noise
        return super()._should_measure(step)

    @property
    def _noise(self) -> float:
        """The decrement at which a sample's optimum is as near as it is to the full data's."""
        return float(self.objective.free.sum() * self.progress.loss / self.progress.rows)


def _with_weak_prior(objective: Objective, rows: float) -> Objective:
    """A sample may be separable where the data is not. A fraction of a row's worth of ridge keeps it finite."""
    prior = 0.25 * objective.columns.weight / rows * objective.spread**2
    prior[:: 1 + len(objective.columns.mean)] = 0
    return replace(objective, l2=objective.l2 + prior)
