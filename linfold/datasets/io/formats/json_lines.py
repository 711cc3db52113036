"""JSON Lines: one object a line. The columns are the keys of the first records."""

import codecs
import re
from collections.abc import Callable, Sequence

import pyarrow as pa
from pyarrow import json

from linfold.datasets.io.formats.lines import Text, TextSource
from linfold.datasets.io.source import Batch, no_columns
from linfold.errors import InputError


class JsonLines(TextSource):
    def __init__(self, text: Text, head: bytes) -> None:
        records = head.removeprefix(codecs.BOM_UTF8)
        schema = _records(memoryview(records), None, text.place).schema
        super().__init__(text, head, schema, len(head) - len(records), delimiter=None)
        # Arrow takes text that looks like a time for one, in each chunk anew, which would respell it.
        strings = [field.name for field in schema if field.type in (pa.string(), pa.timestamp("s"))]
        self.strings = pa.schema([(name, pa.string()) for name in strings])
        self.schema = pa.schema(self.strings.field(f.name) if f.name in strings else f for f in schema)

    def parse(self, chunk: memoryview, columns: Sequence[str], place: Callable[[int], str]) -> Batch:
        table = _records(chunk, self.strings, place)
        if late := [name for name in table.column_names if self.schema.get_field_index(name) < 0]:
            raise InputError(
                f"{place(0)} or later: the key {late[0]!r} is absent from the file's first megabyte, which "
                "sets its columns. Add it to the first record; null will do."
            )
        fields = no_columns(table.num_rows)
        for name in columns:
            cells = table[name].combine_chunks() if name in table.column_names else pa.nulls(table.num_rows)
            fields = fields.append_column(name, cells)
        return Batch(fields)


def _records(chunk: memoryview, schema: pa.Schema | None, place: Callable[[int], str]) -> pa.Table:
    try:
        return json.read_json(
            pa.BufferReader(pa.py_buffer(chunk)),
            json.ReadOptions(use_threads=False, block_size=len(chunk) + 1),
            json.ParseOptions(explicit_schema=schema),
        )
    except pa.ArrowInvalid as error:
        reason, _, row = str(error).removeprefix("JSON parse error: ").partition(" in row ")
        starts = [record.start() for record in re.finditer(rb"\S.*", chunk)]
        where = place(starts[int(row)]) if row.isdecimal() and int(row) < len(starts) else f"{place(0)} or later"
        raise InputError(
            f"{where} is not valid JSON Lines: {reason.rstrip('.')!r}. Write one object a line, with one type for "
            "each key."
        ) from None
