"""CSV and its relatives. Arrow splits the fields, which stay text until their column's role is known."""

import codecs
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from linfold.core.design.encoder import Dialect, ReadOptions
from linfold.datasets.cells.notation import ANY_NUMBER
from linfold.datasets.cells.text import NUMBER_MARKERS
from linfold.datasets.io.formats.header import find_header, find_notation
from linfold.datasets.io.formats.lines import LONGEST_QUOTE, Text, TextSource
from linfold.datasets.io.source import Batch
from linfold.errors import InputError

_ALIGNING_SPACES = re.compile(rb"(?<![^ \r\n]) +| +(?![^\r\n])")
_TOTAL = re.compile(r"(?i)\s*((grand )?totals?|sum|summe|gesamt|合计|总计):?\s*")
_NUMBER, _UNKNOWN = re.compile(ANY_NUMBER), Dialect()


class Delimited(TextSource):
    def __init__(
        self,
        text: Text,
        head: bytes,
        options: ReadOptions,
        wanted: Collection[str],
        target: Collection[str],
        trained: Dialect = _UNKNOWN,
    ) -> None:
        raw = head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        try:
            lines = [line.decode() for line in raw]
        except UnicodeError:
            raise text.misencoded() from None
        header = find_header(lines, options, wanted, target, text.file.location, trained)
        schema = pa.schema([(name, pa.string()) for name in header.names])
        super().__init__(
            text, head, schema, len(head) - sum(map(len, raw[header.lines :])), header.delimiter, header.quote
        )
        self.header = header
        self.notation = find_notation(lines, header, options.decimal, wanted, trained)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        batch = None
        for batch in super().read(columns, span):
            yield batch
        if batch is not None and span.stop >= self.nbytes:
            self._refuse_totals(batch.columns)

    def parse(self, chunk: memoryview, columns: Sequence[str], place: Callable[[int], str]) -> Batch:
        # A row of totals says so in its first column, and a repeat of the header in the first with a name.
        written, names = self.header.written, self.schema.names
        named = next((name for name, cell in zip(names, written, strict=False) if cell), names[0])
        fields, short = self._split(chunk, list(dict.fromkeys([*columns, names[0], named])), place)
        repeats = self._repeats(chunk, fields[named], place)
        if repeats:
            fields = fields.filter(~np.isin(np.arange(fields.num_rows), repeats))
        return Batch(fields, notation=self.notation, has_blank_rows=True, headers=len(repeats) + short)

    def _repeats(self, chunk: memoryview, firsts: pa.Array, place: Callable[[int], str]) -> list[int]:
        """The rows that are the header again, as where files were joined end to end."""
        rows = pc.indices_nonzero(pc.is_in(firsts, self._spellings))
        if not len(rows):
            return []
        header, repeats = self._bare(self.header.written), []
        columns = [cells.take(rows).to_pylist() for cells in self._split(chunk, None, place)[0].columns]
        for row, *cells in zip(rows.to_pylist(), *columns, strict=True):
            names, bare = {pair for pair in enumerate(cells) if pair[1] in self.header.written}, self._bare(cells)
            if not self.header.numeric and names and names <= self.header.values:
                continue
            if bare == header:
                repeats.append(row)
            elif self.header.numeric and self._has_numbers(cells):
                continue
            elif len(set(bare) & set(header)) > max(len(header) / 2, 1):
                raise InputError(
                    f"{self.location} has a second header, with other columns or another order, as where files were "
                    "joined. Give those files one by one, and their columns will be matched by name."
                )
        return repeats

    def _has_numbers(self, cells: Sequence[str]) -> bool:
        """Whether they are numbers, or missing, wherever the first rows have numbers."""
        numbers = (cells[index].strip(f" {self.quote}") for index in self.header.numeric)
        return all(not cell or cell in NUMBER_MARKERS or _NUMBER.fullmatch(cell) for cell in numbers)

    @cached_property
    def _spellings(self) -> pa.Array:
        """What a header's first named cell may be. Numbers, such as years, are too common as values."""
        names = [name for name in self.header.written if name]
        names = [*names[:1], *(name for name in names[1:] if not _NUMBER.fullmatch(name))]
        cases = {case for name in names for case in (name, name.lower(), name.upper(), name.title())}
        forms = ("{}", "{} ", " {}", " {} ", "\ufeff{}", "\ufeff{} ", '\ufeff"{}"')
        return pa.array([form.format(name) for name in cases for form in forms], pa.string())

    def _bare(self, cells: Sequence[str]) -> list[str]:
        trimmed = (unicodedata.normalize("NFC", cell).strip(f"\ufeff \t{self.quote or ''}") for cell in cells)
        return [cell.casefold() for cell in trimmed if cell]

    def check_quoted(self, lines: bytes, place: Callable[[], str]) -> None:
        """Two stray quotes would make one field of all the records between them."""
        rows = [line.decode(errors="replace") for line in lines.splitlines() if line.strip()]
        if not self.header.is_quote_named and sum(map(self._is_record, rows)) >= max(2, len(rows) - 1):
            raise InputError(
                f"{place()}: a quote makes one field of {len(rows)} lines that look like records. If quotes are "
                "ordinary text in this file, give --quote none; if the field is meant, give --quote '\"'."
            )

    def _is_record(self, line: str) -> bool:
        cells = line.split(None if self.delimiter == " " else self.delimiter)
        return len(cells) == len(self.schema) and self._has_numbers(cells)

    def _split(
        self, chunk: memoryview, included: Sequence[str] | None, place: Callable[[int], str]
    ) -> tuple[pa.RecordBatch, int]:
        """The fields, and how many repeats of a header that is one field short were skipped."""
        uneven: list[Any] = []
        short: list[Any] = []

        def skip_if_blank(row: Any) -> str:
            if not row.text.strip(f' \t\x1a"{self.delimiter}'):
                return "skip"
            if self._bare(row.text.split(self.delimiter)) == self._bare(self.header.written):
                short.append(row)
                return "skip"
            uneven.append(row)
            return "error"

        records = memoryview(_ALIGNING_SPACES.sub(b"", chunk)) if self.delimiter == " " else chunk
        try:
            table = csv.read_csv(
                pa.py_buffer(records or b"\n"),
                csv.ReadOptions(
                    column_names=self.schema.names,
                    use_threads=not self.text.is_seekable,  # the whole file is then one task
                    block_size=max(8 * self.row_bytes, 2 * LONGEST_QUOTE),
                ),
                csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quote or False,
                    newlines_in_values=True,
                    invalid_row_handler=skip_if_blank,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(included or self.schema.names, pa.string()),
                    include_columns=included,
                    check_utf8=np.frombuffer(chunk, np.uint8).max(initial=0) > 127,  # cell by cell, it is slow
                ),
            )
        except pa.ArrowInvalid as error:
            if uneven:
                raise self._uneven(uneven[0], place(_offset(uneven[0].text, records, chunk))) from None
            if "UTF8" in str(error):
                raise self.text.misencoded() from None
            raise InputError(f"{place(0)} or later is not a table: {str(error)!r}. Check --delimiter.") from None
        return pa.record_batch([column.combine_chunks() for column in table.columns], table.column_names), len(short)

    def _uneven(self, row: Any, place: str) -> InputError:
        stray = " If quotes are ordinary text here, give --quote none." if self.quote and self.quote in row.text else ""
        return InputError(
            f"{place} has {row.actual_columns} fields, not {row.expected_columns}: {row.text[:80]!r}. Correct or "
            f"delete the line, and quote any field that holds {self.delimiter!r}.{stray}"
        )

    def _refuse_totals(self, fields: pa.RecordBatch) -> None:
        """Nothing else would show that a spreadsheet's row of sums had been taken for a record."""
        for cells in fields.columns if fields.num_rows > 3 else ():
            last = next(filter(None, reversed(cells[-5:].to_pylist())), "")
            if _TOTAL.fullmatch(last) and pc.sum(pc.equal(cells, last)).as_py() == 1:
                raise InputError(f"{self.location} ends with a row of totals ({last!r}). Delete that row.")


def _offset(row: str, records: memoryview, chunk: memoryview) -> int:
    """Where a row of the parsed `records` starts in the `chunk` that they came from, line for line."""
    found = re.search(rb"(?<![^\r\n])" + re.escape(row.encode()) + rb"(?![^\r\n])", records)
    lines = len(bytes(records[: found.start() if found else 0]).splitlines())
    return sum(map(len, bytes(chunk).splitlines(keepends=True)[:lines]))
