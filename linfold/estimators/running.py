"""All that least squares and scatter models need to remember of their rows, for `partial_fit`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo, in_storage_order
from linfold.core.design.encoder import Encoder
from linfold.core.design.remapping import Remapping
from linfold.core.design.terms import Levels, Missing
from linfold.core.design.terms.term import TrainingColumns
from linfold.core.engine import Partition
from linfold.core.models import MODELS
from linfold.core.models.spec import scatter_fits
from linfold.core.recipe import Recipe
from linfold.core.sampling.rebalance import rebalance
from linfold.core.summaries.incremental import totals_of
from linfold.core.summaries.moments import Moments
from linfold.core.training import Fit
from linfold.core.training.limits import WIDEST_SCATTER
from linfold.core.training.plan import Plan
from linfold.core.training.run import fit_moments
from linfold.core.types import Array, Ints
from linfold.errors import InputError
from linfold.estimators.inputs import Data


class RowsGoneError(InputError):
    """Something tried to read rows of which only the moments were kept."""


def _gone() -> NoReturn:
    raise RowsGoneError("This needs the training rows, which partial_fit and pickling do not keep: call fit again.")


def _unreadable(encoder: Encoder, design: DesignInfo, counts: Ints) -> Rows:
    cell_counts = np.array([[counts, 0 * counts]])
    return Rows((Partition(_gone),), design, cell_counts, has_exposure=encoder.exposure is not None)


def without_rows(fit: Fit) -> Fit:
    return with_rows(fit, (Partition(_gone),), fit.plan.rebalanced.rows.counts[None])


def with_rows(fit: Fit, partitions: tuple[Partition[Block], ...], cell_counts: Ints) -> Fit:
    rebalanced = fit.plan.rebalanced
    rows = replace(rebalanced.rows, partitions=partitions, cell_counts=cell_counts)
    return replace(fit, plan=replace(fit.plan, rebalanced=replace(rebalanced, rows=rows)))


@dataclass(frozen=True, eq=False)
class RunningMoments:
    data: Data
    """Its rows are counted, but cannot be read."""
    moments: Moments
    """With one group for each class."""

    @staticmethod
    def of(data: Data, moments: Moments) -> RunningMoments:
        rows = _unreadable(data.encoder, data.rows.design, data.rows.counts.sum(axis=0))
        return RunningMoments(replace(data, rows=rows), moments)

    @staticmethod
    def read(data: Data, recipe: Recipe) -> RunningMoments:
        """One pass. A batch may have a single class, or no weight at all."""
        rows, design = data.rows, data.rows.design
        if rows.clusters:
            raise InputError("Clustered errors need all the rows at once: use fit, not partial_fit.")
        if design.is_smooth or rows.terms != "linear":
            raise InputError("Smooth terms need all the rows at once: use fit, not partial_fit.")
        if not (MODELS[recipe.model].is_direct(recipe, design) and scatter_fits(design, WIDEST_SCATTER)):
            raise InputError(f"{design.width:,} terms are too many for partial_fit's scatter matrix: use fit.")
        if not design.classes:
            rows = Plan.of(rebalance(rows, recipe), recipe).rows
        totals = next(totals_of(rows, _by_class(rows)))
        if totals is not None:
            return RunningMoments.of(data, totals.moments)
        size = (design.strata, design.width + (0 if design.classes else len(design.targets)))
        empty = Moments(np.zeros(size[0]), np.zeros(size), np.zeros(size), np.zeros(size[1:] * 2))
        return RunningMoments.of(data, empty)

    def __add__(self, other: RunningMoments) -> RunningMoments:
        """Either may have classes and levels that the other lacks."""
        first, second = self.data, other.data
        classes = None if first.classes is None or second.classes is None else np.union1d(first.classes, second.classes)
        encoder = _united(first, second.encoder, classes)
        (moments, counts), (more, added) = (one._widened(encoder, classes) for one in (self, other))
        rows = _unreadable(encoder, encoder.design, counts + added)
        return RunningMoments(replace(first, rows=rows, encoder=encoder, classes=classes), moments + more)

    def _widened(self, encoder: Encoder, classes: Array | None) -> tuple[Moments, Ints]:
        design = encoder.design
        rows = self.data.rows
        moved = self.moments.mapped(Remapping.between(self.data.encoder.design, design).matrix)
        groups = [0] if classes is None or self.data.classes is None else np.searchsorted(classes, self.data.classes)
        counts = np.zeros(design.strata, np.int64)
        counts[groups] = rows.counts[0]
        return Moments.combine([moved], [1], np.array(groups), design.strata), counts

    def solve(self, recipe: Recipe) -> Fit:
        return fit_moments(self.data.rows, recipe, self.moments)


def _by_class(rows: Rows) -> Problems:
    return Problems.single(np.ones(rows.counts.shape), np.arange(rows.design.strata, dtype=np.int32))


def _columns_of(encoder: Encoder) -> tuple[object, ...]:
    keys = {term.key for term in encoder.terms}
    return keys, encoder.design.sparse, len(encoder.targets), encoder.exposure is None


def _with_levels_of(encoder: Encoder, other: Encoder) -> Encoder:
    """With the terms that one fit on the rows of both would have."""
    pairs = {term.name: Counter(term.levels) for term in encoder.design.categorical}
    training = TrainingColumns({t.name: pairs[t.name] + Counter(t.levels) for t in other.design.categorical})
    places = {name: place for place, name in enumerate(encoder.features)}
    as_given = sorted(encoder.terms, key=lambda term: places[term.of] if isinstance(term, Levels) else -1)
    return encoder.changed(terms=in_storage_order(term.learn(training) for term in as_given))


def _united(data: Data, second: Encoder, classes: Array | None) -> Encoder:
    first = data.encoder
    terms = (*first.terms, *second.terms)
    if any(isinstance(term, Missing) or (isinstance(term, Levels) and term.pooled) for term in terms):
        raise InputError("Imputing and pooling levels need all the rows at once: use fit, not partial_fit.")
    if _columns_of(first) != _columns_of(second):
        raise InputError("This batch has other columns, or columns of other kinds, than the earlier ones.")
    first = _with_levels_of(first, second)
    targets = first.targets
    if classes is not None:
        targets = (targets[0].changed(labels=tuple(sorted({*targets[0].labels, *second.targets[0].labels}))),)
    return first.changed(targets=targets)
