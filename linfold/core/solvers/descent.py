"""Minimises one likelihood objective, a pass at a time.

`Descent.run` is a generator: it yields the point where it needs derivatives, and is sent them. So it reads
as if it had the data to itself, while many descents share each pass.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.losses.logistic import Logistic
from linfold.core.recipe import Recipe
from linfold.core.solvers.centring import centring_error
from linfold.core.solvers.curvature import Curvature, is_complete
from linfold.core.solvers.directions import Steering, Step
from linfold.core.solvers.measuring import Gauge, Measuring
from linfold.core.solvers.objective import Objective
from linfold.core.solvers.stopping import LOSS_ROUNDING, ROUNDING_STEP, Ending, Stopping
from linfold.core.summaries.derivatives import Design, Want
from linfold.core.types import Floats

SUFFICIENT_DECREASE = 1e-4
SOUND_CONDITION = 1e9
BOLDNESS = 3
"""A search starts at no more than this many times the last length, since outliers make step after step overshoot."""
STRIDE = 8
"""Steps that gain nothing mean separation, or an outlier that hides the other rows. Longer ones show which."""


class Probe(NamedTuple):
    theta: Floats
    want: Want


class Answer(NamedTuple):
    """The summed loss and its derivatives, without the penalty."""

    loss: float
    gradient: Floats
    grams: Grams | None


@dataclass(frozen=True, eq=False)
class Start:
    theta: Floats
    null: Floats
    """The null model, to fall back on. A cold start has this very array as `theta`."""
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
    curvature: Curvature | None


class Descent:
    """Newton's method, which measures new curvature only when that is the quicker way to the optimum.

    Where the whole Hessian is out of reach, the same loop is L-BFGS or gradient descent, preconditioned by
    the part that the design keeps.
    """

    gauge: Gauge
    """Like `stopping`, set by `run` at the first point whose objective is finite."""
    stopping: Stopping

    def __init__(self, design: Design, objective: Objective, recipe: Recipe, rows: float, start: Start) -> None:
        self.design, self.objective, self.recipe, self.rows, self.start = design, objective, recipe, rows, start
        self.steering = Steering(objective, design.loss.outputs, remembers=recipe.solver != "gd")
        self.is_newton = is_complete(design, objective.has_l1) and design.loss.has_exact_curvature
        self.can_saturate = design.loss.can_separate and not objective.has_l1
        self.measuring = Measuring(design, objective, recipe, self.is_newton)
        self.theta = start.theta
        self.loss = self.null_loss = inf
        self.length = 1.0
        self.values: list[float] = []
        """The objective at each pass."""
        self.ending = Ending.STALLED
        self.began_sound = False
        """Its first Hessian told all the terms apart with digits to spare."""
        self.off_centre: Floats | None = None
        """How far the centre must move, if that is why it stalled."""

    def run(self) -> Generator[Probe, Answer, None]:
        here = (yield from self._begin_warm()) or (yield from self._begin_at_null())
        self.began_sound = self.is_newton and isfinite(here.value) and self.gauge.curvature.condition < SOUND_CONDITION
        runaway = Ending.SEPARATED if self.can_saturate and not self.objective.is_penalised else Ending.STALLED
        self.stopping = Stopping(
            self.recipe.tolerance, self.is_newton, runaway, self.null_loss, self.rows, self.start.theta
        )
        while isfinite(here.value):
            self.theta, self.loss = here.theta, here.loss
            step = self.steering.step(here.theta, here.gradient, self.gauge.curvature)
            self.gauge.decrements.append(step.decrement)
            if ending := self._ending(step):
                self.ending, self.theta = ending, step.target if ending is Ending.CONVERGED else here.theta
                return
            there = yield from self._search(here, step, self.recipe.solver != "gd" and self._should_measure(step))
            if there is None:
                self.ending = self.stopping.at_dead_end(step)
                return
            self._learn(here, there)
            here = there

    def moved_to(self, design: Design) -> Descent:
        """A descent that goes on from where this one ended, about another centre."""
        start = Start(design.centred(self.design.raw(self.theta)), self.start.null, self.null_loss)
        moved = Descent(design, self.objective, self.recipe, self.rows, start)
        moved.values += self.values
        return moved

    def _ending(self, step: Step) -> Ending | None:
        if self.gauge.is_fresh:
            self.off_centre = centring_error(self.design, self.objective, self.gauge.curvature.measured)
        if self.off_centre is not None:
            return Ending.STALLED
        return self.stopping.judge(step, self.gauge, len(self.values))

    def _should_measure(self, step: Step) -> bool:
        is_doubtful = self.is_newton and self.stopping.flat_steps > 0
        return is_doubtful or self.measuring.is_due(step, self.gauge)

    def _begin_warm(self) -> Generator[Probe, Answer, _Point | None]:
        """A start from a sample or an earlier fit may only affect speed, so it must prove itself."""
        start, free = self.start, self.objective.free.sum()
        if start.theta is start.null:
            return None
        inherited = None if start.grams is None else Curvature(self.design, self.objective, start.grams)
        if inherited is not None and (inherited.rank < free or (self.is_newton and self.measuring.cost <= 1)):
            inherited = None  # the sample missed a column, or the real curvature comes almost free
        here = yield from self._read(start.theta, Want.NONE if inherited else Want.EXACT)
        self.null_loss = start.null_loss or here.loss
        # A sample's optimum misses by about one row's loss per coefficient, for each row that it stands for.
        noise = free * self.null_loss / self.rows / start.share
        if not (here.loss < self.null_loss + 10 * noise and isfinite(here.value)):
            return None
        if inherited and self.is_newton and self._decrement(here, inherited) > 20 * noise:
            here = yield from self._read(start.theta, Want.EXACT)
        curvature = here.curvature or inherited
        if curvature is None or self._is_saturated(here, curvature):
            return None
        is_fresh = here.curvature is not None
        self.gauge = Gauge(curvature, here.theta, 1.0 if is_fresh else start.share, is_fresh)
        return here

    def _begin_at_null(self) -> Generator[Probe, Answer, _Point]:
        here = yield from self._read(self.start.null, Want.EXACT)
        self.theta, self.null_loss = here.theta, here.loss
        if here.curvature is not None:
            self.gauge = Gauge(here.curvature, here.theta)
        return here

    def _read(self, theta: Floats, want: Want) -> Generator[Probe, Answer, _Point]:
        loss, gradient, grams = yield Probe(theta, want)
        value = loss + self.objective.penalty(theta) if np.isfinite(gradient).all() else inf
        self.values.append(value)
        curvature = Curvature(self.design, self.objective, grams) if grams is not None and isfinite(value) else None
        return _Point(theta, loss, value, (gradient + self.objective.l2 * theta) * self.objective.free, curvature)

    def _search(self, here: _Point, step: Step, measure: bool) -> Generator[Probe, Answer, _Point | None]:
        """Backtrack along the step until the objective falls enough."""
        curvature, length = self.gauge.curvature, self._first_length(here, step)
        while length > 1e-12:
            theta = self.steering.advance(here.theta, length * step.direction, curvature)
            there = yield from self._read(theta, self.measuring.precision(curvature) if measure else Want.NONE)
            slope, change = self.objective.slope(here.theta, here.gradient, theta), there.value - here.value
            if abs(change) < LOSS_ROUNDING * abs(here.value) + 1e-14 * self.null_loss:
                # The difference is rounding, but the gradients at the two ends still tell it.
                change = slope + float((there.gradient - here.gradient) @ (theta - here.theta)) / 2
            if change <= SUFFICIENT_DECREASE * min(slope, 0) and not self._is_stranded(there, step):
                self.length = length
                return there
            # An overshoot lands where the loss is nearly straight, so the tangents at the two ends meet near the least.
            far_slope = there.gradient @ (theta - here.theta)
            meeting = (change - far_slope) / (slope - far_slope) if slope < 0 < far_slope and change < inf else 0.2
            length *= float(np.clip(meeting, 0.02, 0.5))
            measure |= self.is_newton and not self.measuring.is_dear
        return None

    def _first_length(self, here: _Point, step: Step) -> float:
        is_first = isinstance(self.design.loss, Logistic) and here.theta is self.start.null
        if is_first and self.gauge.curvature.is_complete and not self.objective.has_l1:
            # From the null model, Newton's step is LDA's answer times 1 − R², and R² is the mean decrement.
            return 1 / max(1 - step.decrement / self.objective.columns.weight, 0.2)
        if self.is_newton and self.can_saturate and self.stopping.flat_steps and step.size > ROUNDING_STEP:
            return STRIDE
        is_far = self.is_newton and step.decrement > self.null_loss / self.rows
        return min(BOLDNESS * self.length, 1.0) if is_far else 1.0

    def _learn(self, here: _Point, there: _Point) -> None:
        self.steering.pairs.append((there.theta - here.theta, there.gradient - here.gradient))
        self.gauge.is_fresh = False
        if there.curvature is not None:
            self.gauge = Gauge(there.curvature, there.theta)
            if self.is_newton:
                self.steering.pairs.clear()

    def _is_stranded(self, there: _Point, step: Step) -> bool:
        """A gain elsewhere can hide that a rare level was thrown to where the loss is straight, with no way back."""
        if there.curvature is None or not self.can_saturate or step.decrement < self.null_loss / self.rows:
            return False
        lost_rank = self.is_newton and there.curvature.rank < self.gauge.curvature.rank
        return lost_rank or self._is_saturated(there, there.curvature)

    def _is_saturated(self, point: _Point, curvature: Curvature) -> bool:
        return self.can_saturate and self._decrement(point, curvature) > 10 * self.null_loss

    def _decrement(self, point: _Point, curvature: Curvature) -> float:
        slope = self.objective.steepest(point.theta, point.gradient)
        return float(slope @ curvature.solve(slope))
