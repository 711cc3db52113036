"""Keeps a descent's coordinates centred on the rows that still have curvature.

Rows with a huge value, such as a code for "missing", drag a column's mean far from the others. Once they are
predicted for certain, the centred column looks constant in the rest, and would be taken as aliased.
"""

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.solvers.objective import Objective
from linfold.core.summaries.derivatives import Design
from linfold.core.types import Floats

LEAST_SPREAD = 1e-8
"""A column's weighted variance, as a share of its mean square about the centre."""


def centring_error(design: Design, objective: Objective, grams: Grams) -> Floats | None:
    """The weighted mean of each centred dense column, where it swamps the spread. None if it nowhere does."""
    if not (design.head and objective.free[0]):
        return None
    dense = slice(1, 1 + len(design.centre))
    first, diagonal = grams.columns[:, :, 0].sum(axis=0), grams.columns.diagonal(axis1=1, axis2=2).sum(axis=0)
    if not 0 < first[0] < np.inf:
        return None
    is_off = objective.free[dense] & ((first[dense] / np.sqrt(first[0])) ** 2 > (1 - LEAST_SPREAD) * diagonal[dense])
    return first[dense] / first[0] * is_off if is_off.any() else None


def alike_errors(errors: dict[int, Floats]) -> list[list[int]]:
    """Groups of the problems whose errors agree to three digits or so, which can share a new centre."""
    groups: dict[str, list[int]] = {}
    for problem, error in errors.items():
        groups.setdefault(" ".join(f"{value:z.2e}" for value in error), []).append(problem)
    return list(groups.values())
