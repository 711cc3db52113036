"""Keeps a descent's coordinates centred on the rows that still have curvature.

Rows with a huge value, such as a code for "missing", drag a column's mean far from the others. Once they are
predicted for certain, the centred column looks constant in the rest, and would be taken as aliased.
"""

import numpy as np

from linfold.core.linalg.tile import Grams
from linfold.core.optimize.objective import Objective
from linfold.core.summaries.derivatives import HessianStructure
from linfold.core.types import Floats

LEAST_SPREAD = 1e-8
"""A column's weighted variance, as a share of its mean square about the centre."""


def centring_error(structure: HessianStructure, objective: Objective, grams: Grams) -> Floats | None:
    """The weighted mean of each centred column, where it swamps a dense one's spread. None if it nowhere does."""
    if not (structure.head and objective.free[0]):
        return None
    dense = slice(1, 1 + len(structure.design.dense))
    first, diagonal = grams.columns[:, :, 0].sum(axis=0), grams.columns.diagonal(axis1=1, axis2=2).sum(axis=0)
    if not 0 < first[0] < np.inf:
        return None
    is_off = objective.free[dense] & ((first[dense] / np.sqrt(first[0])) ** 2 > (1 - LEAST_SPREAD) * diagonal[dense])
    error = np.pad(first[dense] / first[0] * is_off, (0, structure.design.width - len(is_off)))
    return error if is_off.any() else None
