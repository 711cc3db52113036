"""Keeps a fit's coefficients as it goes, for the warm start of a resumed or incremental run."""

import time

import numpy as np

from linfold.core.data.rows import Rows
from linfold.core.recipe import Recipe
from linfold.core.storage.cache import SummaryCache
from linfold.core.types import Floats

SECONDS_BETWEEN_SAVES = 1.0


class Checkpoint:
    """Only ever a starting point: the fit still runs to the optimum of the rows that it is given.

    `coef` is (..., 1 + width), and is filled in as the fit goes on. Coefficients are matched by term, so
    they survive new levels.
    """

    def __init__(self, rows: Rows, recipe: Recipe, coef: Floats) -> None:
        design = rows.design
        cache = SummaryCache() if design.is_smooth else rows.cache  # smoothing starts afresh
        self.cache, self.design, self.coef, self.saved_at = cache, design, coef, -np.inf
        variant = recipe.model, recipe.multiclass, recipe.rebalance.method, recipe.penalty.alphas
        self.key = *variant, rows.lineage, design.classes, design.positive, coef.shape[:-1]
        self.recalled: Floats | None = None
        if (stored := cache.load("coefficients", self.key)) is not None:
            place = {term: 1 + slot for slot, term in enumerate(stored["terms"])}
            padded = np.concatenate([stored["coef"], np.zeros_like(coef[..., :1])], axis=-1)
            self.recalled = padded[..., [0, *(place.get(term, -1) for term in design.slot_names)]]

    @property
    def is_due(self) -> bool:
        return self.cache.is_on and time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        if self.cache.is_on:
            coef = self.coef if self.recalled is None else np.where(np.isnan(self.coef), self.recalled, self.coef)
            self.cache.save("coefficients", self.key, {"terms": self.design.slot_names, "coef": coef})
            self.saved_at = time.monotonic()
