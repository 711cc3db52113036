"""A Delta Lake table: the files that are live in its latest version, with the schema and values of its log."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from linfold.datasets.io.files import REQUEST_THREADS, File, version_of
from linfold.datasets.io.formats.parquet import Parquet
from linfold.datasets.io.lakes import DELTA_LOG
from linfold.datasets.io.listing import by_name
from linfold.datasets.io.source import Batch, Bounds
from linfold.errors import ChangedError, InputError

_HONOURED = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "columnMapping", "deletionVectors"}
"""Of the features that a table may ask of its readers. The last two are checked to be unused."""
_OTHER_WAY = "read it with a library that can and pass the data frame"


@dataclass(frozen=True, eq=False)
class DeltaTable:
    folder: File
    version: int
    schema: pa.Schema
    partitions: dict[str, dict[str, pa.Scalar]]
    """The partition values of each live file, by its path within the folder."""

    @staticmethod
    def open(folder: File) -> DeltaTable:
        """deltalake replays a local copy of the log, so that only fsspec needs the endpoint and the credentials."""
        try:
            import deltalake
        except ImportError:
            raise InputError(f"Reading {folder.location} needs deltalake: pip install 'linfold[delta]'.") from None
        with tempfile.TemporaryDirectory() as copy:
            with folder.explained():
                _copy_log(folder, Path(copy, DELTA_LOG))
            try:
                table = deltalake.DeltaTable(copy)
                added, metadata = pa.table(table.get_add_actions(flatten=True)), table.metadata()
                _refuse_unhonoured(folder, table.protocol(), metadata.configuration, added)
                schema, version = pa.schema(table.schema().to_arrow()), table.version()
            except (deltalake.exceptions.DeltaError, OSError) as error:
                reason = " ".join(str(error).replace(copy, folder.location).split())[:300]
                raise InputError(
                    f"Cannot read the log of the Delta Lake table {folder.location}: {reason!r}."
                ) from None
        if not added.num_rows:
            raise InputError(f"Version {version} of the Delta Lake table {folder.location} has no rows.")
        values = {name: added[f"partition.{name}"].cast(schema.field(name).type) for name in metadata.partition_columns}
        paths = map(unquote, added["path"].to_pylist())
        partitions = {path: {name: cells[at] for name, cells in values.items()} for at, path in enumerate(paths)}
        return DeltaTable(folder, version, schema, partitions)

    @property
    def files(self) -> list[File]:
        """Their sizes and stamps are left for `read` to ask, since a condition may rule most of them out."""
        folder = replace(self.folder, is_folder=False)
        files = (
            replace(folder, name=name, location=f"{folder.location}/{name}", path=f"{folder.path}/{name}")
            for name in self.partitions
        )
        return sorted(files, key=by_name)

    def bounds(self, files: Sequence[File], column: str) -> Bounds | None:
        if column not in self.partitions[files[0].name]:
            return None
        return Bounds.of(pa.array([self.partitions[f.name][column] for f in files], self.schema.field(column).type))

    def read(self, file: File) -> DeltaFile:
        with file.explained():
            try:
                size, stamp = version_of(file.system, file.system.info(file.path))
            except FileNotFoundError:
                raise ChangedError(
                    f"{file.location} is gone, though version {self.version} of its table holds it. Run again, or "
                    "repair the table."
                ) from None
        return DeltaFile(replace(file, size=size, stamp=stamp), self.schema, self.partitions[file.name])


class DeltaFile(Parquet):
    """A file lacks the partition columns, and those that the table has gained since it was written."""

    def __init__(self, file: File, schema: pa.Schema, partition: dict[str, pa.Scalar]) -> None:
        super().__init__(file)
        absent = (field for field in schema if field.name not in self.schema.names)
        self.constants = {field.name: pa.scalar(None, field.type) for field in absent} | partition
        self.with_nulls |= {name for name, value in self.constants.items() if not value.is_valid}
        self.schema, self.keys, self.index = schema, {}, frozenset()
        self.row_bytes = 8 * len(schema)
        self.nbytes = self.row_bytes * sum(self.rows)

    def bounds(self, column: str) -> Bounds | None:
        if column in self.constants:
            return Bounds.of(pa.repeat(self.constants[column], len(self.rows)))
        return super().bounds(column)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        schema = pa.schema(map(self.schema.field, columns))
        for batch in super().read([name for name in columns if name not in self.constants], span):
            cells = [pa.repeat(self.constants[n], len(batch)) if n in self.constants else batch[n] for n in columns]
            yield Batch(pa.record_batch(cells, list(columns)).cast(schema)) if columns else batch


def _copy_log(folder: File, copy: Path) -> None:
    """The last checkpoint, and the commits since."""
    system, log = folder.system, f"{folder.path}/{DELTA_LOG}"
    system.invalidate_cache()
    try:
        first = int(json.loads(system.cat_file(f"{log}/_last_checkpoint"))["version"])
    except FileNotFoundError, ValueError, KeyError:
        first = 0
    names = [path.partition(f"{log}/")[2] for path in system.find(log)]
    wanted = [n for n in names if n.startswith("_sidecars/") or (n[:20].isdigit() and int(n[:20]) >= first)]
    (copy / "_sidecars").mkdir(parents=True)
    with ThreadPoolExecutor(REQUEST_THREADS) as pool:
        list(pool.map(lambda name: system.get_file(f"{log}/{name}", str(copy / name)), filter(_is_inside, wanted)))


def _is_inside(path: str) -> bool:
    return not (path.startswith("/") or ":/" in path or ".." in path.split("/"))


def _refuse_unhonoured(folder: File, protocol: Any, settings: dict[str, str], added: pa.Table) -> None:
    vectors = [name for name in added.column_names if name.startswith("deletion_vector")]
    table = f"The Delta Lake table {folder.location}"
    if any(added[name].null_count < added.num_rows for name in vectors):
        raise InputError(
            f"{table} marks deleted rows with deletion vectors, which linfold cannot apply. Rewrite its files with "
            f"REORG TABLE ... APPLY (PURGE), or {_OTHER_WAY}."
        )
    unknown = sorted(set(protocol.reader_features or ()) - _HONOURED)
    if settings.get("delta.columnMapping.mode", "none").lower() != "none":
        unknown.append("column mapping")
    if not all(_is_inside(unquote(path)) for path in (added["path"].to_pylist() if added.num_rows else ())):
        unknown.append("files outside its folder, as a shallow clone does")
    if unknown or protocol.min_reader_version > 3:
        needs = unknown[0] if unknown else f"version {protocol.min_reader_version} of the protocol"
        raise InputError(
            f"{table} uses {needs}, which linfold cannot honour. Copy it to a plain table, or {_OTHER_WAY}."
        )
