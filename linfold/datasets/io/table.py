"""A table is the rows of some files, or of a frame, with their columns matched by name."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import accumulate, repeat
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from linfold.core.design.encoder import Dialect, Encoder, ReadOptions
from linfold.core.storage.cache import digest
from linfold.datasets.io.databases import is_database
from linfold.datasets.io.databases.snapshot import open_database
from linfold.datasets.io.files import REQUEST_THREADS, File
from linfold.datasets.io.formats.delimited import Delimited
from linfold.datasets.io.formats.delta import DeltaTable
from linfold.datasets.io.formats.frames import frame_source, is_frame
from linfold.datasets.io.formats.ipc import Ipc
from linfold.datasets.io.formats.json_lines import JsonLines
from linfold.datasets.io.formats.libsvm import Libsvm, is_libsvm
from linfold.datasets.io.formats.lines import Text
from linfold.datasets.io.formats.ndarray import Labels, Matrix, Npy, Stored, Zarr
from linfold.datasets.io.formats.parquet import Parquet
from linfold.datasets.io.listing import by_name, find_delta_table, find_files, find_files_and_links
from linfold.datasets.io.samples import PREFIX, load_sample
from linfold.datasets.io.selection import Filtered, Selection, candidates, folder_bounds, narrowed
from linfold.datasets.io.source import FileSource, Piece, Source, partition_bytes
from linfold.errors import InputError
from linfold.wording import counted, listed

if TYPE_CHECKING:  # sqlglot and DuckDB are loaded only for a condition
    from linfold.datasets.io.where.filters import Filter

type _Opening = Callable[[File], Source | Stored | None]

DEFAULT_LABEL = "y"
MAGIC_BYTES = 12
_DETECT, _UNKNOWN, _ALL = ReadOptions(), Dialect(), Selection()


@dataclass(frozen=True, eq=False)
class Table:
    sources: tuple[Source, ...]
    """In the order given, which predictions and the labels of arrays follow."""
    files: tuple[File, ...] = ()
    """Every file that it reads, those of labels too."""
    options: ReadOptions = field(default_factory=ReadOptions)
    cut_at: int | None = None
    """The bytes of a partition, where that must not depend on the table's size."""
    links: tuple[File, ...] = ()
    """Those that were left out, because they lead to one of the files again."""
    unread: tuple[File, ...] = ()
    """The data's other files: those that a condition rules out, or that of a database."""
    filtered: Filtered | None = None
    delta_version: int | None = None

    @property
    def notes(self) -> list[str]:
        links = f"Left out {counted(len(self.links), 'link')} to a file that is read anyway, such as"
        notes = [*self.sources[0].notes, *(f"{links} {link.location}." for link in self.links[:1])]
        if self.delta_version is not None:
            notes.append(f"Read version {self.delta_version} of the Delta Lake table.")
        return [*notes, self.filtered.note] if self.filtered else notes

    def no_rows(self, location: str) -> str:
        if self.filtered:
            return f"No row of the data meets --where {self.filtered.condition}. Check the condition."
        return f"There are no rows in {location}. Give data with rows."

    @cached_property
    def index(self) -> frozenset[str]:
        """The columns that were the index of a data frame."""
        return frozenset().union(*(source.index for source in self.sources))

    @cached_property
    def _holders(self) -> Counter[str]:
        return Counter(name for source in self.sources for name in {*source.schema.names, *source.keys})

    def is_in_all(self, column: str) -> bool:
        return self._holders[column] == len(self.sources)

    def is_further(self, column: str) -> bool:
        """Whether some files have added it, as opposed to having lost it: the first lacks it, or most do."""
        first = self.sources[0]
        return column not in (*first.schema.names, *first.keys) or 2 * self._holders[column] < len(self.sources)

    @cached_property
    def types(self) -> dict[str, list[pa.DataType]]:
        """The distinct types of each column among the sources, where Hive keys are text."""
        types: dict[str, dict[pa.DataType, None]] = {}
        for source in self.sources:
            stored = dict(zip(source.schema.names, source.schema.types, strict=True))
            for name in {**stored, **source.keys}:
                types.setdefault(name, {})[stored.get(name, pa.string())] = None
        return {name: list(kinds) for name, kinds in types.items()}

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.types)

    @property
    def target(self) -> tuple[str, ...]:
        """The label columns of formats that set them apart."""
        return self.sources[0].label

    @property
    def fingerprint(self) -> str:
        """Changes with any file, a table's version or rows, or the condition, but not when a folder moves."""
        versions: list[object] = [(f.name, f.size, f.stamp) for f in self.files]
        versions = versions or [(s.name, s.nbytes, s.stamp) for s in self.sources]
        versions += [
            part for part in (self.delta_version, self.filtered and self.filtered.condition) if part is not None
        ]
        return sha256(repr(versions).encode()).hexdigest()[:16]

    def version(self, source: Source, by_file: bool = True) -> str:
        """Changes with this source alone or, unless `by_file`, with any of them."""
        # An array's labels come from other files, by position, so it depends on them all.
        if by_file and isinstance(source, FileSource) and not isinstance(source, Matrix):
            file, rows = source.file, self.filtered.key(source) if self.filtered else []
            return digest([file.path if file.is_local else file.location, file.name, file.size, file.stamp, *rows])
        return digest([source.location, self.fingerprint, self.partition_bytes])

    def is_numeric(self, column: str) -> bool:
        return all(pa.types.is_floating(kind) or pa.types.is_integer(kind) for kind in self.types[column])

    def is_categorical(self, column: str) -> bool:
        return any(map(pa.types.is_dictionary, self.types[column]))

    def by_name(self) -> Table:
        """The same rows in an order that does not depend on how the files were listed."""
        return replace(self, sources=tuple(sorted(self.sources, key=by_name)))

    def require(self, columns: Iterable[str]) -> None:
        """Every source must have each column, once."""
        columns = list(columns)
        for source in self.sources:
            held = Counter([*source.schema.names, *(source.keys.keys() - source.schema.names)])
            for name in columns:
                if held[name] > 1:
                    raise InputError(f"{source.location} has {held[name]} columns named {name!r}. Rename one.")
                if not held[name]:
                    raise InputError(self._lacks(source, name, list(held)))

    def _lacks(self, source: Source, name: str, held: list[str]) -> str:
        folded = {other.casefold(): other for other in held}
        if close := difflib.get_close_matches(name.casefold(), folded, 1, 0.8):
            remedy = f"Did you mean {folded[close[0]]!r}?"
        elif name in self.types:
            remedy = "Other files have it: add it to this one, or leave out the file or the column."
        elif isinstance(source, Matrix) and not source.label:
            remedy = "An array's columns are x0, x1, ...; give its labels with --target-file."
        else:
            remedy = f"Its columns are {listed(held, 20)}."
        return f"{source.location} has no column {name!r}. {remedy}"

    def expect(self, columns: Iterable[str], needs_fingerprint: bool = True) -> None:
        """Call this before the first scan, or a database sends every column."""
        first = self.sources[0]
        matching = self.filtered.filters.get(first) if self.filtered else None
        first.expect([*columns, *(matching.columns if matching else ())], needs_fingerprint)

    def scan(self, columns: Sequence[str]) -> list[Piece]:
        """Lazy batches of these columns, in order. The pieces are the same whichever columns they are."""
        columns = list(dict.fromkeys(columns))
        self.require(columns)
        return [piece for source in self.sources for piece in self._pieces(source, columns)]

    def _pieces(self, source: Source, columns: list[str]) -> list[Piece]:
        if self.filtered is None or (matching := self.filtered.filters.get(source)) is None:
            return source.pieces(columns, self.partition_bytes)
        pieces = source.pieces(list(dict.fromkeys([*columns, *matching.columns])), self.partition_bytes)
        return [replace(piece, batches=piece.batches.then(matching)) for piece in pieces]

    @cached_property
    def partition_bytes(self) -> int:
        return self.cut_at or partition_bytes(sum(source.nbytes for source in self.sources))


def open_table(
    data: Any,
    options: ReadOptions = _DETECT,
    target: Sequence[str] = (),
    target_file: str | os.PathLike[str] | None = None,
    features: Sequence[str] = (),
    trained: Dialect = _UNKNOWN,
    selection: Selection = _ALL,
) -> Table:
    """Open a frame, or paths, folders, globs and URLs, reading only headers.

    A text file's header is the row that names `target` and `features`. In formats without names, `target`
    names the labels.
    """
    condition = None
    if selection.where is not None:
        from linfold.datasets.io.where.filters import Filter

        condition = Filter.of(selection.where, options.na_values or (), trained)
    paths = [] if is_frame(data) else [data] if isinstance(data, str | os.PathLike) else data
    patterns = [os.fspath(path) for path in paths]
    only = patterns[0] if len(patterns) == 1 else ""
    if any(map(is_database, patterns)):
        if not only or target_file:
            raise InputError("A database cannot be read together with other data. Join its tables with --query.")
        return _filtered(_database_table(only, options, selection), condition)
    if selection.table or selection.query:
        raise InputError(
            "--table and --query need a database's URL as the data: postgresql://host/name, sqlite:///path or "
            "duckdb:///path."
        )
    if is_frame(data):
        return _filtered(replace(frame_table(data), options=options), condition)
    if only.startswith(PREFIX):
        frame, label = load_sample(only)
        source = frame_source(frame, {}, only)
        source.label = (label,)
        return _filtered(Table((source,), options=options), condition)
    if only and not target_file and (folder := find_delta_table(only)):
        delta = DeltaTable.open(folder)
        files = delta.files
        wanted = candidates(condition, files, delta.bounds) if condition else dict.fromkeys(files)
        sources = tuple(_open_all(delta.read, list(wanted)))
        unread = tuple(file for file in files if file not in wanted)
        table = Table(sources, tuple(s.file for s in sources), options, unread=unread, delta_version=delta.version)
        return _filtered(table, condition, dict(zip(sources, wanted.values(), strict=True)))

    label_files = [] if target_file is None else find_files([os.fspath(target_file)])
    label_paths = {file.path for file in label_files}
    files, links = find_files_and_links(patterns)
    files = [file for file in files if file.path not in label_paths]
    opening = partial(_open, options=options, target=target, features=features, trained=trained)
    if condition and not label_files and (pruned := _by_folders(files, opening, condition)):
        return replace(pruned, options=options, links=tuple(links))
    return _filtered(
        replace(_file_table(files, label_files, opening, target), options=options, links=tuple(links)), condition
    )


def _database_table(url: str, options: ReadOptions, selection: Selection) -> Table:
    source = open_database(url, selection.table, selection.query, selection.where)
    return Table((source,), options=options, unread=tuple(find_files(source.driver.paths)))


def _by_folders(files: list[File], opening: _Opening, condition: Filter) -> Table | None:
    """Without opening the files that their folders rule out. None where the folders do not decide."""
    if not any(name in file.keys for file in files for name in condition.columns):
        return None
    wanted = candidates(condition, files, folder_bounds)
    table = _file_table(list(wanted), [], opening, ())
    sources = [source for source in table.sources if isinstance(source, FileSource)]
    # A file's own column counts, and may be finer than the folder's name, as a time is than its day.
    if any(name in s.keys and name in s.schema.names for s in sources for name in condition.columns):
        return None
    table = replace(table, unread=tuple(file for file in files if file not in wanted))
    return _filtered(table, condition, {source: wanted[source.file] for source in sources})


def _filtered(table: Table, condition: Filter | None, remaining: Mapping[Source, Filter | None] | None = None) -> Table:
    """`remaining` has the clauses that a source's partition has not settled."""
    if condition is None:
        return table
    table.require(condition.columns)
    clauses = {source: (remaining or {}).get(source) or condition for source in table.sources}
    sources, filtered = narrowed(condition.text, clauses, len(table.unread) * bool(table.files))
    gone = {source.file for source in set(table.sources).difference(sources) if isinstance(source, FileSource)}
    files = tuple(file for file in table.files if file not in gone)
    return replace(table, sources=tuple(sources), files=files, unread=(*table.unread, *gone), filtered=filtered)


def _open_all[T](opening: Callable[[File], T], files: Sequence[File]) -> list[T]:
    with ThreadPoolExecutor(1 if all(file.is_local for file in files) else REQUEST_THREADS) as pool:
        return list(pool.map(opening, files))


def _file_table(files: list[File], label_files: list[File], opening: _Opening, target: Sequence[str]) -> Table:
    opened = [source for source in _open_all(opening, files) if source is not None]
    if not opened:
        raise InputError(f"{files[0].location if files else 'The data'} is empty. Give a file with rows.")
    arrays = [array for array in opened if isinstance(array, Stored)]
    if len({isinstance(item, Stored) or (item.is_sparse and "sparse") for item in opened}) > 1:
        raise InputError("Tables, arrays and LIBSVM files cannot be read together. Give files of one kind.")
    if label_files and not arrays:
        raise InputError("--target-file is for .npy and Zarr data. Name a table's label column with --target.")
    if not arrays:
        sources = tuple(item for item in opened if isinstance(item, Source))
        return Table(sources, tuple(sorted(files, key=by_name)))
    labels = _labels([opening(file) for file in label_files], arrays, target) if label_files else None
    firsts = accumulate((array.rows for array in arrays), initial=0)
    return Table(tuple(map(Matrix, arrays, repeat(labels), firsts)), (*files, *label_files))


def open_for(
    encoder: Encoder,
    data: Any,
    options: ReadOptions = _DETECT,
    target_file: str | os.PathLike[str] | None = None,
    selection: Selection = _ALL,
) -> Table:
    """Open new data for a model, which lends its column names and settles what a file leaves open."""
    target = encoder.raw(target.name for target in encoder.targets)
    return open_table(data, _lent(encoder, options), target, target_file, encoder.inputs, encoder.dialect, selection)


def open_text_for(encoder: Encoder, content: bytes, name: str) -> Table:
    """The same for delimited UTF-8 text in memory."""
    text, options = Text(File(name, name, len(content), "", None, ""), "utf-8", content), _lent(encoder, _DETECT)
    target = encoder.raw(target.name for target in encoder.targets)
    source = Delimited(text, text.head(), options, [*target, *encoder.inputs], target, encoder.dialect)
    return Table((source,), options=options)


def _lent(encoder: Encoder, options: ReadOptions) -> ReadOptions:
    """A condition must find the same cells missing as it did in training."""
    na_values = tuple(dict.fromkeys([*(encoder.options.na_values or ()), *(options.na_values or ())]))
    return options.changed(columns=options.columns or encoder.options.columns, na_values=na_values or None)


def frame_table(frame: Any, extra: Mapping[str, Any] | None = None) -> Table:
    """A pandas, Polars, Arrow or Dask table, with `extra` columns such as labels, matched by position."""
    return Table((frame_source(frame, extra or {}),))


def _open(
    file: File, options: ReadOptions, target: Sequence[str], features: Sequence[str], trained: Dialect
) -> Source | Stored | None:
    """A file's first bytes give its format, whatever it is called. An empty file has none."""
    if file.is_folder:
        return Zarr(file)
    if file.name.endswith(".parquet") or (start := file.start(MAGIC_BYTES)).startswith(b"PAR1"):
        return Parquet(file)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return Ipc(file, is_stream=not start.startswith(b"ARROW1"))
    if start.startswith(b"\x93NUMPY"):
        return Npy(file)
    if start.startswith(b"SQLite f") or start[8:] == b"DUCK":
        url = f"{'duckdb' if start[8:] == b'DUCK' else 'sqlite'}:///{file.location}"
        raise InputError(f"{file.location} is a database. Name it as {url}, and give --table or --query.")
    if start.startswith(b"\x1f\x8b"):
        raise InputError(f"{file.location} is compressed with gzip. End its name with .gz.")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from linfold.datasets.io.formats.workbook import open_sheet

        return open_sheet(file, options, features, target, trained)

    text = Text.of(file, options.encoding, trained.encoding)
    head = text.head()
    words = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not words:
        return None
    if re.match(rb'\[\s*\{\s*"', words):
        raise InputError(f"{file.location} is one JSON array. Write it as JSON Lines, one object a line.")
    if re.match(rb'\{\s*["}]', words) or file.name.endswith((".jsonl", ".ndjson")):
        return JsonLines(text, head)
    if is_libsvm(head):
        return Libsvm(text, head, target[0] if target else DEFAULT_LABEL)
    return Delimited(text, head, options, [*target, *features], target, trained)


def _labels(opened: Sequence[Source | Stored | None], arrays: Sequence[Stored], names: Sequence[str]) -> Labels:
    stored = tuple(array for array in opened if isinstance(array, Stored))
    if len(stored) < len(opened):
        raise InputError("--target-file takes a .npy file or a Zarr array. Save the labels with numpy.save.")
    location, width = stored[0].file.location, stored[0].columns
    if (rows := sum(array.rows for array in stored)) != (expected := sum(array.rows for array in arrays)):
        raise InputError(f"{location} has {rows} labels for {expected} rows. Give one for each row.")
    if names and len(names) != width:
        raise InputError(f"{location} has {width} columns, but --target names {len(names)}. Name each once.")
    unnamed = [DEFAULT_LABEL] if width == 1 else [f"{DEFAULT_LABEL}{index}" for index in range(width)]
    return Labels(tuple(names or unnamed), stored)
