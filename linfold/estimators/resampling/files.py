"""`linfold.read(...)` as the Dask frame and series that a sampler takes."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.delayed import delayed

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.datasets.reading import Reading
from linfold.errors import InputError
from linfold.estimators.inputs import Inputs
from linfold.estimators.outputs import delayed_each
from linfold.estimators.resampling.pieces import joined_lazily
from linfold.estimators.tables import with_table


def as_dask_frame(reading: Reading, y: Any) -> tuple[Any, Any]:
    """The encoded features, with levels as categories, and the labels."""
    roles = reading.roles
    if roles.weight or roles.offset or roles.exposure or reading.table.sources[0].is_sparse:
        raise InputError("A sampler returns only dense X and y: for this data, use linfold.train with resample.")
    data = with_table(Inputs(reading, y), "class", lambda data: data)
    design, name = data.rows.design, roles.target[0]
    nothing = Block(np.empty((0, len(design.dense))), np.empty((0, len(design.categorical)), np.int32))
    decode = partial(_decoded, design, data.classes, replace(nothing, labels=np.empty(0, np.int32)))
    chunks, example = delayed_each(data.rows.partitions, decode), decode([])
    features = [delayed(pd.DataFrame.drop)(chunk, columns=name) for chunk in chunks]
    labels = [chunk[name] for chunk in chunks]
    return joined_lazily(features, example.drop(columns=name), ()), joined_lazily(labels, example[name], ())


def _decoded(design: DesignInfo, classes: Any, nothing: Block, blocks: Iterable[Block]) -> pd.DataFrame:
    block = Block.stack(list(blocks) or [nothing])
    columns = dict(zip(design.dense, block.dense.T.astype(np.float64), strict=True))
    for index, column in enumerate(design.categorical):
        assert block.codes is not None
        columns[column.name] = pd.Categorical.from_codes(block.codes[:, index], column.levels)
    return pd.DataFrame(columns | {design.targets[0]: classes[block.labels]})
