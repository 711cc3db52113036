"""Starting points for a likelihood fit: fits to ever larger samples of the rows, or an earlier run's coefficients.

The first pass checks the rows, measures the columns and draws the samples. A start affects only the speed.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.engine import Partition
from linfold.core.engine.keyed import Keyed
from linfold.core.losses.loss import Loss
from linfold.core.optimize.hessian import Step
from linfold.core.optimize.lbfgs import QuasiNewton, Start
from linfold.core.optimize.lockstep import RAPID, Point, Progress, Status, run_in_lockstep
from linfold.core.optimize.objective import Objective
from linfold.core.recipe import Recipe
from linfold.core.storage.cache import SummaryCache
from linfold.core.summaries.derivatives import HessianStructure
from linfold.core.summaries.pools import Pools, Totals
from linfold.core.types import Floats

SAMPLE_SHARE = 1 / 16
ROWS_PER_COLUMN = 40
"""In each class of the largest sample: its Hessian is then good to a sixth or so."""
FEWEST_ROWS_PER_COLUMN = 6
SMALLEST_SAMPLE = 2000
STAGE_GROWTH = 6
SAMPLE_BYTES = 192 << 20
MOST_SAMPLE_PASSES = 50
SECONDS_BETWEEN_SAVES = 1.0


@dataclass(frozen=True, eq=False)
class Stage:
    """Rows to descend on, of which each cell was kept at its rate."""

    rows: Rows
    rates: Floats


def first_pass(rows: Rows, problems: Problems, loss: Loss) -> tuple[list[Totals | None], list[Stage]]:
    """Each problem's totals, and the stages: ever larger samples, and last all the rows.

    The totals have diagonal scatter. Where rows have offsets, the last target column is the offset.
    """
    pools, rates = Pools(problems, rows.design, diagonal=True), _sample_rates(rows, problems)
    summarize = partial(_summarize, pools, loss, rates[0] if rates else None)
    summary = (rows.numbered() if rates else rows).fold(summarize, "first pass")
    stages = [Stage(rows, np.ones(rows.counts.shape))]
    blocks = summary["sample"].blocks if rates else ()
    for stage_rates in rates:
        if len(stages) > 1:
            blocks = tuple(Sample.of(block, stage_rates).blocks[0] for block in blocks)
        stages.insert(0, Stage(_held(blocks, rows), stage_rates))
    return [pools.totals(summary["pools"], index) for index in range(len(problems))], stages


def _summarize(pools: Pools, loss: Loss, rates: Floats | None, block: Block) -> Keyed[str, Any]:
    summary: Keyed[str, Any] = Keyed()
    if rates is not None:
        summary["sample"] = Sample.of(block, rates)
    summary["pools"] = pools.summarize(block, with_offset=True)
    loss.check(block, pools.design)
    return summary


def _sample_rates(rows: Rows, problems: Problems) -> list[Floats]:
    """From the largest sample to the smallest; none where even the largest would save little."""
    if rows.design.is_smooth:  # the Hessian of a sample says too little of rare cells
        return []
    width, used = 1 + rows.design.width, problems.used
    counts = rows.counts * used
    thinned = [draw.shares for draw in problems.by_draw() if draw is not None]
    per_class = np.maximum((counts * np.minimum.reduce([np.ones(counts.shape), *thinned])).sum(axis=0), 1)
    wanted = max(ROWS_PER_COLUMN * width, 4000 // len(per_class))
    rates = np.clip(wanted / per_class, SAMPLE_SHARE, 1) * used
    row_bytes = 8 * (len(rows.design.dense) + len(rows.design.categorical) + 4) + min(rows.design.sparse, 1000)
    rates *= min(min(SAMPLE_BYTES, engine.memory_limit() / 8) / max((rates * counts).sum() * row_bytes, 1), 1)
    stages, larger = [], counts.sum()
    while (size := (rates * counts).sum()) < larger / 3 and size >= max(ROWS_PER_COLUMN * width, SMALLEST_SAMPLE):
        stages.append(rates)
        floor = np.minimum(FEWEST_ROWS_PER_COLUMN * width / per_class, rates)
        rates, larger = np.maximum(rates / STAGE_GROWTH, floor), size
    return stages


def _held(blocks: tuple[Block, ...], rows: Rows) -> Rows:
    """The sample as rows on the driver, in one piece per thread."""
    pieces = min(engine.local_threads(), len(blocks))
    ends = np.linspace(0, len(blocks), pieces + 1).astype(int)
    groups = [blocks[start:end] for start, end in pairwise(ends)]
    # Small blocks would cut each class's rows into slivers; large ones are not worth copying again.
    merged = [group if rows.design.strata <= 2 and len(group) <= 16 else [Block.stack(group)] for group in groups]
    cells = (np.concatenate([block.cells(rows.design.strata) for block in group]) for group in merged)
    counts = np.reshape([np.bincount(found, minlength=rows.counts.size) for found in cells], (-1, *rows.counts.shape))
    partitions = tuple(Partition.of(*group) for group in merged)
    return replace(rows, partitions=partitions, cell_counts=counts, is_sample=True)


def warm_starts(
    stages: Sequence[Stage],
    structure: HessianStructure,
    recipe: Recipe,
    problems: Problems,
    objectives: Sequence[Objective],
    starts: list[Start],
) -> list[Start]:
    """Where each problem starts on the last of the stages."""
    for stage, later in pairwise(stages):
        sizes = np.maximum(problems.sizes(stage.rows), 1)
        fits = [
            _SampleFit(Progress(structure, _with_weak_prior(objective, size), size, start.theta), recipe, start)
            for objective, size, start in zip(objectives, sizes, starts, strict=True)
        ]
        # Each row stands for those that were left out.
        reweighted = replace(problems, weights=problems.weights / np.where(stage.rates > 0, stage.rates, 1))
        run_in_lockstep(stage.rows, reweighted, [fit.run() for fit in fits], MOST_SAMPLE_PASSES)
        shares = np.where(problems.weights > 0, stage.rates / np.where(later.rates > 0, later.rates, 1), 1)
        starts = list(map(_SampleFit.handover, fits, shares.min(axis=(1, 2))))
    return starts


class _SampleFit(QuasiNewton):
    """Stops within the sampling error, and leaves a fresh Hessian for the next stage."""

    def handover(self, share: float) -> Start:
        """Where the next stage starts, of whose rows this one had a `share`."""
        progress = self.progress
        if progress.status is not Status.CONVERGED:
            return Start(self.start.null, self.start.null)
        return Start(progress.theta, self.start.null, progress.null_loss, self.estimate.hessian.measured, share)

    def _status(self, here: Point, step: Step) -> Status | None:
        return Status.CONVERGED if self.estimate.is_fresh and step.decrement < self._noise else None

    def _should_refresh(self, step: Step) -> bool:
        if step.decrement < RAPID * self._noise:
            return not self.refresh.is_costly or step.decrement < self._noise
        return super()._should_refresh(step)

    @property
    def _noise(self) -> float:
        """The decrement at which a sample's optimum is as near as it is to the full data's."""
        return float(self.objective.free.sum() * self.progress.loss / self.progress.rows)


def _with_weak_prior(objective: Objective, rows: float) -> Objective:
    """A sample may be separable where the data is not. A fraction of a row's worth of ridge keeps it finite."""
    prior = 0.25 * objective.columns.weight / rows * objective.spread**2
    prior[:: 1 + len(objective.columns.mean)] = 0
    return replace(objective, l2=objective.l2 + prior)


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
