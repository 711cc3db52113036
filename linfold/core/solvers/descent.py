"""Minimises one likelihood objective, a pass at a time.

`Descent.run` is a generator: it yields the point where it needs derivatives, and is sent them. So it reads
as if it had the data to itself, while many descents share each pass.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum, auto
from math import inf, log
from typing import NamedTuple

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.losses.logistic import Logistic
from linfold.core.recipe import Recipe
from linfold.core.solvers.curvature import Curvature, curvature_cost, is_complete
from linfold.core.solvers.directions import Steering
from linfold.core.solvers.objective import Objective
from linfold.core.summaries.derivatives import Design, Want
from linfold.core.types import Floats

SUFFICIENT_DECREASE = 1e-4
LOSS_ROUNDING = 1e-11
RAPID = 16
"""Old curvature is trusted to tell the error while each step cuts the decrement this many times."""
DEAR = 16
"""Curvature that costs this many gradient passes, as a softmax's does, is measured as seldom as can be."""
ROUGH_CONDITION = 1e4
ROUNDING_STEP = 1e-4
"""Once the decrement has vanished, steps that will not shrink are rounding below this, and separation above."""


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
    curvature: Curvature | None


class _Step(NamedTuple):
    """The full step from a point."""

    direction: Floats
    target: Floats
    decrement: float
    """The decrease that the step's slope promises: gᵀH⁻¹g."""
    yardstick: Floats
    size: float
    """The largest move, in yardsticks."""


class Descent:
    """Newton's method, which measures new curvature only when that is the quicker way to the optimum.

    Where the whole Hessian is out of reach, the same loop is L-BFGS or gradient descent, preconditioned by
    the part that the design keeps. A `rehearsal` runs on a sample: it stops within the sample's own noise,
    and leaves fresh curvature for the next stage.
    """

    curvature: Curvature

    def __init__(
        self, design: Design, objective: Objective, recipe: Recipe, rows: float, start: Start, rehearsal: bool
    ) -> None:
        self.design, self.objective, self.recipe, self.start = design, objective, recipe, start
        self.rows, self.rehearsal = rows, rehearsal
        self.steering = Steering(objective, design.loss.outputs, remembers=recipe.solver != "gd")
        self.is_newton = is_complete(design, self.steering.has_l1) and design.loss.has_exact_curvature
        self.cost = 0 if recipe.solver == "newton" else curvature_cost(design)
        self.theta = self.earlier = self.measured_at = self.anchor = start.theta
        self.loss = self.null_loss = inf
        self.values: list[float] = []
        self.ending = Ending.STALLED
        self.share = 1.0
        self.lost_rank = False
        self.steps: list[_Step] = []
        """The last two, and the first by the present curvature."""
        self.age = self.anchored_at = self.flat_steps = 0

    def run(self) -> Generator[Probe, Reading, None]:
        here = yield from self._begin()
        while here is not None and np.isfinite(here.value):
            self.earlier, self.theta, self.loss = self.theta, here.theta, here.loss
            step = self._step_from(here)
            self.steps = [self.steps[0] if self.age else step, self.steps[-1] if self.steps else step, step]
            if ending := self._ending(here, step):
                self.ending = ending
                self.theta = step.target if ending is Ending.CONVERGED else here.theta
                return
            there = yield from self._search(here, step, self._should_measure(here, step))
            if there is None and step.decrement < LOSS_ROUNDING * self.null_loss:
                self.ending = Ending.CONVERGED if step.size < ROUNDING_STEP else self._runaway
            elif there is not None:
                self.age += 1
                self.lost_rank = self._has_lower_rank(there)
                self.steering.learn(there.theta - here.theta, there.gradient - here.gradient)
                self._adopt(there)
            here = there

    def handover(self, share: float) -> Start:
        """Where the next stage starts, of whose rows this rehearsal had a `share`."""
        if self.ending is not Ending.CONVERGED:
            return Start(self.start.null, self.start.null)
        return Start(self.theta, self.start.null, self.null_loss, self.curvature.measured, share)

    def _begin(self) -> Generator[Probe, Reading, _Point | None]:
        """The first point. A start from a sample may only affect speed, so it must prove itself."""
        start, free = self.start, self.objective.free.sum()
        inherited = None if start.grams is None else Curvature(self.design, self.objective, start.grams)
        if inherited is not None and (inherited.rank < free or (self.is_newton and self.cost <= 1)):
            inherited = None  # the sample missed a column, or the real curvature comes almost free
        if start.theta is not start.null:
            here = yield from self._read(start.theta, Want.NONE if inherited else Want.EXACT)
            self.null_loss = start.null_loss or here.loss
            # A sample's optimum misses by about one row's loss per coefficient, for each row that it stands for.
            noise = free * self._row_loss / start.share
            if here.loss < self.null_loss + 10 * noise and np.isfinite(here.value):
                if inherited and self.is_newton and self._decrement(here, inherited) > 20 * noise:
                    here = yield from self._read(start.theta, Want.EXACT)
                curvature = here.curvature or inherited
                if curvature and not (self._can_saturate and self._decrement(here, curvature) > 10 * self.null_loss):
                    self.curvature, self.share = curvature, start.share
                    self._adopt(here)
                    return here
        here = yield from self._read(start.null, Want.EXACT)
        self.theta, self.null_loss = here.theta, here.loss
        self._adopt(here)
        return here

    def _read(self, theta: Floats, want: Want) -> Generator[Probe, Reading, _Point]:
        loss, gradient, grams = yield Probe(theta, want)
        value = loss + self.objective.penalty(theta) if np.isfinite(gradient).all() else inf
        self.values.append(value)
        curvature = None
        if grams is not None and np.isfinite(value):
            curvature = Curvature(self.design, self.objective, grams)
        return _Point(theta, loss, value, (gradient + self.objective.l2 * theta) * self.objective.free, curvature)

    def _adopt(self, point: _Point) -> None:
        if point.curvature is not None:
            self.curvature, self.share, self.measured_at, self.age = point.curvature, 1.0, point.theta, 0
            if self.is_newton:
                self.steering.pairs.clear()

    def _step_from(self, here: _Point) -> _Step:
        direction = self.steering.direction(here.theta, here.gradient, self.curvature)
        target = self.steering.advance(here.theta, direction, self.curvature)
        yardstick = self.objective.yardstick(target)
        size = float((np.abs(direction) / yardstick).max())
        return _Step(direction, target, -self._slope(here, target), yardstick, size)

    def _search(self, here: _Point, step: _Step, measure: bool) -> Generator[Probe, Reading, _Point | None]:
        """Backtrack along the step until the objective falls enough."""
        length = 1.0
        if isinstance(self.design.loss, Logistic) and here.theta is self.start.null and self.curvature.is_complete:
            # From the null model, Newton's step is LDA's answer times 1 − R², and R² is the mean decrement.
            length = 1.0 if self.steering.has_l1 else 1 / max(1 - step.decrement / self.objective.columns.weight, 0.2)
        while length > 1e-12:
            theta = self.steering.advance(here.theta, length * step.direction, self.curvature)
            there = yield from self._read(theta, self._precision(self.curvature) if measure else Want.NONE)
            slope, change = self._slope(here, theta), there.value - here.value
            if abs(change) < LOSS_ROUNDING * abs(here.value) + 1e-14 * self.null_loss:
                # The difference is rounding, but the gradients at the two ends still tell it.
                change = slope + float((there.gradient - here.gradient) @ (theta - here.theta)) / 2
            if change <= SUFFICIENT_DECREASE * min(slope, 0) and not self._is_stranded(there, step):
                return there
            # An overshoot lands where the loss is nearly straight, so the tangents at the two ends meet near the least.
            far_slope = there.gradient @ (theta - here.theta)
            meeting = (change - far_slope) / (slope - far_slope) if slope < 0 < far_slope and change < inf else 0.2
            length *= float(np.clip(meeting, 0.02, 0.5))
            measure |= self.is_newton and self.cost < DEAR
        return None

    def _is_stranded(self, there: _Point, step: _Step) -> bool:
        """A gain elsewhere can hide that a rare level was thrown to where the loss is straight, with no way back."""
        if there.curvature is None or not self._can_saturate or step.decrement < self._row_loss:
            return False
        return self._has_lower_rank(there) or self._decrement(there, there.curvature) > 10 * self.null_loss

    def _has_lower_rank(self, there: _Point) -> bool:
        return self.is_newton and there.curvature is not None and there.curvature.rank < self.curvature.rank

    def _ending(self, here: _Point, step: _Step) -> Ending | None:
        previous, tolerance, fresh = self.steps[1], self.recipe.tolerance, here.curvature is not None
        if self.rehearsal:
            return Ending.CONVERGED if fresh and step.decrement < self._sampling_noise(here) else None
        vanished = abs(step.decrement) < (1e-6 if self.is_newton else 1e-13) * self._row_loss
        if fresh or not self.is_newton:
            self.flat_steps = self.flat_steps + 1 if vanished and step.size > previous.size / 2 else 0
        if self.flat_steps > 2 and step.size > ROUNDING_STEP and self._runaway is Ending.SEPARATED:
            return Ending.SEPARATED
        if self.lost_rank and previous.size > ROUNDING_STEP and self._runaway is Ending.SEPARATED:
            return Ending.SEPARATED  # the direction sank below the rank's tolerance before its decrement vanished
        if step.size < 1e-14 or abs(step.decrement) < 1e-30 * self.null_loss:
            return Ending.CONVERGED

        if not self.is_newton:
            # No bound is at hand. Convergence is linear, so what remains is less than a long stretch moved.
            if len(self.values) - self.anchored_at < max(3, len(self.values) // 8):
                return None
            converged = (np.abs(step.target - self.anchor) / step.yardstick).max() < tolerance / 2
            self.anchor, self.anchored_at = step.target, len(self.values)
        elif self.share == 1:
            margin = 1 if fresh else 4 if step.decrement < previous.decrement / RAPID else 1000
            converged = step.size < tolerance / margin or (self.flat_steps > 2 and step.size < ROUNDING_STEP)
        else:
            # The sampled rows' own Hessian is a lower bound on the true one, which bounds the error.
            converged = step.size < tolerance * self.share and np.all(
                self.curvature.inverse_diagonal * step.decrement < (tolerance * self.share * step.yardstick) ** 2
            )
        return Ending.CONVERGED if converged else None

    def _should_measure(self, here: _Point, step: _Step) -> bool:
        """Whether to ask for curvature at the end of this step."""
        if self.recipe.solver == "gd":
            return False
        if self.rehearsal and step.decrement < RAPID * self._sampling_noise(here):
            return self.cost < DEAR or step.decrement < self._sampling_noise(here)
        drift = float((np.abs(step.target - self.measured_at) / step.yardstick).max())
        if not self.is_newton:
            return drift > 0.3
        if self.flat_steps or drift > (0.2 if self.cost < DEAR else 0.5):
            return True
        # Old curvature converges linearly: at first about as fast as it is off, later at the rate seen so far.
        rate = max(drift, 1e-9)
        if self.age:
            rate = (abs(step.decrement) / max(self.steps[0].decrement, 1e-300) + 1e-300) ** (0.5 / self.age)
        needed = log(self.recipe.tolerance * self.share / 4 / max(step.size, 1e-300))
        passes_left = needed / log(rate) if rate < 1 else inf
        return self.age >= self.cost // DEAR and passes_left > (2 + self.cost if self.cost else 1)

    def _precision(self, known: Curvature | None) -> Want:
        spread = self.objective.spread
        worthwhile = self.cost > 0.5 and 1e-6 < spread.min() <= spread.max() < 1e9
        return Want.ROUGH if worthwhile and known is not None and known.condition < ROUGH_CONDITION else Want.EXACT

    def _slope(self, here: _Point, theta: Floats) -> float:
        l1_change = self.objective.l1 @ (np.abs(theta) - np.abs(here.theta)) if self.steering.has_l1 else 0
        return float(here.gradient @ (theta - here.theta) + l1_change)

    def _decrement(self, point: _Point, curvature: Curvature) -> float:
        slope = self.steering.steepest(point.theta, point.gradient)
        return float(slope @ curvature.solve(slope))

    def _sampling_noise(self, here: _Point) -> float:
        """The decrement at which a sample's optimum is as near as it is to the full data's."""
        return float(self.objective.free.sum() * here.loss / self.rows)

    @property
    def _row_loss(self) -> float:
        return self.null_loss / self.rows

    @property
    def _can_saturate(self) -> bool:
        return self.design.loss.can_separate and not self.steering.has_l1

    @property
    def _runaway(self) -> Ending:
        """What steps that never shrink mean."""
        return Ending.SEPARATED if self._can_saturate and not self.objective.is_penalised else Ending.STALLED
