"""Writes synthetic data of any size, a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib import format as npy

from linfold.core.types import Array, Floats
from linfold.datasets.io.source import batch_rows, matrix_names
from linfold.datasets.io.writers import format_of, replacing
from linfold.errors import InputError

Task = Literal["regression", "classes", "counts"]

CORRELATION = 0.7
TARGET = "y"


@dataclass(frozen=True)
class Synthetic:
    """Unit Gaussian features with correlation 0.7^|i−j|, and a target that depends on them linearly.

    With z = x·`coefficients`, a regression target is 1 + z plus unit noise, and counts are Poisson with
    mean exp(z/2). Classes shift the features by their `means`; their shares fall geometrically, the first
    being `imbalance` times the last.
    """

    features: int
    task: Task = "regression"
    classes: int = 2
    imbalance: float = 1.0
    seed: int = 0
    decimals: int | None = None
    """Features are rounded to so many places, as measurements are, which makes text a third as long."""

    @property
    def coefficients(self) -> Floats:
        return np.random.default_rng([self.seed, 0]).normal(scale=self.features**-0.5, size=self.features)

    @property
    def means(self) -> Floats:
        shape = (self.classes, self.features)
        return np.random.default_rng([self.seed, 1]).normal(scale=self.features**-0.5, size=shape)

    def blocks(self, start: int, stop: int) -> Iterator[tuple[Floats, Array]]:
        """Features and targets of these rows of an endless table, however it is cut."""
        step = batch_rows(self.features)
        for first in range(start - start % step, stop, step):
            rows = slice(max(start - first, 0), stop - first)
            features, target = self._block(first, step)
            yield features[rows] if self.decimals is None else features[rows].round(self.decimals), target[rows]

    def _block(self, first: int, rows: int) -> tuple[Floats, Array]:
        random = np.random.default_rng([self.seed, 2, first])
        columns = random.standard_normal((self.features, rows))
        for index in range(1, self.features):
            columns[index] *= np.sqrt(1 - CORRELATION**2)
            columns[index] += CORRELATION * columns[index - 1]
        if self.task == "classes":
            shares = np.geomspace(self.imbalance, 1, self.classes)
            labels = random.choice(self.classes, rows, p=shares / shares.sum())
            columns += self.means.T[:, labels]
            return columns.T, labels
        signal = self.coefficients @ columns
        if self.task == "counts":
            return columns.T, random.poisson(np.exp(signal / 2))
        return columns.T, 1 + signal + random.standard_normal(rows)


def write_synthetic(
    path: str | Path,
    rows: int,
    features: int,
    task: Task = "regression",
    classes: int = 2,
    imbalance: float = 1.0,
    seed: int = 0,
    files: int = 1,
    row_group_rows: int | None = None,
    decimals: int | None = None,
) -> Path:
    """Write columns x0, x1, ... and y as Parquet, CSV or .npy, by suffix; see `Synthetic` for the model.

    With several `files`, `path` becomes their folder. The labels of `data.npy` go to `data.y.npy`. Memory
    holds one block, or one row group if `row_group_rows` asks for larger ones.
    """
    if min(rows, features, files, classes - 1, row_group_rows or 1) < 1 or imbalance < 1:
        raise InputError("Synthetic data needs at least 1 row, feature and file, 2 classes and an imbalance of 1.")
    path, data = Path(path), Synthetic(features, task, classes, imbalance, seed, decimals)
    if path.suffix == ".npy":
        if files > 1:
            raise InputError("An .npy array is one file. Write Parquet or CSV for several.")
        _write_arrays(path, data, rows)
        return path
    format_of(path)
    if files > 1:
        path.mkdir()
    for index in range(files):
        part = path / f"part-{index:05}{''.join(path.suffixes)}" if files > 1 else path
        _write_table(part, data, range(rows * index // files, rows * (index + 1) // files), row_group_rows)
    return path


def _write_table(path: Path, data: Synthetic, rows: range, row_group_rows: int | None) -> None:
    fields = [(name, pa.float64()) for name in matrix_names(data.features)]
    schema = pa.schema([*fields, (TARGET, pa.float64() if data.task == "regression" else pa.int64())])

    def batches(start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch([*x.T, y], schema) for x, y in data.blocks(start, min(stop, rows.stop)))

    output = format_of(path)
    with replacing(path) as file:
        if row_group_rows is not None and path.suffix == ".parquet":
            with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
                for start in rows[::row_group_rows]:
                    writer.write_table(pa.Table.from_batches(batches(start, start + row_group_rows)), row_group_rows)
            return
        with output.writer(file, schema) as write:
            for batch in batches(rows.start, rows.stop):
                write(output.render(batch)[0])


def _write_arrays(path: Path, data: Synthetic, rows: int) -> None:
    with replacing(path) as features, replacing(path.with_suffix(f".{TARGET}.npy")) as labels:
        for index, (x, y) in enumerate(data.blocks(0, rows)):
            for file, values in ((features, np.ascontiguousarray(x)), (labels, y)):
                if index == 0:
                    header = npy.header_data_from_array_1_0(values) | {"shape": (rows, *values.shape[1:])}
                    npy.write_array_header_1_0(file, header)
                file.write(values.data)
