"""Kyng and Sachdeva's approximate Cholesky factorisation of a graph Laplacian, as a preconditioner.

Eliminating a node joins all its neighbours to each other. A random tree with the same expectation takes the place of
that clique, so the graph never gains edges, and yet the factor is good whatever its shape.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array

from linfold.core.jit import kernel
from linfold.core.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class ApproximateCholesky:
    """Of [[D, W], [Wᵀ, E]], where the diagonals D and E hold the sums of W's rows and columns, plus a ridge."""

    places: Ints
    """Of each node in the order of elimination."""
    signs: Floats
    """Changing the sign of one side makes the matrix a Laplacian."""
    factor: tuple[Ints, Ints, Floats, Floats]

    @staticmethod
    def of(weights: coo_array, ridge: Floats) -> ApproximateCholesky:
        size, random = len(ridge), np.random.default_rng(0)
        first, second = weights.row, weights.col + weights.shape[0]
        degrees = np.bincount(first, minlength=size) + np.bincount(second, minlength=size)
        places = np.empty(size, np.int64)
        places[np.argsort(degrees + random.random(size))] = np.arange(size)
        # The ridge is an edge to one more node, which is held at zero.
        grounded = np.flatnonzero(ridge)
        ends = places[np.r_[first, grounded]], np.r_[places[second], np.full(len(grounded), size)]
        edges = np.minimum(*ends), np.maximum(*ends), np.r_[weights.data, ridge[grounded]]
        signs = np.where(np.arange(size) < weights.shape[0], 1.0, -1.0)
        return ApproximateCholesky(places, signs, _eliminate(*edges, size, random.random(1 << 16)))

    def solve(self, right: Floats) -> Floats:
        """For a (nodes, m) matrix."""
        values = np.zeros((right.shape[1], len(right) + 1))
        values[:, self.places] = right.T * self.signs
        for vector in values:
            _substitute(*self.factor, vector)
        return (values[:, self.places] * self.signs).T


@kernel
def _eliminate(
    earlier: Ints, later: Ints, weights: Floats, size: int, uniform: Floats
) -> tuple[Ints, Ints, Floats, Floats]:
    """For each node: where its neighbours start, those neighbours, their shares of its weight, and its inverse."""
    # Each node has a linked list of its edges to later ones. New edges reuse the places of those eliminated.
    heads, following = np.full(size + 1, -1), np.empty(len(later), np.int64)
    for edge in range(len(later)):
        following[edge], heads[earlier[edge]] = heads[earlier[edge]], edge
    starts, inverses = np.zeros(size + 1, np.int64), np.zeros(size)
    neighbours, shares = np.empty(len(later) + size, np.int64), np.empty(len(later) + size)
    merged, edges, running = np.zeros(size + 1), np.empty(size + 1, np.int64), np.empty(size + 1)
    for node in range(size):
        degree, edge, start, total = 0, heads[node], starts[node], 0.0
        while edge >= 0:
            if weights[edge] > 0:
                if merged[later[edge]] == 0:
                    edges[degree] = edge
                    degree += 1
                merged[later[edge]] += weights[edge]
            edge = following[edge]
        if start + degree > len(shares):
            neighbours, shares = np.concatenate((neighbours, neighbours)), np.concatenate((shares, shares))
        _sort_by_weight(edges, degree, later, merged)
        for i in range(degree):
            other = later[edges[i]]
            total += merged[other]
            neighbours[start + i], shares[start + i], running[i], merged[other] = other, merged[other], total, 0
        for i in range(degree - 1):
            drawn = running[i] + uniform[(start + i) % len(uniform)] * (total - running[i])
            low, high = i + 1, degree - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if running[middle] < drawn else (low, middle)
            one, other, edge = neighbours[start + i], neighbours[start + low], edges[i]
            later[edge], weights[edge] = max(one, other), shares[start + i] * (total - running[i]) / total
            following[edge], heads[min(one, other)] = heads[min(one, other)], edge
        for i in range(degree):
            shares[start + i] /= total
        starts[node + 1], inverses[node] = start + degree, 1 / total if degree else 0.0
    return starts, neighbours[: starts[size]].copy(), shares[: starts[size]].copy(), inverses


@kernel
def _sort_by_weight(edges: Ints, count: int, later: Ints, merged: Floats) -> None:
    """Shell's sort, since most lists are short, and `argsort` allocates and takes seconds to compile."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        for i in range(gap, count):
            edge, at = edges[i], i
            while at >= gap and merged[later[edges[at - gap]]] > merged[later[edge]]:
                edges[at] = edges[at - gap]
                at -= gap
            edges[at] = edge


@kernel
def _substitute(starts: Ints, neighbours: Ints, shares: Floats, inverses: Floats, values: Floats) -> None:
    for node in range(len(inverses)):
        for k in range(starts[node], starts[node + 1]):
            values[neighbours[k]] += shares[k] * values[node]
    values[-1] = 0
    for node in range(len(inverses) - 1, -1, -1):
        total = values[node] * inverses[node]
        for k in range(starts[node], starts[node + 1]):
            total += shares[k] * values[neighbours[k]]
        values[node] = total
