"""Advances many iterative solvers together, so that one pass over the rows serves them all.

A solver is a generator: it yields the point where it needs derivatives, and is sent them. So it reads as if it had
the data to itself.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.tile import Grams
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.derivatives import Derivatives, Differentiator, HessianPrecision, HessianStructure
from linfold.core.types import Floats, Mask

SUFFICIENT_DECREASE = 1e-4
LOSS_ROUNDING = 1e-11
SATURATION = 1e-6
"""A row whose curvature per unit of weight is below this is predicted perfectly."""
RAPID = 16
"""A step that cuts the decrement this many times shows that the curvature can be trusted to tell the error."""


class Query(NamedTuple):
    structure: HessianStructure
    theta: Floats
    precision: HessianPrecision


class Evaluation(NamedTuple):
    """The summed loss and its derivatives, without the penalty."""

    loss: float
    gradient: Floats
    grams: Grams | None


type Passes[T] = Generator[Query, Evaluation, T]


class Point(NamedTuple):
    theta: Floats
    loss: float
    value: float
    """With the penalty. Infinite wherever anything is not finite."""
    gradient: Floats
    """Of the smooth part: the loss and the L2 penalty."""
    grams: Grams | None


class Status(Enum):
    CONVERGED = auto()
    UNFINISHED = auto()
    """The passes ran out."""
    STALLED = auto()
    SEPARATED = auto()
    INFEASIBLE = auto()
    """No point was found at which every mean is in range."""
    IMPRECISE = auto()
    """The predictor is the difference of terms so large that float64 cannot hold it."""


@dataclass(eq=False)
class Progress:
    """Where the fit of one objective stands. It is kept up to date, since the passes may run out at any time."""

    structure: HessianStructure
    objective: Objective
    rows: float
    theta: Floats
    loss: float = inf
    null_loss: float = inf
    values: list[float] = field(default_factory=list)
    """The objective at each pass."""
    status: Status = Status.UNFINISHED
    aliases: Floats | None = None
    """(coefficients, directions) in raw units, along which no predictor changes."""
    separated: Mask | None = None
    """The coefficients that only perfectly predicted rows determine."""
    without_events: Mask | None = None
    """The levels whose rows were left out, since all their targets are at one end of the range."""
    imprecise: Mask | None = None
    """The coefficients that rounding leaves uncertain."""
    is_at_edge: bool = False
    """Some row's mean is at the end of its range."""

    def evaluate(self, structure: HessianStructure, theta: Floats, precision: HessianPrecision) -> Passes[Point]:
        objective = self.objective
        loss, gradient, grams = yield Query(structure, theta, precision)
        is_finite = np.isfinite(loss + gradient.sum() + (0 if grams is None else grams.diagonal.sum()))
        value = loss + objective.penalty(theta) if is_finite else inf
        self.values.append(value)
        gradient = (gradient + objective.l2 * theta) * objective.free
        return Point(theta, loss, value, gradient, grams if is_finite else None)


def backtracking_factor(objective: Objective, here: Point, there: Point, rounding: float) -> float:
    """1 if the objective fell enough on the way, and otherwise what to shorten the step by."""
    if there.value == inf:
        return 0.3
    move = there.theta - here.theta
    slope, change = objective.slope(here.theta, here.gradient, there.theta), there.value - here.value
    if abs(change) < LOSS_ROUNDING * abs(here.value) + rounding:
        # The difference is rounding, but the gradients at the two ends still tell it.
        change = slope + float((there.gradient - here.gradient) @ move) / 2
    if change <= SUFFICIENT_DECREASE * min(slope, 0):
        return 1.0
    # An overshoot lands where the loss is nearly linear, so the tangents at the two ends meet near the least.
    far_slope = there.gradient @ move
    return float(np.clip((change - far_slope) / (slope - far_slope), 0.02, 0.5)) if slope < 0 < far_slope else 0.2


def run_in_lockstep(
    rows: Rows,
    problems: Problems,
    solvers: Sequence[Passes[None]],
    most_passes: int,
    after_pass: Callable[[], None] = lambda: None,
) -> None:
    """One that has ended drops out of later passes."""
    queries = {index: next(solver) for index, solver in enumerate(solvers)}
    for _ in range(most_passes):
        if not queries:
            return
        active = list(queries)
        for index, evaluation in zip(
            active, differentiate(rows, problems[active], list(queries.values())), strict=True
        ):
            try:
                queries[index] = solvers[index].send(evaluation)
            except StopIteration:
                del queries[index]
        after_pass()


def differentiate(rows: Rows, problems: Problems, queries: Sequence[Query]) -> list[Evaluation]:
    """One pass, with a query for each problem. Those with one Hessian structure share their products too."""
    groups: dict[HessianStructure, list[int]] = {}
    for index, query in enumerate(queries):
        groups.setdefault(query.structure, []).append(index)
    precisions, differentiators = np.array([query.precision for query in queries]), []
    for structure, group in groups.items():
        thetas = np.array([queries[index].theta for index in group])
        differentiators.append(Differentiator(structure, problems[group]).at(thetas, precisions[group]))
    purpose = "hessian" if precisions.any() else "gradient"
    summary = rows.holding(problems.used).fold(partial(_summarize, differentiators), purpose)
    evaluations: dict[int, Evaluation] = {}
    for (structure, group), derivatives in zip(groups.items(), summary.values(), strict=True):
        evaluations |= zip(group, _evaluations(structure, derivatives, precisions[group].tolist()), strict=True)
    return [evaluations[index] for index in range(len(queries))]


def _summarize(differentiators: list[Callable[[Block], Derivatives]], block: Block) -> Keyed[int, Derivatives]:
    return Keyed(enumerate(differentiator(block) for differentiator in differentiators))


def _evaluations(
    structure: HessianStructure, derivatives: Derivatives, precisions: list[HessianPrecision]
) -> Iterator[Evaluation]:
    taken = 0
    for precision, loss, gradient in zip(precisions, derivatives.loss, derivatives.gradient, strict=True):
        grams = None
        if precision != HessianPrecision.NONE:
            grams, taken = derivatives.hessian[taken : taken + structure.grams], taken + structure.grams
        yield Evaluation(float(loss), gradient.ravel(), grams)
