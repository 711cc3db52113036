"""Each database's way to describe a query's columns, and to stream its rows as Arrow without changing anything."""

import os
import re
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.block import BLOCK_BYTES
from linfold.core.engine.resources import memory_limit, scratch_directory
from linfold.credentials import conceal, masked, secrets_in
from linfold.datasets.io.source import batch_rows
from linfold.errors import InputError, LinfoldError, UnavailableError

CONNECT_SECONDS = 10
LEAST_DUCKDB_BYTES = 128 << 20
_SPILLS = f"linfold-{uuid4().hex}"
"""DuckDB makes and removes this folder. Connections to one file must agree on it."""
_PASSING = re.compile(
    r"(?i)connection refused|timeout|timed out|could not translate|no route|unreachable|closed the connection|"
    r"starting up|shutting down|too many clients|terminating connection|conflict with recovery|is locked|set lock"
)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Driver(ABC):
    takes_conditions: ClassVar[bool] = True
    """Its columns have types, so that it compares their values as `--where` does."""
    row_hash: ClassVar[str | None] = None
    """SQL for a 64-bit hash of a whole row of the table `hashed`, which spares sending the columns that are unused."""

    def __init__(self, url: str) -> None:
        self.url, self.location = re.sub(r"^(\w+)\+\w+", r"\1", url), conceal(url)
        self.paths: list[str] = []
        """Of its file, if it is one."""

    @abstractmethod
    def schema(self, query: str) -> pa.Schema: ...

    @abstractmethod
    def batches(self, query: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """The columns of `schema`, from one statement, and so from one snapshot."""

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except LinfoldError, MemoryError:
            raise
        except Exception as error:
            # A password that is badly escaped is cited in pieces.
            secrets = secrets_in(self.url)
            reason = masked(
                re.split(r"LINE \d+:|Query was:", str(error))[0], [*secrets, *re.findall(r"\w{3,}", " ".join(secrets))]
            )
            if _PASSING.search(reason):
                raise UnavailableError(f"Cannot read {self.location}: {reason[:300]!r}.") from None
            raise InputError(
                f"Cannot read {self.location}: {reason[:300]!r}. Check the URL, and --table or --query."
            ) from None


class Postgres(Driver):
    """Through ADBC, which decodes COPY's binary format. libpq takes what the URL lacks from PGPASSWORD and the like."""

    row_hash = "hashtextextended(ROW(hashed.*)::text, 0)"

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        try:
            from adbc_driver_postgresql import dbapi
        except ImportError:
            raise InputError(f"Reading {self.location} needs a driver: pip install 'linfold[postgres]'.") from None
        url = self.url
        if "connect_timeout" not in url and "PGCONNECT_TIMEOUT" not in os.environ:
            url += f"{'&' if '?' in url else '?'}connect_timeout={CONNECT_SECONDS}"
        with self.explained(), dbapi.connect(url) as connection, connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION READ ONLY")
            # The split goes by position, so unchanged rows must come in the same order each time.
            for setting in ("synchronize_seqscans = off", "max_parallel_workers_per_gather = 0", "TimeZone = 'UTC'"):
                cursor.execute(f"SET LOCAL {setting}")
            yield cursor

    def schema(self, query: str) -> pa.Schema:
        with self._cursor() as cursor:
            cursor.execute(f"{query} LIMIT 0")
            return pa.schema(map(self._plain, cursor.fetch_arrow_table().schema))

    @staticmethod
    def _plain(field: pa.Field) -> pa.Field:
        """The types that Arrow lacks, such as NUMERIC and UUID, travel as text, which also unpads CHAR(n)."""
        name = (field.metadata or {}).get(b"ADBC:postgresql:typname", b"").decode()
        name = getattr(field.type, "type_name", name)
        if name == "numeric" or (field.metadata or {}).get(b"POSTGRESQL:type") == b"money":  # which would come in cents
            return pa.field(field.name, pa.float64(), metadata={"as": "numeric::text"})
        if (
            field.type == pa.string()
            or isinstance(field.type, pa.BaseExtensionType)
            or (name and name != "bytea" and pa.types.is_binary(field.type))
        ):
            return pa.field(field.name, pa.string(), metadata={"as": "text"})
        return pa.field(field.name, field.type)

    def batches(self, query: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        columns = ", ".join(quoted(f.name) + (f"::{f.metadata[b'as'].decode()}" if f.metadata else "") for f in schema)
        with self._cursor() as cursor:
            cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(BLOCK_BYTES)})
            cursor.execute(f"SELECT {columns} FROM ({query}) AS selected")
            for batch in cursor.fetch_record_batch():
                for field in (field for field in schema if field.metadata and field.type == pa.float64()):
                    if pc.any(pc.match_substring_regex(batch[field.name], r"^-?\d{16,}(\.0*)?$")).as_py():
                        raise InputError(
                            f"{self.location}, column {field.name!r}: its whole numbers are too long for a float. "
                            "Give a --query that casts it to text, bigint or float8."
                        )
                yield batch.cast(schema)


class _FileDriver(Driver):
    """As in SQLAlchemy, three slashes start a relative path and four an absolute one."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        scheme, _, path = self.url.partition(":///")
        self.path = Path(path).expanduser().absolute()
        self.paths = [str(self.path)]
        if not self.path.is_file():
            scheme = scheme.partition(":")[0]
            raise InputError(
                f"There is no database at {self.location}. Write {scheme}:///relative/path or {scheme}:////absolute/path."
            )


class DuckDb(_FileDriver):
    row_hash = "(hash(*COLUMNS(hashed.*)) >> 1)::BIGINT"

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        from linfold.datasets.io.where.evaluation import sealed_duckdb

        # It would cache the file in most of the machine's memory. One thread gives a query's rows in one order.
        settings = {"memory_limit": f"{max(memory_limit() // 4, LEAST_DUCKDB_BYTES)}B", "threads": 1}
        spills = os.path.join(scratch_directory() or tempfile.gettempdir(), _SPILLS)
        with self.explained(), sealed_duckdb(str(self.path), temp_directory=spills, **settings) as connection:
            yield connection

    def schema(self, query: str) -> pa.Schema:
        with self._connection() as connection:
            return connection.sql(f"{query} LIMIT 0").to_arrow_table().schema

    def batches(self, query: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        with self._connection() as connection:
            columns = ", ".join(map(quoted, schema.names))
            yield from connection.sql(f"SELECT {columns} FROM ({query})").to_arrow_reader(batch_rows(len(schema)))


class Sqlite(_FileDriver):
    """Any cell may have any type, so a column gets the narrowest that holds all of its cells."""

    takes_conditions = False
    _TYPES: ClassVar = {"blob": pa.binary(), "text": pa.string(), "real": pa.float64(), "integer": pa.int64()}

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self.explained(), closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as connection:
            yield connection

    def schema(self, query: str) -> pa.Schema:
        with self._connection() as connection:
            names = [name for name, *_ in connection.execute(f"{query} LIMIT 0").description]
            # The shell's .import writes an empty field as '', even among numbers.
            kinds = ", ".join(f"group_concat(DISTINCT typeof(nullif({quoted(name)}, '')))" for name in names)
            found = connection.execute(f"SELECT {kinds} FROM ({query})").fetchone()
        widest = (next((t for name, t in self._TYPES.items() if name in (held or "")), pa.string()) for held in found)
        return pa.schema(zip(names, widest, strict=True))

    def batches(self, query: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        forms = {pa.binary(): "CAST({} AS BLOB)", pa.string(): "CAST({} AS TEXT)", pa.float64(): "nullif({}, '') * 1.0"}
        columns = ", ".join(forms.get(field.type, "nullif({}, '')").format(quoted(field.name)) for field in schema)
        with self._connection() as connection:
            cursor = connection.execute(f"SELECT {columns} FROM ({query})")
            while rows := cursor.fetchmany(batch_rows(4 * len(schema))):  # Python's objects are several times larger
                yield pa.record_batch(list(map(pa.array, zip(*rows, strict=True))), schema.names).cast(schema)


def driver_for(url: str) -> Driver:
    return (Postgres if url.startswith("postgres") else Sqlite if url.startswith("sqlite") else DuckDb)(url)
