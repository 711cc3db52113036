"""Minimises one likelihood objective, a pass at a time.

`Descent.run` is a generator: it yields the point where it needs derivatives, and is sent them. So it reads
as if it had the data to itself, while many descents share each pass.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.recipe import Recipe
from linfold.core.solvers.curvature import Curvature, is_complete
from linfold.core.solvers.directions import Steering
from linfold.core.solvers.objective import Objective
from linfold.core.summaries.derivatives import Design, Want
from linfold.core.types import Floats

SUFFICIENT_DECREASE = 1e-4
LOSS_ROUNDING = 1e-11
RAPID = 16
"""A step by old curvature is worth its pass if it cuts the decrement this many times."""
ROUGH_CONDITION = 1e4
VANISHING = 1e-6
"""A decrement this small beside one row's loss, with a step that will not shrink, is separation."""


class Probe(NamedTuple):
    theta: Floats
    want: Want


class Reading(NamedTuple):
    """The summed loss and its derivatives, without the penalty."""

    loss: float
    gradient: Floats
    grams: Grams | None


class Ending(Enum):
    CONVERGED = auto()
    SEPARATED = auto()
    STALLED = auto()


@dataclass(frozen=True, eq=False)
class Start:
    theta: Floats
    null: Floats
    """The null model, to fall back on."""
    null_loss: float | None = None
    grams: Grams | None = None
    """Curvature near `theta`, estimated from a `share` of the rows."""
    share: float = 1.0


class _Point(NamedTuple):
    theta: Floats
    loss: float
    value: float
    gradient: Floats
    """Of the smooth part: the loss and the L2 penalty."""


class Descent:
    """Newton's method that keeps its curvature for as long as steps by it converge rapidly.

    Where the whole Hessian is out of reach, the same loop is L-BFGS or gradient descent, preconditioned by
    the part that the design keeps. A `rehearsal` runs on a sample: it stops within the sample's own noise,
    and leaves fresh curvature for the next stage.
    """

    def __init__(
        self, design: Design, objective: Objective, recipe: Recipe, rows: float, start: Start, rehearsal: bool
    ) -> None:
        self.design, self.objective, self.recipe, self.start = design, objective, recipe, start
        self.rows, self.rehearsal = rows, rehearsal
        self.steering = Steering(objective, design.loss.outputs, remembers=recipe.solver != "gd")
        self.is_newton = is_complete(design, self.steering.has_l1) and design.loss.has_exact_curvature
        self.theta = self.earlier = start.theta
        self.step = np.zeros_like(start.theta)
        self.loss = self.null_loss = np.inf
        self.values: list[float] = []
        self.ending = Ending.STALLED
        self.curvature: Curvature | None = None
        self.grams: Grams | None = None
        self.share, self.measured_at, self.precision = 1.0, start.theta, Want.NONE

        cost = curvature_cost(design)
        eager = recipe.solver == "newton" or cost < 1
        self.patience = max(cost / 8, 1) if self.is_newton else np.inf
        self.drift = 1e-3 if eager and design.head else 0.1 if cost < 16 and self.is_newton else 0.3
        if start.grams is not None and not (eager and self.is_newton):
            inherited = Curvature(design, objective, start.grams)
            if inherited.rank == objective.free.sum():  # else the sample missed a column
                self.curvature, self.share = inherited, start.share

    def run(self) -> Generator[Probe, Reading, None]:
        here = yield from self._begin()
        previous_decrement = previous_size = np.inf
        slow = flat = full_rank = 0
        anchor, anchored_at = here.theta, 0
        while np.isfinite(here.value):
            assert self.curvature is not None
            self.earlier, self.theta, self.loss = self.theta, here.theta, here.loss
            self.step = self.steering.direction(here.theta, here.gradient, self.curvature)
            target = self.steering.advance(here.theta, self.step, self.curvature)
            yardstick = self.objective.yardstick(target)
            size = float(np.max(np.abs(self.step) / yardstick))
            decrement = -self._predicted_change(here, target)
            fresh = self.measured_at is here.theta and self.share == 1
            rapid = decrement < previous_decrement / RAPID
            slow = 0 if fresh else slow + (not rapid)

            if self.rehearsal:
                settled = decrement < self._sampling_noise(here)
                converged = settled and fresh
            elif self.is_newton:
                settled = False
                converged = self._is_within_tolerance(size, decrement, yardstick, fresh, rapid)
                if fresh and self.precision is Want.EXACT:
                    vanished = decrement < VANISHING * self.null_loss / self.rows
                    flat = flat + 1 if vanished and size > previous_size / 2 else 0
                    full_rank = max(full_rank, self.curvature.rank)
                    if self._may_separate and (self.curvature.rank < full_rank or (flat > 1 and size > 1e-4)):
                        self.ending = Ending.SEPARATED
                        return
                    converged |= flat > 1 and size <= 1e-4  # rounding allows no better
            else:
                # No bound is at hand. Convergence is linear, so what remains is less than a long stretch moved.
                settled = converged = False
                if len(self.values) - anchored_at >= max(3, len(self.values) // 8):
                    converged = np.max(np.abs(target - anchor) / yardstick) < self.recipe.tolerance / 2
                    anchor, anchored_at = target, len(self.values)
            if converged or abs(decrement) <= 1e-28 * self.null_loss or size < 1e-14:
                self.theta, self.ending = target, Ending.CONVERGED
                return

            drifted = np.max(np.abs(target - self.measured_at) / yardstick) > self.drift
            nearly = self.rehearsal and decrement < RAPID * self._sampling_noise(here)
            renew = settled or nearly or drifted or flat > 0 or slow >= self.patience
            there = yield from self._search(here, renew and self.recipe.solver != "gd")
            if there is None:
                if decrement < LOSS_ROUNDING * self.null_loss and size < 1e-4:
                    self.ending = Ending.CONVERGED
                return
            if self.is_newton and self.measured_at is there.theta:
                self.steering.pairs.clear()
            else:
                self.steering.learn(there.theta - here.theta, there.gradient - here.gradient)
            here, previous_decrement, previous_size = there, decrement, size

    @property
    def _may_separate(self) -> bool:
        return self.design.loss.can_separate and not self.objective.is_penalised

    def _begin(self) -> Generator[Probe, Reading, _Point]:
        """The first point. A start from a sample may only affect speed, so it must first prove itself."""
        start = self.start
        here, grams = yield from self._read(start.theta, Want.NONE if self.curvature else Want.EXACT)
        self.null_loss = here.loss if start.null_loss is None else start.null_loss
        noise = self.objective.free.sum() * self.null_loss / self.rows / self.share
        if start.theta is not start.null and not here.loss < self.null_loss + 10 * noise:
            here, grams = yield from self._read(start.null, Want.EXACT)
            self.null_loss = here.loss
        elif self.curvature is not None and self.is_newton:
            slope = self.steering.steepest(here.theta, here.gradient)
            if slope @ self.curvature.solve(slope) > 20 * noise:
                here, grams = yield from self._read(here.theta, Want.EXACT)
        self._adopt(grams, here)
        return here

    def _read(self, theta: Floats, want: Want) -> Generator[Probe, Reading, tuple[_Point, Grams | None]]:
        loss, gradient, grams = yield Probe(theta, want)
        self.precision = want or self.precision
        value = loss + self.objective.penalty(theta) if np.isfinite(gradient).all() else np.inf
        self.values.append(value)
        return _Point(theta, loss, value, (gradient + self.objective.l2 * theta) * self.objective.free), grams

    def _adopt(self, grams: Grams | None, point: _Point) -> None:
        if grams is not None and np.isfinite(point.value):
            self.curvature, self.grams = Curvature(self.design, self.objective, grams), grams
            self.share, self.measured_at = 1.0, point.theta

    def _search(self, here: _Point, renew: bool) -> Generator[Probe, Reading, _Point | None]:
        """Backtrack along the step until the objective falls enough."""
        assert self.curvature is not None
        length = 1.0
        while length > 1e-12:
            theta = self.steering.advance(here.theta, length * self.step, self.curvature)
            there, grams = yield from self._read(theta, self._precision_needed() if renew else Want.NONE)
            predicted, change = self._predicted_change(here, theta), there.value - here.value
            if abs(change) < LOSS_ROUNDING * abs(here.value) + 1e-14 * self.null_loss:
                # The difference is rounding, but the gradients at the two ends still tell it.
                change = predicted + (there.gradient - here.gradient) @ (theta - here.theta) / 2
            if change <= SUFFICIENT_DECREASE * min(predicted, 0):
                self._adopt(grams, there)
                return there
            length *= np.clip(predicted / (2 * (predicted - change)), 0.1, 0.5) if predicted < 0 < change else 0.3
            renew = renew or self.patience <= 1
        return None

    def _predicted_change(self, here: _Point, theta: Floats) -> float:
        l1_change = self.objective.l1 @ (np.abs(theta) - np.abs(here.theta)) if self.steering.has_l1 else 0
        return float(here.gradient @ (theta - here.theta) + l1_change)

    def _precision_needed(self) -> Want:
        assert self.curvature is not None
        spread = self.objective.spread
        worthwhile = len(self.design.layout.dense) >= 16 and 1e-6 < spread.min() <= spread.max() < 1e9
        rough = worthwhile and self.recipe.solver == "auto" and self.curvature.condition < ROUGH_CONDITION
        return Want.ROUGH if rough else Want.EXACT

    def _sampling_noise(self, here: _Point) -> float:
        """The decrement at which a sample's optimum is as near as it is to the full data's."""
        return float(self.objective.free.sum() * here.loss / self.rows)

    def _is_within_tolerance(self, size: float, decrement: float, yardstick: Floats, fresh: bool, rapid: bool) -> bool:
        assert self.curvature is not None
        tolerance = self.recipe.tolerance
        if self.share == 1:
            return size < (tolerance if fresh else tolerance / 4 if rapid else tolerance / 1000)
        # The sampled rows' own Hessian is a lower bound on the true one, which bounds the error.
        return size < tolerance * self.share and bool(
            np.all(np.sqrt(self.curvature.inverse_diagonal * max(decrement, 0)) < tolerance * self.share * yardstick)
        )


def curvature_cost(design: Design) -> float:
    """Roughly what curvature adds to a pass, in gradient passes."""
    dense, outputs = min(1 + len(design.layout.dense), design.head), design.loss.outputs
    if design.head < design.width and design.head and design.loss.outputs == 1:
        return 0.0  # the Hessian of a column of many levels is its counts; no sample would do instead
    coded = len(design.layout.categorical) + np.sqrt(design.layout.sparse)
    return float(
        design.grams * (dense**2 / 2 + 4 * coded * (dense + coded)) / (outputs * (4 * dense + 16 * coded + 200))
    )
