"""Minimises a quadratic plus an L1 penalty: the lasso itself, and the step of a proximal Newton method."""

import numpy as np

from linfold.core.jit import kernel
from linfold.core.linalg.factor import Factor
from linfold.core.types import Floats, Ints, Mask

ROUNDS = 200
MOST_GROWTH = 100
"""Of a round's sweeps. Where rounding keeps the signs from settling, more would only take for ever."""
KKT_SLACK = 1e-10


def minimize_with_l1(
    hessian: Floats, gradient: Floats, l1: Floats, free: Mask, start: Floats, tolerance: float = 0.0
) -> Floats:
    """The θ that minimises gᵀd + dᵀHd/2 + Σ l1 |θ|, where d = θ − start. Zeros are exact.

    Coordinate descent finds the signs, and a linear solve on them ends what it would only approach.
    With a `tolerance`, descent that settles that closely is taken as it is.
    """
    theta, gradient = start.copy(), gradient.copy()
    free = free & (hessian.diagonal() > 0)
    sweeps = first_sweeps = max(len(theta) // 8, 10) * (8 if tolerance else 1)
    for _ in range(ROUNDS):
        if _descend(hessian, gradient, l1, np.flatnonzero(free), theta, sweeps, tolerance) and tolerance:
            break
        if _solve_on_signs(hessian, gradient, l1, free, theta):
            if (np.abs(gradient) <= l1 * (1 + KKT_SLACK))[free & (theta == 0) & (l1 > 0)].all():
                break
        else:
            sweeps = min(sweeps + sweeps // 4, MOST_GROWTH * first_sweeps)
    return theta


def _solve_on_signs(hessian: Floats, gradient: Floats, l1: Floats, free: Mask, theta: Floats) -> bool:
    """Move towards the minimum with the present signs, dropping coefficients that reach zero on the way.

    Updates `theta` and `gradient`, and says whether it got there.
    """
    for _ in range(8):
        factor = Factor.of_gram(hessian, free & ((theta != 0) | (l1 == 0)))
        pull = l1 * np.sign(theta)
        step, reach = -factor.solve(gradient + pull), 1.0
        if factor.rank < len(factor.order):
            # Along aliased columns the quadratic is flat, so only the penalty decides.
            flat = factor.null_space()
            slope = flat.T @ pull
            if (np.abs(slope) > KKT_SLACK * (np.abs(flat).T @ l1)).any():
                step, reach = -flat @ slope, np.inf
        crossing = np.flatnonzero((theta * step < 0) & (l1 > 0))
        lengths = -theta[crossing] / step[crossing]
        length = min(lengths.min(initial=np.inf), reach)
        theta += length * step
        theta[crossing[lengths <= length]] = 0
        gradient += length * (hessian @ step)
        if length == reach:
            return True
    return False


@kernel
def _descend(
    hessian: Floats, gradient: Floats, l1: Floats, free: Ints, theta: Floats, sweeps: int, tolerance: float
) -> bool:
    for _ in range(sweeps):
        largest_change = largest = 0.0
        for j in free:
            curvature = hessian[j, j]
            pull = curvature * theta[j] - gradient[j]
            moved = np.sign(pull) * max(abs(pull) - l1[j], 0.0) / curvature
            change = moved - theta[j]
            if change != 0:
                theta[j] = moved
                for k in range(len(gradient)):
                    gradient[k] += change * hessian[j, k]
            largest_change = max(largest_change, change * change * curvature)
            largest = max(largest, moved * moved * curvature)
        if largest_change <= tolerance * tolerance * largest:
            return True
    return False
