"""Tells when a descent has reached its optimum, and when it has none to reach."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from linfold.core.solvers.directions import Step
from linfold.core.solvers.measuring import Gauge
from linfold.core.types import Floats

LOSS_ROUNDING = 1e-11
RAPID = 16
"""Old curvature is trusted to tell the error while each step cuts the decrement this many times."""
ROUNDING_STEP = 1e-4
"""Once the decrement has vanished, steps that will not shrink are rounding below this, and separation above."""


class Ending(Enum):
    CONVERGED = auto()
    SEPARATED = auto()
    STALLED = auto()


@dataclass
class Stopping:
    """Judges each step in the light of those that it was shown before."""

    tolerance: float
    is_newton: bool
    runaway: Ending
    """What steps that never shrink mean."""
    null_loss: float
    rows: float
    anchor: Floats
    """Where the descent was after `anchored_at` passes."""
    anchored_at: int = 0
    previous: Step | None = None
    flat_steps: int = 0
    """How many in a row have promised no decrease, and yet not shrunk."""
    rank: int = 0
    sunk: Step | None = None
    """One that took the Hessian below that rank. Unless the rank returns, its direction was running away."""

    def judge(self, step: Step, gauge: Gauge, passes: int) -> Ending | None:
        previous, self.previous = self.previous or step, step
        vanished = abs(step.decrement) < (1e-6 if self.is_newton else 1e-13) * self.null_loss / self.rows
        if gauge.is_fresh or not self.is_newton:
            self.flat_steps = self.flat_steps + 1 if vanished and step.size > previous.size / 2 else 0
        if self.is_newton and self.runaway is Ending.SEPARATED:
            self._watch_rank(gauge.curvature.rank, previous)
        if self.runaway is Ending.SEPARATED and self.flat_steps > 3 and step.size > ROUNDING_STEP:
            return Ending.SEPARATED
        if step.size < 1e-14 or abs(step.decrement) < 1e-30 * self.null_loss:
            return self._arrival
        if not self.is_newton:
            return self._arrival if self._has_settled(step, passes) else None
        # While an outlier holds all of a column's curvature, steps are tiny, and only the decrement shows what remains.
        is_spent = step.decrement < LOSS_ROUNDING * self.null_loss
        return self._arrival if is_spent and self._is_within_bound(step, previous, gauge) else None

    def at_dead_end(self, step: Step) -> Ending:
        """Where no length of the step lowers the objective."""
        if not step.decrement < LOSS_ROUNDING * self.null_loss:
            return Ending.STALLED
        return self._arrival if step.size < ROUNDING_STEP else self.runaway

    @property
    def _arrival(self) -> Ending:
        return Ending.CONVERGED if self.sunk is None else Ending.SEPARATED

    def _watch_rank(self, rank: int, previous: Step) -> None:
        if rank >= self.rank or (self.sunk is None and previous.size <= ROUNDING_STEP):
            self.rank, self.sunk = rank, None
        else:
            self.sunk = self.sunk or previous

    def _is_within_bound(self, step: Step, previous: Step, gauge: Gauge) -> bool:
        if gauge.share == 1:
            margin = 1 if gauge.is_fresh else 4 if step.decrement < previous.decrement / RAPID else 1000
            return step.size < self.tolerance / margin or (self.flat_steps > 2 and step.size < ROUNDING_STEP)
        # The sampled rows' own Hessian is a lower bound on the true one, which bounds the error.
        allowed = self.tolerance * gauge.share
        return step.size < allowed and bool(
            np.all(gauge.curvature.inverse_diagonal * step.decrement < (allowed * step.yardstick) ** 2)
        )

    def _has_settled(self, step: Step, passes: int) -> bool:
        """No bound is at hand. Convergence is linear, so what remains is less than a long stretch moved."""
        if passes - self.anchored_at < max(3, passes // 8):
            return False
        moved, self.anchor, self.anchored_at = step.distance_from(self.anchor), step.target, passes
        return moved < self.tolerance / 2
