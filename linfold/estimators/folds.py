"""scikit-learn's `cv` and `scoring`, in terms of the parts that all fits of a pass share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.recipe import Recipe
from linfold.core.search import Search
from linfold.core.training import Fit
from linfold.core.types import Floats, Ints
from linfold.errors import InputError

DEFAULT_FOLDS = 5
REGRESSION_SCORES = {
    "r2": "r2",
    "neg_mean_squared_error": "deviance",
    "neg_root_mean_squared_error": "rmse",
    "neg_mean_absolute_error": "mae",
}
BINARY_SCORES = ("f1", "precision", "recall", "roc_auc", "average_precision")
CLASS_SCORES = {name: name for name in ("accuracy", "balanced_accuracy", *BINARY_SCORES)}
CLASS_SCORES |= {"neg_log_loss": "log_loss", "f1_macro": "f1"}
"""linfold's metric for each of scikit-learn's names."""


def cross_validate(rows: Rows, cv: Any, recipes: Sequence[Recipe], scoring: str) -> tuple[dict[int, Fit], Floats]:
    """The fit of each recipe's path, and the scores of `Search.score_paths`."""
    if (classes := len(rows.design.classes)) > 2 and scoring in BINARY_SCORES:
        raise InputError(f"{scoring} needs two classes, and y has {classes}: use f1_macro or balanced_accuracy.")
    rows = _in_runs(rows, cv or DEFAULT_FOLDS) if isinstance(cv, Integral | None) and cv != 0 else _as_split(rows, cv)
    search, metric = Search(rows, dict(enumerate(recipes))), (REGRESSION_SCORES | CLASS_SCORES)[scoring]
    search.resample()
    search.fit(keeps_unconverged=True)  # as in scikit-learn, that is only a warning
    for error in search.failures.values():
        raise error
    scores = search.score_paths(metric, over_all_classes=scoring == "f1_macro")
    if metric != "deviance" and np.isnan(scores).any():
        raise InputError(f"A fold has no {scoring} score, for lack of a class or of weight: use fewer folds.")
    return search.fits, scores


def as_path(alphas: Iterable[float]) -> tuple[float, ...]:
    """Only a choice is validated, so a lone penalty is listed twice."""
    path = tuple(map(float, alphas))
    return path * 2 if len(path) == 1 else path


def _in_runs(rows: Rows, folds: Any) -> Rows:
    """The folds of `KFold`, or for classes `StratifiedKFold`, found from counts: no list of rows is made."""
    counts = rows.counts.sum(axis=0)
    if not 2 <= folds <= counts.sum():
        raise InputError(f"cv is {folds}: it must be from 2 to the number of rows, n_samples={counts.sum()}.")
    # scikit-learn lines up the classes in order of appearance and assigns them to the folds in turn for the sizes.
    order, starts = _order_of_appearance(rows), np.empty_like(counts)
    starts[order] = np.cumsum(counts[order]) - counts[order]
    sizes = counts[:, None] // folds + ((np.arange(folds) - starts[:, None]) % folds < counts[:, None] % folds)
    ends = np.cumsum(sizes, axis=1)
    through = np.minimum(np.cumsum(rows.cell_counts.sum(axis=1), axis=0)[:, :, None], ends)
    cell_counts = np.diff(np.diff(through, axis=0, prepend=0), axis=2, prepend=0).swapaxes(1, 2)
    assigned = rows.numbered().map(partial(_by_ordinal, np.cumsum(counts) - counts, np.cumsum(sizes), folds))
    return replace(assigned, cell_counts=np.pad(cell_counts, ((0, 0), (0, 1), (0, 0))), split=Split(cv=int(folds)))


def _by_ordinal(class_starts: Ints, ends: Ints, folds: int, block: Block) -> Block:
    assert block.ordinal is not None
    place = block.ordinal if block.labels is None else block.ordinal + class_starts[block.labels]
    fold_of_run = (np.arange(len(ends)) % folds).astype(np.int32)
    return replace(block, part=fold_of_run[np.searchsorted(ends, place, side="right")], ordinal=None)


def _order_of_appearance(rows: Rows) -> list[int]:
    if not rows.design.classes:
        return [0]
    firsts = np.unique((rows.cell_counts.sum(axis=1) > 0).argmax(axis=0))
    found = engine.each([rows.partitions[index] for index in firsts], _appearances, None)
    return list(dict.fromkeys(label for labels in found for label in labels))


def _appearances(blocks: Iterable[Block]) -> list[int]:
    from pandas import unique

    return [label for block in blocks for label in unique(block.labels).tolist()]


def _as_split(rows: Rows, cv: Any) -> Rows:
    """A splitter lists rows, so it needs every row's class on the driver."""
    from sklearn.model_selection import check_cv

    sizes, strata = rows.cell_counts.sum(axis=(1, 2)), rows.design.strata
    labels = np.zeros(sizes.sum(), np.int32)
    if rows.design.classes:
        labels = np.concatenate(list(engine.stream([p.map(_labels_of) for p in rows.partitions], "labels")))
    splits = list(check_cv(cv).split(np.empty((len(labels), 0)), labels))
    part = np.full(len(labels), -1, np.int32)
    for fold, (_, tested) in enumerate(splits):
        part[tested] = fold
    split = Split(cv=len(splits), by_time=bool((part < 0).any()))
    part += split.by_time
    for (trained, tested), (folds, fold) in zip(splits, split.validations, strict=True):
        wanted = np.flatnonzero(np.isin(part, folds)), np.flatnonzero(part == fold)
        if not all(map(np.array_equal, (np.sort(trained), np.sort(tested)), wanted)):
            raise InputError(
                "Folds share one pass over the data, so cv needs disjoint test folds, each trained on all other "
                "rows or all earlier ones: use an integer, KFold, StratifiedKFold or TimeSeriesSplit."
            )
    ends = np.cumsum(sizes)[:-1]
    counts = [np.bincount(cells, minlength=split.parts * strata) for cells in np.split(part * strata + labels, ends)]
    partitions = (p.then(partial(_by_list, ids)) for p, ids in zip(rows.partitions, np.split(part, ends), strict=True))
    cell_counts = np.reshape(counts, (-1, split.parts, strata))
    return replace(rows, partitions=tuple(partitions), cell_counts=cell_counts, split=split)


def _labels_of(block: Block) -> Ints:
    assert block.labels is not None
    return block.labels


def _by_list(parts: Ints, blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield replace(block, part=parts[: len(block)])
        parts = parts[len(block) :]
