"""CSV and its relatives. Arrow splits the fields, which stay text until their column's role is known."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from linfold.core.model.encoder import ReadOptions
from linfold.datasets.formats.header import find_header, find_notation
from linfold.datasets.formats.lines import LONGEST_QUOTE, Text, TextSource
from linfold.datasets.source import Batch
from linfold.errors import InputError

_ALIGNING_SPACES = re.compile(rb"(?<![^ \r\n]) +| +(?![^\r\n])")
_TOTAL = re.compile(r"(?i)\s*((grand )?totals?|sum|summe|gesamt|合计|总计):?\s*")


class Delimited(TextSource):
    def __init__(
        self, text: Text, head: bytes, options: ReadOptions, wanted: Collection[str], target: Collection[str]
    ) -> None:
        raw = head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        try:
            lines = [line.decode() for line in raw]
        except UnicodeError:
            raise text.misencoded() from None
        header = find_header(lines, options, wanted, target, text.file.location)
        schema = pa.schema([(name, pa.string()) for name in header.names])
        super().__init__(text, head, schema, len(head) - sum(map(len, raw[header.lines :])), header.delimiter)
        self.notation = find_notation(lines, header, options.decimal)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        batch = None
        for batch in super().read(columns, span):
            yield batch
        if batch is not None and span.stop >= self.nbytes:
            self._refuse_totals(batch.columns)

    def parse(self, chunk: memoryview, columns: Sequence[str], place: Callable[[int], str]) -> Batch:
        uneven: list[Any] = []

        def skip_if_blank(row: Any) -> str:
            if not row.text.strip(f' \t\x1a"{self.delimiter}'):
                return "skip"
            uneven.append(row)
            return "error"

        included = list(dict.fromkeys([*columns, self.schema.names[0]]))  # where a row of totals says so
        records = memoryview(_ALIGNING_SPACES.sub(b"", chunk)) if self.delimiter == " " else chunk
        try:
            table = csv.read_csv(
                pa.py_buffer(records or b"\n"),
                csv.ReadOptions(
                    column_names=self.schema.names,
                    use_threads=not self.text.is_seekable,  # the whole file is then one task
                    block_size=max(8 * self.row_bytes, 2 * LONGEST_QUOTE),
                ),
                csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(included, pa.string()),
                    include_columns=included,
                    check_utf8=np.frombuffer(chunk, np.uint8).max(initial=0) > 127,  # cell by cell, it is slow
                ),
            )
        except pa.ArrowInvalid as error:
            if uneven:
                raise self._uneven(uneven[0], place(_offset(uneven[0].text, records, chunk))) from None
            if "UTF8" in str(error):
                raise self.text.misencoded() from None
            raise InputError(f"{place(0)} or later is not a table: {error}. Check --delimiter.") from None
        fields = pa.record_batch([column.combine_chunks() for column in table.columns], included)
        return Batch(fields, notation=self.notation, has_blank_rows=True)

    def _uneven(self, row: Any, place: str) -> InputError:
        return InputError(
            f"{place} has {row.actual_columns} fields, not "
            f"{row.expected_columns}: {row.text[:80]!r}. Correct or delete the line, and quote any field "
            f"that holds {self.delimiter!r}."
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
