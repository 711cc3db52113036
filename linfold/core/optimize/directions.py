"""Which way to step: Newton's way where the curvature is fresh, corrected by recent steps where it is not."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from linfold.core.optimize.curvature import Curvature
from linfold.core.optimize.lasso import minimize_with_l1
from linfold.core.optimize.objective import Objective
from linfold.core.types import Floats, Mask

MEMORY = 12


class Step(NamedTuple):
    """The full step from a point."""

    direction: Floats
    target: Floats
    decrement: float
    """The decrease that the step's slope promises: gᵀH⁻¹g."""
    yardstick: Floats
    size: float
    """The largest move, in yardsticks."""
    is_solved: bool = True
    """False if its target fails the optimality conditions of the quadratic model."""

    @staticmethod
    def to(target: Floats, theta: Floats, gradient: Floats, objective: Objective, direction: Floats) -> Step:
        decrement, yardstick = -objective.slope(theta, gradient, target), objective.yardstick(target)
        return Step(direction, target, decrement, yardstick, float((np.abs(direction) / yardstick).max()))

    def distance_from(self, theta: Floats) -> float:
        """Of its target, in yardsticks."""
        return float((np.abs(self.target - theta) / self.yardstick).max())


def newton_step(theta: Floats, gradient: Floats, curvature: Curvature) -> Step:
    """To the minimum of the quadratic model plus the L1 penalty. The curvature must be complete."""
    objective = curvature.objective
    if not objective.has_l1:
        direction = -curvature.solve(gradient)
        step = Step.to(theta + direction, theta, gradient, objective, direction)
        return step._replace(decrement=-float(gradient @ direction))  # even where θ is too coarse to take it
    target, is_solved = minimize_with_l1(curvature.hessian, gradient, objective.l1, objective.free, theta)
    target = objective.balanced(target)
    return Step.to(target, theta, gradient, objective, target - theta)._replace(is_solved=is_solved)


class Steering:
    """Limited-memory BFGS on top of a curvature. Without memory it is gradient descent, Barzilai–Borwein scaled."""

    def __init__(self, objective: Objective, remembers: bool) -> None:
        self.objective, self.outputs, self.remembers = objective, objective.outputs, remembers
        self.pairs: deque[tuple[Floats, Floats]] = deque(maxlen=MEMORY if remembers else 1)
        """Recent moves, and how each changed the gradient."""

    def step(self, theta: Floats, gradient: Floats, curvature: Curvature, held: Mask) -> Step:
        if self.objective.has_l1 and curvature.is_complete:
            return newton_step(theta, gradient, curvature)
        direction = self._direction(theta, gradient, curvature, held)
        return Step.to(self.advance(theta, direction, curvature), theta, gradient, self.objective, direction)

    def _direction(self, theta: Floats, gradient: Floats, curvature: Curvature, held: Mask) -> Floats:
        free, l1 = self.objective.free, self.objective.l1
        if held.any():
            pairs = [(step * ~held, change * ~held) for step, change in self.pairs]
            return -self._two_loops(gradient * ~held, pairs, curvature) * ~held
        if not self.objective.has_l1:
            return self._level(-self._two_loops(gradient, list(self.pairs), curvature), slice(None))
        # Orthant-wise: a smooth problem in the coefficients that are off zero or pulled off it.
        slope = self.objective.steepest(theta, gradient)
        moving = free & ((theta != 0) | (slope != 0))
        pairs = [(step * moving, change * moving) for step, change in self.pairs]
        direction = -self._two_loops(slope, pairs, curvature) * moving
        direction[(theta == 0) & (l1 > 0) & (direction * slope >= 0)] = 0
        return self._level(direction, slice(1))

    def advance(self, theta: Floats, step: Floats, curvature: Curvature) -> Floats:
        """θ + step, where orthant-wise steps stop at zero."""
        moved = theta + step
        if self.objective.has_l1 and not curvature.is_complete:
            moved[(moved * theta < 0) & (self.objective.l1 > 0)] = 0
        return moved

    def _level(self, direction: Floats, slots: slice) -> Floats:
        """Keep a softmax's coefficients summing to zero over the classes, as they do at the optimum."""
        if self.outputs > 1:
            by_class = direction.reshape(self.outputs, -1)[:, slots]
            by_class -= by_class.mean(axis=0)
        return direction

    def _two_loops(self, gradient: Floats, pairs: list[tuple[Floats, Floats]], curvature: Curvature) -> Floats:
        convex = [(step, change, bend) for step, change in pairs if (bend := step @ change) > 0]
        scale = 1.0
        if convex and not curvature.is_complete:
            _, change, bend = convex[-1]
            scale = float(bend) / max(float(change @ curvature.solve(change)), 1e-300)
        convex = convex if self.remembers else []
        gradient, shares = gradient.copy(), []
        for step, change, bend in reversed(convex):
            shares.append(step @ gradient / bend)
            gradient -= shares[-1] * change
        direction = scale * curvature.solve(gradient)
        for step, change, bend in convex:
            direction += (shares.pop() - change @ direction / bend) * step
        return direction
