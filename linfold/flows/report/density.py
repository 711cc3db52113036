"""Where rows lie, as smooth contours in which no single row can be made out."""

import numpy as np
from contourpy import contour_generator

from linfold.core.types import Floats

FEWEST_ROWS = 5
"""A smaller group is not drawn."""
LOWEST_LEVEL = 2.5
"""In rows. A kernel peaks at 1, so a contour needs three rows close together."""
SHARES = (0.95, 0.8, 0.55, 0.25)
CELLS = 80
NARROWEST = 0.012
"""A kernel's least standard deviation, as a share of an axis."""


def extent(values: Floats) -> Floats:
    """Two values for an axis to span, each from a mean of several rows near that end."""
    ordered = np.sort(values[np.isfinite(values)])
    ordered = ordered[(wild := len(ordered) // 200) : len(ordered) - wild]
    if not len(ordered):
        return ordered
    low, high = ordered[:FEWEST_ROWS].mean(), ordered[-FEWEST_ROWS:].mean()
    margin = (high - low) / np.sqrt(len(ordered) + 20)  # fewer rows have wider kernels
    return np.array([low - margin, high + margin])


def contours(x: Floats, y: Floats) -> list[list[Floats]]:
    """Of points in the unit square: for each of `SHARES`, the (n, 2) rings round that share of their density."""
    points = np.array([x, y])[:, (np.abs(x - 0.5) <= 0.5) & (np.abs(y - 0.5) <= 0.5)]
    if points.shape[1] < FEWEST_ROWS:
        return []
    density = _density(points)
    falling = np.sort(density, axis=None)[::-1]
    levels = falling[np.searchsorted(np.cumsum(falling), np.multiply(SHARES, falling.sum()))]
    centres = (np.arange(-1, CELLS + 1) + 0.5) / CELLS
    tracer = contour_generator(centres, centres, np.pad(density, 1).T)  # the border closes every ring
    return [list(map(np.asarray, tracer.lines(level))) for level in np.unique(np.maximum(levels, LOWEST_LEVEL))]


def _density(points: Floats) -> Floats:
    """A Gaussian kernel estimate with Scott's bandwidth, as a convolution of the binned points."""
    counts = np.histogram2d(points[0], points[1], CELLS, [(0, 1), (0, 1)])[0]
    precision = np.linalg.inv(np.cov(points) * points.shape[1] ** (-1 / 3) + NARROWEST**2 * np.eye(2))
    steps = np.fft.fftfreq(2 * CELLS) * 2
    offsets = np.array(np.meshgrid(steps, steps, indexing="ij"))
    kernel = np.exp(-np.einsum("ixy,ij,jxy->xy", offsets, precision, offsets) / 2)
    return np.fft.irfft2(np.fft.rfft2(counts, kernel.shape) * np.fft.rfft2(kernel))[:CELLS, :CELLS].clip(min=0)
