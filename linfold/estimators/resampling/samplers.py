"""imbalanced-learn's samplers. Their choices depend on the seed alone, not on how the rows are chunked.

`fit_resample` answers in the kind that it was given: NumPy, SciPy, pandas, Polars, Arrow or, lazily, Dask.
"""

import warnings
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from dask.delayed import delayed
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.draws import Draw
from linfold.core.data.rows import Rows
from linfold.core.recipe import NeighborSearch, Rebalance, Recipe, Resample
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.types import Array, Ints
from linfold.datasets.arrays import array_rows
from linfold.datasets.io.lazy import check_paired, chunks_like, computed, delayed_rows, is_lazy, row_chunks
from linfold.errors import InputError
from linfold.estimators.inputs import as_matrix, as_target, is_reading
from linfold.estimators.messages import keywords_for
from linfold.estimators.outputs import delayed_each, joined_lazily
from linfold.estimators.parameters import check_parameters, seed_of
from linfold.estimators.resampling.containers import (
    SmoteColumns,
    as_dask_frame,
    as_given,
    categorical_positions,
    joined,
    labels_like,
    no_labels,
    plain,
    take,
)
from linfold.estimators.resampling.strategy import rows_wanted, targeted
from linfold.keywords import Keywords


@dataclass(eq=False, repr=False, kw_only=True)
class _Sampler(OneToOneFeatureMixin, BaseEstimator):  # type: ignore[misc]
    sampling_strategy: Any = "auto"
    random_state: Any = None

    _method: ClassVar[Resample]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Set `sampling_strategy_` and the other attributes, as `fit_resample` does."""
        self.fit_resample(X, y)
        return self

    def fit_resample(self, X: Any, y: Any = None) -> tuple[Any, Any]:
        """The resampled X and y. `linfold.read(...)` gives a Dask frame of its encoded columns, and a series."""
        with keywords_for(self, X).in_errors():
            new_X, new_y = self._resample(*self._accept(X, y))
        return as_given(new_X, X), as_given(new_y, y)

    def _resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def _accept(self, X: Any, y: Any) -> tuple[Any, Any]:
        check_parameters(self)
        if is_reading(X):
            X, y = as_dask_frame(X, y)
        if y is None:
            raise InputError("A sampler requires y to be passed, but the target y is None.")
        X, y = plain(X), plain(y)
        if X.ndim != 2:
            raise InputError(f"Expected 2D array, got {X.ndim}D array instead: X needs rows and columns.")
        if not X.shape[1]:
            raise InputError(f"Found array with 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")
        if getattr(X, "dtype", np.dtype(float)).kind == "c":
            raise InputError("Complex data not supported: give the real and imaginary parts as columns.")
        y = as_target(getattr(y, "iloc", y)[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y, "class")
        self.n_features_in_ = X.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.array(X.columns, object)
        check_paired(X, y=y)
        return X, y if is_lazy(X) else computed(y)

    def _rebalance(self, rows: Rows, classes: Array, y: Any, **settings: Any) -> Rebalanced:
        strategy, counts, grow = self.sampling_strategy, rows.counts.sum(axis=0), self._method != "under"
        strategy = strategy(y) if callable(strategy) else strategy
        wanted, chosen = rows_wanted(strategy, classes, counts, grow), targeted(strategy, classes, counts, grow)
        self.sampling_strategy_ = dict(zip(classes[chosen], (wanted - grow * counts)[chosen].tolist(), strict=True))
        method = Rebalance(self._method, counts=tuple(wanted), **settings)
        return rebalance(rows, Recipe("logistic", rebalance=method, seed=seed_of(self.random_state)), _warn)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.target_tags.required, tags.input_tags.sparse = "sampler", True, True
        return tags


def _warn(message: str) -> None:
    warnings.warn(Keywords()(message), UserWarning, skip_file_prefixes=(str(Path(__file__).parents[2]),))


def _labels_alone(X: Any, y: Any) -> tuple[Rows, Array, list[Any]]:
    """Rows without features, and for lazy input X's chunks, which they match one for one."""
    chunks: list[Any] = []
    nothing = None
    if is_lazy(X):
        import dask.array

        chunks, lengths = row_chunks(X)
        nothing = dask.array.empty((sum(lengths), 0), chunks=(lengths, (0,)))
    rows, classes = array_rows(np.empty((X.shape[0], 0)) if nothing is None else nothing, y, None, None, True)
    assert classes is not None
    return rows, classes, chunks


class _RandomSampler(_Sampler):
    """Only picks rows, so their values may be of any type, or missing."""

    def _resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        rows, classes, chunks = _labels_alone(X, y)
        (draw,) = self._rebalance(rows, classes, y).draws
        assert draw is not None
        partitions, count = rows.numbered().partitions, partial(_times_taken, draw)
        self.__dict__.pop("sample_indices_", None)
        if not is_lazy(X):
            times, labels = np.hstack(engine.each(partitions, count, None))
            self.sample_indices_ = self._in_order(times, labels)
            return take(X, self.sample_indices_), take(y, self.sample_indices_)
        picks = [delayed(_repeated)(taken) for taken in delayed_each(partitions, count)]
        labels = chunks_like("y", y, tuple(rows.cell_counts.sum(axis=(1, 2)).tolist()))
        example = no_labels(y, classes)
        new_X = [delayed(take)(chunk, pick) for chunk, pick in zip(chunks, picks, strict=True)]
        new_y = [delayed(labels_like)(example, chunk[pick]) for chunk, pick in zip(labels, picks, strict=True)]
        return joined_lazily(new_X, X._meta, X.shape[1:]), joined_lazily(new_y, example, ())

    def _in_order(self, times: Ints, labels: Ints) -> Ints:
        """As imbalanced-learn: kept rows class by class; or all rows, then the copies class by class."""
        grow = self._method == "over"
        by_class = np.argsort(labels, kind="stable")
        return np.r_[: len(times) * grow, np.repeat(by_class, times[by_class] - grow)]  # type: ignore[no-any-return]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _times_taken(draw: Draw, blocks: Iterable[Block]) -> Ints:
    """(2, rows): how often each row is taken, and its class."""
    block = Block.stack(list(blocks))
    assert block.labels is not None and block.ordinal is not None
    return np.array([draw.multiplicity(block.labels, block.ordinal), block.labels])


def _repeated(taken: Ints) -> Ints:
    return np.repeat(np.arange(taken.shape[1]), taken[0])


@dataclass(eq=False, repr=False, kw_only=True)
class RandomUnderSampler(_RandomSampler):
    """Keeps a random subset of the larger classes."""

    replacement: bool = False

    _method: ClassVar[Resample] = "under"


@dataclass(eq=False, repr=False, kw_only=True)
class RandomOverSampler(_RandomSampler):
    """Repeats the rows of the smaller classes: all equally often, and a random subset once more."""

    shrinkage: None = None

    _method: ClassVar[Resample] = "over"
    _choices: ClassVar = {"shrinkage": (None,)}


@dataclass(eq=False, repr=False, kw_only=True)
class SMOTE(_Sampler):
    """Appends rows on the lines from a class's rows to their `k_neighbors` nearest neighbours in it.

    `neighbor_search="approximate"` finds 95% of them, and is far quicker for a large class. `recall_` is the share
    that it found in a sample of each class that grew, and 1 where the search was exact.
    """

    k_neighbors: int = 5
    neighbor_search: NeighborSearch = "exact"

    _method: ClassVar[Resample] = "smote"

    def _categorical(self, X: Any) -> list[int]:
        return []

    def _resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        categorical = self._categorical(X)
        is_plain = not categorical and not hasattr(X, "iloc")
        X = as_matrix(X) if is_plain else X
        columns = SmoteColumns.of(X, categorical)
        rows, classes = array_rows(X if is_plain else _numbers(X, columns), y, None, None, as_classes=True)
        assert classes is not None
        if not is_plain:
            rows = replace(rows.map(columns.split), design=columns.design(rows.design))
        settings = {"neighbors": self.k_neighbors, "neighbor_search": self.neighbor_search, "standardize": False}
        rebalanced = self._rebalance(rows, classes, y, **settings)
        for caution in rebalanced.cautions:
            _warn(caution)
        grown = np.flatnonzero(rebalanced.after > rebalanced.before)
        self.recall_ = {classes[label]: rebalanced.recalls.get(label, 1.0) for label in grown.tolist()}
        made = rebalanced.rows.partitions[len(rows.partitions) :]
        # Synthetic rows come class by class, so the cell counts give their labels.
        counts = rebalanced.rows.cell_counts[len(rows.partitions) :].sum(axis=1)
        example = no_labels(y, classes)
        if not is_lazy(X):
            new_X = joined([columns.cast(X) if hasattr(X, "iloc") else X, *engine.each(made, columns.restore, "SMOTE")])
            return new_X, joined([y, labels_like(example, np.repeat(classes, counts.sum(axis=0)))])
        lengths = tuple(rows.cell_counts.sum(axis=(1, 2)).tolist())
        sizes = (*lengths, *counts.sum(axis=1).tolist())
        chunks = [delayed(columns.cast)(chunk) for chunk in delayed_rows(X)] + delayed_each(made, columns.restore)
        labels = chunks_like("y", y, lengths) + [delayed(np.repeat)(classes, count) for count in counts]
        new_y = [delayed(labels_like)(example, chunk) for chunk in labels]
        return joined_lazily(chunks, columns.example, X.shape[1:], sizes), joined_lazily(new_y, example, (), sizes)


def _numbers(X: Any, columns: SmoteColumns) -> Any:
    if not is_lazy(X):
        return columns.to_numbers(X)
    chunks, lengths = row_chunks(X)
    numbers = [delayed(columns.to_numbers)(chunk) for chunk in chunks]
    return joined_lazily(numbers, np.empty((0, 0)), X.shape[1:], lengths)


@dataclass(eq=False, repr=False, kw_only=True)
class BorderlineSMOTE(SMOTE):
    """`SMOTE` from the rows in danger: those with at least half, but not all, of 10 neighbours in other classes."""

    m_neighbors: int = 10
    kind: str = "borderline-1"

    _method: ClassVar[Resample] = "borderline-smote"


@dataclass(eq=False, repr=False)
class SMOTENC(SMOTE):
    """`SMOTE` with categorical columns, each of which takes the commonest level among the neighbours.

    `categorical_features` is a list of indices or names, a mask, or "auto" for a frame's non-numeric columns.
    """

    categorical_features: Any
    _: KW_ONLY
    categorical_encoder: None = None

    def _categorical(self, X: Any) -> list[int]:
        if issparse(X):
            raise InputError("SMOTENC does not support sparse input: call toarray() on X.")
        positions = categorical_positions(self.categorical_features, X)
        self.categorical_features_ = np.array(positions)
        self.continuous_features_ = np.setdiff1d(np.arange(X.shape[1]), positions)
        return positions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags
