"""When the rows happened, in bounded space, for cutting them by time."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from linfold.core.types import Floats

MOST_TIMES = 1 << 16
_FINEST_STEP = 2.0**-40


@dataclass(frozen=True, eq=False)
class Timeline:
    """The rows at each distinct time, exactly, or past `MOST_TIMES` with times rounded up to a `step`.

    The step is the least power of two that fits, so the result does not depend on the order of merging.
    """

    times: Floats = field(default_factory=lambda: np.empty(0))
    rows: Floats = field(default_factory=lambda: np.empty(0))
    step: float = 0.0

    @staticmethod
    def of(times: Floats) -> Timeline:
        return Timeline(times, np.ones(len(times))) + Timeline()

    def __add__(self, other: Timeline) -> Timeline:
        times, rows = np.append(self.times, other.times), np.append(self.rows, other.rows)
        order, step = np.argsort(times, kind="stable"), max(self.step, other.step)
        times = times[order]
        while True:
            times = np.ceil(times / step) * step if step else times
            firsts = np.flatnonzero(np.diff(times, prepend=-np.inf))
            if len(firsts) <= MOST_TIMES:
                return Timeline(times[firsts], np.add.reduceat(rows[order], firsts), step)
            step = 2 * step or _FINEST_STEP

    def cuts(self, shares: Floats) -> Floats:
        """The last time within each share of the rows. A share below 1 leaves the latest rows after it."""
        before = np.cumsum(self.rows)
        at = np.searchsorted(before, np.round(shares * before[-1]))
        latest = np.where(shares < 1, max(len(before) - 2, 0), len(before) - 1)
        return np.asarray(self.times[np.minimum(at, latest)])
