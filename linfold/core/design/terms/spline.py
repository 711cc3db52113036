"""A piecewise-linear function of one number, whose steps or changes of slope are penalised."""

from collections.abc import Hashable, Sequence
from typing import Literal, Self

import numpy as np
from scipy.linalg import eigh

from linfold.core.design.frame import Frame
from linfold.core.design.symbolic import SymbolicEntries, SymbolicRow, as_node, band, greatest, least, take
from linfold.core.design.terms.term import BasisTerm, Entries, TrainingColumns
from linfold.core.jit import kernel
from linfold.core.types import Floats, Ints

MOST_KNOTS = 64


class Spline(BasisTerm):
    """A linear B-spline: each coefficient is the function's value at a knot, and it is flat beyond the ends."""

    kind: Literal["spline"] = "spline"
    of: str
    knots: tuple[float, ...] = ()
    direction: Literal[-1, 0, 1] = 0
    """1 if it may only rise, and −1 if it may only fall."""

    @property
    def name(self) -> str:
        return f"s({self.of})"

    @property
    def key(self) -> Hashable:
        return self.kind, self.of

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.of,)

    @property
    def slot_names(self) -> Sequence[str]:
        return [f"{self.name} at {knot:.9g}" for knot in self.knots]

    @property
    def width(self) -> int:
        return len(self.knots)

    @property
    def is_smooth(self) -> bool:
        return True

    @property
    def quantile_inputs(self) -> tuple[str, ...]:
        return (self.of,)

    def learn(self, training: TrainingColumns, most: int = MOST_KNOTS) -> Self:
        """Half the knots follow the rows, and half the distinct values, which reach further into a long tail."""
        values, weights = training.distributions[self.of]
        if len(values) > most:
            shares = np.linspace(0, 1, most // 2 + 1)
            # The allowance keeps the order of summing weights from moving a knot.
            by_rows = np.searchsorted(np.cumsum(weights), (shares[1:-1] - 1e-9) * weights.sum())
            if np.abs(by_rows / len(values) - shares[1:-1]).max() < shares[1] / 2:  # few repeats, so the halves agree
                by_rows, shares = by_rows[:0], np.linspace(0, 1, most)
            values = values[np.union1d(by_rows, np.rint(shares * (len(values) - 1)).astype(int))]
        return self.changed(knots=values.tolist() or [0.0])

    def entries(self, frame: Frame) -> Entries:
        if len(self.knots) == 1:
            return Entries(np.zeros((1, len(frame)), np.int32), np.ones((1, len(frame))))
        slots, weights = np.zeros((2, len(frame)), np.int32), np.empty((2, len(frame)))
        _interpolate(np.ascontiguousarray(frame.number(self.of)), np.array(self.knots), slots, weights)
        return Entries(slots, weights)

    def symbolic(self, row: SymbolicRow) -> SymbolicEntries:
        if len(self.knots) == 1:
            return SymbolicEntries.dense(as_node(1))
        value, knots = row.number(self.of), np.array(self.knots)
        below = band(value, self.knots[1:-1])
        share = least(greatest((value - take(below, knots[:-1])) / take(below, np.diff(knots)), 0), 1)
        return SymbolicEntries(below, {0: 1 - share, 1: share})

    def rating_axes(self) -> list[list[tuple[str | float, int]]]:
        return [[(knot, slot) for slot, knot in enumerate(self.knots)]]

    def penalty_bases(self, means: Floats) -> list[Floats | None]:
        """The penalty is the sum of the squared steps from knot to knot. Each function has a mean of zero."""
        shares, size = means / means.sum(), len(self.knots)
        if self.direction:
            steps = self.direction * np.tri(size, size - 1, -1)
            return [steps - shares @ steps]
        # Demmler and Reinsch's basis, in which the data's information is nearly diagonal too.
        differences = np.diff(np.eye(size), axis=0)
        roughness, functions = eigh(differences.T @ differences, np.diag(shares + 1e-6 / size))
        return [functions[:, 1:] / np.sqrt(roughness[1:])]

    def curvature_basis(self, means: Floats) -> Floats:
        """The same functions, where a ridge is the integral of the squared second derivative. It needs three knots.

        The straight line, which that leaves free, is penalised as the gentlest curve is.
        """
        shares, knots = means / means.sum(), np.array(self.knots)
        places, roots = (knots - knots[0]) / np.ptp(knots), np.sqrt(shares + 1e-6 / len(knots))
        hinges = np.maximum(places[:, None] - places[1:-1], 0) * np.sqrt((places[2:] - places[:-2]) / 2)
        line = places - shares @ places
        line /= np.linalg.norm(roots * line)
        hinges -= shares @ hinges + np.outer(line, (shares * line) @ hinges)
        _, sizes, rotation = np.linalg.svd(roots[:, None] * hinges, full_matrices=False)
        return np.column_stack([sizes[0] * line, hinges @ rotation.T])


@kernel
def _interpolate(values: Floats, knots: Floats, slots: Ints, weights: Floats) -> None:
    """The two knots round each value, and their weights. The search has no branch for random values to mispredict."""
    below, size = slots[0], len(knots) - 1
    while size > 1:
        half = size // 2
        for row in range(len(values)):
            below[row] += half * (knots[np.uint32(below[row] + half)] <= values[row])
        size -= half
    for row in range(len(values)):
        low, high = knots[np.uint32(below[row])], knots[np.uint32(below[row] + 1)]
        share = min(max((values[row] - low) / (high - low), 0.0), 1.0)
        slots[1, row], weights[0, row], weights[1, row] = below[row] + 1, 1 - share, share
