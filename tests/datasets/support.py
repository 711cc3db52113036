"""Loads data the way a job does, and shows what a fit would see."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import linfold
from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.split import Split
from linfold.core.prediction.model import Model
from linfold.core.recipe import Recipe
from linfold.core.training import train
from linfold.datasets.prepare import Dataset, prepare
from linfold.datasets.schema.inference import infer_schema, retrying


@dataclass
class Loaded:
    dataset: Dataset
    blocks: list
    passes: list

    @property
    def block(self):
        return Block.stack(self.blocks)

    @property
    def notes(self):
        return " ".join(self.dataset.notes)

    @property
    def frame(self):
        """The encoded rows, with levels and labels by name."""
        block, design = self.block, self.dataset.rows.design
        columns = dict(zip(design.dense, block.dense.T.astype(float), strict=True))
        for index, column in enumerate(design.categorical):
            columns[column.name] = np.array([*column.levels, "(unseen)"])[block.codes[:, index]]
        if block.labels is not None:
            columns[design.targets[0]] = np.array(design.classes)[block.labels]
        elif block.target is not None:
            columns |= dict(zip(design.targets, block.target.T, strict=True))
        return pd.DataFrame(columns)

    def model(self, kind=None, **settings):
        kind = kind or ("lda" if self.dataset.rows.design.classes else "linear")
        return Model(self.dataset.encoder, train(self.dataset.rows, Recipe(kind, **settings)).predictor)


def load(data, target="y", split=None, classes=None, test=None, **options):
    """Also checks the census against the rows that were really dealt."""
    reading = linfold.read(data, target, **options)
    tested = None if test is None else linfold.read(test, target).table

    def work(thorough):
        with engine.Meter().running() as meter:
            found = infer_schema(reading.table, reading.roles, thorough)
            is_classes = any(t.kind in ("text", "boolean") for t in found.targets) if classes is None else classes
            dataset = prepare(found, split or Split(), is_classes, tested)
        return dataset, engine.each(dataset.rows.partitions, list, None), meter.purposes

    dataset, partitions, passes = retrying(work)
    for blocks, cell_counts in zip(partitions, dataset.rows.cell_counts, strict=True):
        cells = np.concatenate([np.empty(0, int), *(block.cells(cell_counts.shape[1]) for block in blocks)])
        assert np.bincount(cells, minlength=cell_counts.size).tolist() == cell_counts.ravel().tolist()
    return Loaded(dataset, [block for blocks in partitions for block in blocks], passes)


def people(rows=60, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "income": (random.random(rows) * 5000).round(2),
            "age": random.integers(18, 80, rows),
            "city": random.choice(["Paris", "New York", "Besançon"], rows),
            "y": random.choice(["yes", "no"], rows),
        }
    )


def assert_same_rows(loaded, expected):
    pd.testing.assert_frame_equal(loaded.frame, expected, check_like=True, check_dtype=False, check_exact=True)


def column_of(reading, name):
    """The cells as the source holds them."""
    batches = (batch for piece in reading.table.scan([name]) for batch in piece.read_here())
    return [cell for batch in batches for cell in batch[name].to_pylist()]
