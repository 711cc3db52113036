""".npy files and Zarr arrays, read by range. Their columns are x0, x1, ...; labels come from another array."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from linfold.core.types import Array
from linfold.datasets.io.files import File
from linfold.datasets.io.source import Batch, FileSource, batch_rows, even_spans, matrix_names, no_columns
from linfold.errors import InputError


class Stored(ABC):
    """A matrix in a file. A vector counts as one column."""

    def __init__(self, file: File, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int = 1) -> None:
        if len(shape) not in (1, 2) or dtype.kind not in "biufUST":
            raise InputError(
                f"{file.location} holds a {len(shape)}-dimensional array of {dtype}. Save a matrix or vector "
                "of numbers, or of text as `astype(str)` gives it."
            )
        self.file, self.dtype, self.chunk_rows = file, dtype, chunk_rows
        self.rows, self.columns = shape[0], shape[1] if len(shape) == 2 else 1

    @abstractmethod
    def read(self, start: int, stop: int) -> Array: ...


class Npy(Stored):
    """Scanning a memory map would leave the whole file resident."""

    def __init__(self, file: File) -> None:
        with file.open() as raw:
            try:
                is_first = npy.read_magic(raw) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, self.is_fortran, dtype = read_header(raw)
            except ValueError as error:
                raise EOFError(error) from None
            self.offset = raw.tell()
            super().__init__(file, shape, dtype)
            if file.is_compressed:
                raise InputError(f"{file.location} cannot be read by range. Decompress it first.")
            if file.size < self.offset + self.rows * self.columns * dtype.itemsize:
                raise EOFError(f"it is too short for {self.rows} rows")

    def read(self, start: int, stop: int) -> Array:
        if self.is_fortran:
            runs = [(column * self.rows + start, stop - start) for column in range(self.columns)]
        else:
            runs = [(start * self.columns, (stop - start) * self.columns)]
        size = self.dtype.itemsize
        # Arrow's allocator reuses freed blocks, where fresh pages would cost more than the read.
        data = np.frombuffer(pa.allocate_buffer((stop - start) * self.columns * size), np.uint8)
        with self.file.open() as raw:
            for (first, _), part in zip(runs, data.reshape(len(runs), -1), strict=True):
                raw.seek(self.offset + first * size)
                if raw.readinto(part) < len(part):
                    raise EOFError("it ended early")
        matrix = data.view(self.dtype).reshape((-1, self.columns), order="F" if self.is_fortran else "C")
        return matrix.astype(self.dtype.newbyteorder("="), copy=False)


class Zarr(Stored):
    def __init__(self, file: File) -> None:
        try:
            import zarr
        except ImportError:
            raise InputError(f"Reading {file.location} needs Zarr: pip install 'linfold[zarr]'.") from None
        options = None if file.is_local else file.system.storage_options or None
        url = file.path if file.is_local else file.system.unstrip_protocol(file.path)
        array = zarr.open(url, mode="r", storage_options=options)
        if not isinstance(array, zarr.Array):
            raise InputError(f"{file.location} is a Zarr group. Add the name of one of its arrays to the path.")
        super().__init__(file, array.shape, array.dtype, array.chunks[0] if array.chunks else 1)
        self.array = array

    def read(self, start: int, stop: int) -> Array:
        with self.file.explained():
            try:
                return np.reshape(self.array[start:stop], (-1, self.columns))
            except (RuntimeError, ValueError) as error:  # from a chunk's codec
                self.file.check_unchanged()
                raise EOFError(error) from None
            finally:
                if start == 0 or stop == self.rows:  # each check lists every chunk
                    self.file.check_unchanged()


@dataclass(frozen=True)
class Labels:
    """Named columns whose rows are those of `arrays`, end to end."""

    names: tuple[str, ...]
    arrays: tuple[Stored, ...]

    def read(self, start: int, stop: int) -> dict[str, pa.Array]:
        parts = []
        for array in self.arrays:
            if start < array.rows and stop > 0:
                parts.append(array.read(max(start, 0), min(stop, array.rows)))
            start, stop = start - array.rows, stop - array.rows
        return {name: _arrow(cells) for name, cells in zip(self.names, np.concatenate(parts).T, strict=True)}


def _arrow(cells: Array) -> pa.Array:
    return pa.array(cells if cells.dtype.kind in "biuf" else cells.tolist()).cast(_kind(cells.dtype))


def _kind(dtype: np.dtype[Any]) -> pa.DataType:
    return pa.from_numpy_dtype(dtype) if dtype.kind in "biuf" else pa.string()


class Matrix(FileSource):
    def __init__(self, array: Stored, labels: Labels | None, first_label: int) -> None:
        if array.dtype.kind not in "biuf":
            raise InputError(f"{array.file.location} holds text. Save numbers, or use CSV or Parquet.")
        fields = [(name, _kind(array.dtype)) for name in matrix_names(array.columns)]
        if labels is not None:
            fields += [(name, _kind(np.result_type(*(a.dtype for a in labels.arrays)))) for name in labels.names]
        super().__init__(array.file, pa.schema(fields), 8 * array.rows * array.columns)
        self.array, self.labels, self.first_label = array, labels, first_label
        self.label = () if labels is None else labels.names

    def _whole_chunks(self, rows: int) -> int:
        return max(rows // self.array.chunk_rows, 1) * self.array.chunk_rows

    def spans(self, size: int) -> list[tuple[range, float]]:
        return even_spans(self.array.rows, self._whole_chunks(size // self.row_bytes), self.row_bytes)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        has_features = not set(columns) <= set(self.label)
        step = self._whole_chunks(batch_rows(self.array.columns if has_features else 1))
        for start in span[::step]:
            stop = min(start + step, span.stop)
            fields = no_columns(stop - start)
            if self.labels is not None and not set(columns).isdisjoint(self.label):
                fields = pa.record_batch(self.labels.read(self.first_label + start, self.first_label + stop))
            yield Batch(fields, self.array.read(start, stop) if has_features else None)
