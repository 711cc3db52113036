"""Finishes an L1 fit that is too wide for a Hessian, by Newton's method on the few columns that matter.

First-order steps crawl where columns are correlated. But most coefficients of such a fit are zero, so the rest are
solved exactly, and the gradient of all columns then shows which others must join them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import SparseColumns
from linfold.core.optimize.curvature import WIDEST_HESSIAN, choose_structure, is_complete
from linfold.core.optimize.iteration import Ending, Passes, Progress
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.derivatives import HessianStructure, Want
from linfold.core.types import Floats, Ints

FEWEST_JOINING = 32
KKT_SLACK = 1e-7


def solve_on_working_sets(progress: Progress, null: Floats, solve: Callable[[Progress], Passes[None]]) -> Passes[None]:
    """Leaves `progress` as it was if the columns that matter outgrow a Hessian."""
    structure, objective = progress.structure, progress.objective
    most = WIDEST_HESSIAN // objective.outputs - 1

    def by_column(values: Floats) -> Floats:
        return np.abs(values).reshape(objective.outputs, -1)[:, 1:].max(axis=0)  # type: ignore[no-any-return]

    # The descent's point suggests the columns, but its many stray coefficients would make a slow start.
    size, theta = by_column(progress.theta * objective.spread), null
    slots = np.argsort(-size)[: min(np.count_nonzero(size), most // 2)]
    if np.count_nonzero(size) > 2 * most:
        return
    while True:
        slots.sort()
        places = (np.r_[0, 1 + slots] + structure.width * np.arange(objective.outputs)[:, None]).ravel()
        narrow = _narrow_design(structure, slots)
        if not is_complete(narrow, has_l1=True):
            return
        part = replace(progress, structure=narrow, objective=_narrow(objective, slots, places), theta=theta[places])
        yield from solve(part)
        if part.ending is not Ending.CONVERGED:
            return
        theta = np.zeros(len(theta))
        theta[places] = narrow.centred(part.structure.raw(part.theta))
        here = yield from progress.evaluate(structure, theta, Want.NONE)
        pull, support = by_column(here.gradient / objective.l1), np.flatnonzero(by_column(theta))
        pull[slots] = 0
        if not len(violators := np.flatnonzero(pull > 1 + KKT_SLACK)):
            progress.theta, progress.loss, progress.ending = theta, here.loss, Ending.CONVERGED
            return
        if not (room := min(max(len(support) // 2, FEWEST_JOINING), most - len(support))):
            return
        slots = np.r_[support, violators[np.argsort(-pull[violators])[:room]]]


def _narrow_design(structure: HessianStructure, slots: Ints) -> HessianStructure:
    """Levels join the sparse part."""
    design, dense = structure.design, slots[slots < len(structure.design.dense)]
    terms = *number_terms(design.dense[slot] for slot in dense), SparseColumns(count=len(slots) - len(dense))
    narrow = DesignInfo(terms, targets=design.targets, classes=design.classes)
    return replace(
        choose_structure(narrow, structure.loss, structure.centre[slots], has_l1=True), taken_from=(design, slots)
    )


def _narrow(objective: Objective, slots: Ints, places: Ints) -> Objective:
    columns = ColumnStats(objective.columns.weight, objective.columns.mean[slots], objective.columns.variance[slots])
    l1, l2, spread = (own[places] for own in (objective.l1, objective.l2, objective.spread))
    return Objective(columns, objective.free[places], l1, l2, spread, objective.outputs)
