"""Rows from plain arrays, and the measure of agreement that "exact" is defined by."""

from dataclasses import replace

import numpy as np
import pandas as pd

from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.split import count_off
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.terms import Levels, SparseColumns
from linfold.core.engine import Meter
from linfold.core.recipe import Penalty
from linfold.core.training import train

UNIT_RIDGE = Penalty((1.0,), per_weight=True)  # scikit-learn's C=1


def block_of(x, y=None, classes=False, levels=None, split=None, **fields):
    """`levels` is a data frame of categorical columns."""
    x = np.asarray(x)
    design = DesignInfo(number_terms(f"x{j}" for j in range(x.shape[1])), targets=() if y is None else ("y",))
    if levels is not None:
        coded = {name: pd.factorize(column.astype(str), sort=True) for name, column in levels.items()}
        design = replace(
            design, terms=(*design.terms, *(Levels(of=str(n), levels=tuple(c[1])) for n, c in coded.items()))
        )
        fields["codes"] = np.column_stack([c[0] for c in coded.values()]).astype(np.int32)
    if "sparse" in fields:
        design = replace(design, terms=(*design.terms, SparseColumns(count=fields["sparse"].shape[1])))
    if classes:
        names, labels = np.unique(y, return_inverse=True)
        design, fields["labels"] = replace(design, classes=tuple(names.tolist())), labels.astype(np.int32)
    elif y is not None:
        fields["target"] = np.asarray(y, float).reshape(len(x), -1)
        if fields["target"].shape[1] > 1:
            design = replace(design, targets=tuple(f"y{j}" for j in range(fields["target"].shape[1])))
    block = Block(x, records=np.arange(len(x)), **fields)
    if split is not None:
        cells = block.cells(design.strata)
        block = replace(block, part=split.by_position("", cells, count_off(cells, np.zeros(design.strata, np.int64))))
    return block, design


def rows_of(x, y=None, partition_rows=None, split=None, **options):
    return Rows.of(*block_of(x, y, split=split, **options), split, partition_rows)


def whole(rows):
    return Block.stack([block for partition in rows.partitions for block in partition.read()])


def counted(rows, recipe):
    with Meter().running() as meter:
        return train(rows, recipe), meter.passes


def theta(fit):
    """The intercept and the slopes of the terms, one row per predictor."""
    predictor = fit.predictor
    assert fit.failure is None
    return np.column_stack([predictor.intercept, predictor.coef[predictor.has_coefficient].T]).squeeze()


def reference_theta(estimator):
    return np.column_stack([np.atleast_1d(estimator.intercept_), np.atleast_2d(estimator.coef_)]).squeeze()


def error(found, expected):
    return np.max(np.abs(np.asarray(found) - np.asarray(expected))) / np.max(np.abs(np.asarray(expected)))


def correlated(rows, columns, seed=0):
    index = np.arange(columns)
    root = np.linalg.cholesky(0.7 ** np.abs(index[:, None] - index))
    return np.random.default_rng(seed).normal(size=(rows, columns)) @ root.T


def regression(rows=400, columns=6, seed=0):
    random, x = np.random.default_rng(seed + 1), correlated(rows, columns, seed) + 1
    return x, 2 + x @ (random.normal(size=columns) * (np.arange(columns) % 3 > 0)) + random.normal(size=rows)


def classification(rows=600, columns=5, classes=2, seed=0, shares=None):
    random = np.random.default_rng(seed + 1)
    y = random.choice(classes, rows, p=shares)
    return correlated(rows, columns, seed) + random.normal(size=(classes, columns))[y] / np.sqrt(columns), y
