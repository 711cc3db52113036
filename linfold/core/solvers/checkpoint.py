"""A likelihood fit's latest coefficients on disk, to resume from or to start the next fit with."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from linfold.core.layout import Layout
from linfold.core.types import Floats

FORMAT_VERSION = 1
SECONDS_BETWEEN_SAVES = 1.0


@dataclass
class Checkpoint:
    """Only ever a starting point: the fit still runs to the optimum of the rows that it is given.

    Coefficients are matched by term, so they survive new levels.
    """

    path: Path
    _coef: dict[str, Floats] = field(default_factory=dict)
    _saved_at: float = -np.inf

    def recall(self, key: str, shape: tuple[int, ...], layout: Layout) -> Floats | None:
        """The (..., 1 + width) coefficients last kept under `key`, if they have this `shape` of problems."""
        if not self.path.exists():
            return None
        with np.load(self.path, allow_pickle=False) as stored:
            if stored["version"] != FORMAT_VERSION or key not in stored or stored[key].shape[:-1] != shape:
                return None
            place = {term: 1 + slot for slot, term in enumerate(stored["terms"].tolist())}
            padded = np.concatenate([stored[key], np.zeros((*shape, 1))], axis=-1)
        return padded[..., [0, *(place.get(term, -1) for term in layout.terms)]]

    def keep(self, key: str, coef: Floats, layout: Layout, final: bool) -> None:
        self._coef[key] = coef
        if final or time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            partial = self.path.with_suffix(f".{os.getpid()}.npz")
            np.savez(partial, allow_pickle=False, version=FORMAT_VERSION, terms=layout.terms, **self._coef)
            partial.replace(self.path)
            self._saved_at = time.monotonic()
