"""Minimises a quadratic plus an L1 penalty: the lasso itself, and the step of a proximal Newton method.

Coordinate descent guesses the signs. An active-set method then solves exactly on them, and lets in the coefficients
that violate the Karush-Kuhn-Tucker (KKT) conditions, until none does. A round costs one Cholesky factorisation.
"""

import numpy as np

from linfold.core.jit import kernel
from linfold.core.linalg.factor import EPSILON, Hessian
from linfold.core.types import Floats, Ints, Mask

MOST_ROUNDS = 500
MOST_DAMPED_ROUNDS = 8
"""Refinement that gains as much each time is creeping along a direction whose curvature is lost in rounding."""
REFINEMENTS = 4
KKT_SLACK = 1e-10
FEWEST_ENTERING = 16


def minimize_with_l1(
    hessian: Hessian, gradient: Floats, l1: Floats, free: Mask, start: Floats, tolerance: float = 0.0
) -> tuple[Floats, bool]:
    """The θ that minimises gᵀd + dᵀHd/2 + Σ l1 |θ|, where d = θ − start, and whether it meets the KKT conditions.

    Zeros are exact. A `tolerance` on those conditions lets coordinate descent end the work, which suits only a
    well-conditioned Hessian.
    """
    theta, gradient, norms = start.copy(), gradient.copy(), np.sqrt(hessian.matrix.diagonal())
    free = free & (norms > 0)
    pull = np.max(np.abs(gradient[free]) / norms[free], initial=0)
    if hessian.root is None:
        sweeps = max(len(theta) // 8, 10) * 8 if tolerance else 20
        if _descend(hessian.matrix, gradient, l1, np.flatnonzero(free), theta, sweeps, tolerance) and tolerance:
            return theta, True
    signs, idle_rounds, damped_rounds = np.sign(theta) * (l1 > 0), 0, 0
    for _ in range(MOST_ROUNDS):
        # The size of the fitted values, to which all rounding is proportional.
        scale = float(pull + np.sqrt(abs(theta @ hessian.times(theta))))
        gains = _solve_on_signs(hessian, gradient, l1, free, theta, signs, (1e-11 * scale) ** 2)
        excess = np.abs(gradient) - l1 * (1 + KKT_SLACK) - 8 * EPSILON * scale * norms
        violators = np.flatnonzero(free & (signs == 0) & (l1 > 0) & (excess > 0))
        # Among equivalent columns rounding alone makes violators, and an exact solve with them gains nothing.
        idle_rounds = idle_rounds + 1 if sum(gains) <= EPSILON * scale**2 else 0
        if idle_rounds > 2 or (not len(violators) and gains[-1] <= EPSILON * scale**2):
            return theta, True
        damped_rounds += gains[-1] > max(gains[0] / 2, EPSILON * scale**2)
        if damped_rounds > MOST_DAMPED_ROUNDS:
            break
        worst_first = violators[np.argsort(-excess[violators] / norms[violators])]
        entering = worst_first[: max(np.count_nonzero(signs) // 4, FEWEST_ENTERING)]
        signs[entering] = -np.sign(gradient[entering])
    return theta, False


def _solve_on_signs(
    hessian: Hessian, gradient: Floats, l1: Floats, free: Mask, theta: Floats, signs: Floats, negligible: float
) -> list[float]:
    """Go to the minimum with these signs, updating `theta`, `gradient` and `signs`. Gives each refinement's gain."""
    active = np.flatnonzero(free & ((signs != 0) | (l1 == 0)))
    if not len(active):
        return [0.0]
    upper, size, gains = hessian.cholesky(active), len(active), []
    for _ in range(REFINEMENTS):
        slope, moved = gradient + l1 * signs, np.zeros(len(theta))
        size = _step_within_signs(upper, active, size, slope, signs, theta, moved)
        gradient += hessian.times(moved)
        gains.append(abs(float(slope @ moved)))
        if gains[-1] <= negligible:
            break
    theta[theta * signs < 0] = 0
    return gains


@kernel
def _step_within_signs(
    upper: Floats, active: Ints, size: int, slope: Floats, signs: Floats, theta: Floats, moved: Floats
) -> int:
    """Newton's step in the first `size` of the `active` coefficients, whose Hessian has the Cholesky factor `upper`.

    Each that reaches zero on the way leaves both, and the step is solved again. Returns how many are left.
    """
    right, step = np.empty(size), np.empty(size)
    for i in range(size):
        right[i] = -slope[active[i]]
    for i in range(size):
        right[i] /= upper[i, i]
        solved, row, later = right[i], upper[i, i + 1 : size], right[i + 1 : size]
        for k in range(len(row)):
            later[k] -= solved * row[k]
    while True:
        length, blocking = 1.0, -1
        for i in range(size - 1, -1, -1):
            known, row, later = 0.0, upper[i, i + 1 : size], step[i + 1 : size]
            for k in range(len(row)):
                known += row[k] * later[k]
            step[i] = (right[i] - known) / upper[i, i]
            if step[i] * signs[active[i]] < 0 and abs(theta[active[i]] / step[i]) < length:
                length, blocking = abs(theta[active[i]] / step[i]), i
        for i in range(size):
            theta[active[i]] += length * step[i]
            moved[active[i]] += length * step[i]
            right[i] *= 1 - length
        if blocking < 0:
            return size
        theta[active[blocking]] = signs[active[blocking]] = 0
        size -= 1
        for i in range(blocking, size):
            active[i] = active[i + 1]
        _delete_column(upper, right, size, blocking)


@kernel
def _delete_column(upper: Floats, right: Floats, size: int, column: int) -> None:
    """Givens rotations make `upper` triangular again, now of `size` columns, and turn `right` with it."""
    for i in range(size + 1):
        row = upper[i, max(column, i - 1) : size + 1]
        for k in range(len(row) - 1):
            row[k] = row[k + 1]
    for i in range(column, size):
        above, below = upper[i, i:size], upper[i + 1, i:size]
        radius = np.hypot(above[0], below[0])
        cos, sin = above[0] / radius, below[0] / radius
        for k in range(len(above)):
            above[k], below[k] = cos * above[k] + sin * below[k], cos * below[k] - sin * above[k]
        right[i], right[i + 1] = cos * right[i] + sin * right[i + 1], cos * right[i + 1] - sin * right[i]


@kernel
def _descend(
    hessian: Floats, gradient: Floats, l1: Floats, free: Ints, theta: Floats, sweeps: int, tolerance: float
) -> bool:
    """Coordinate descent. A coordinate moves by its KKT violation over its curvature, which the tolerance bounds."""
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
