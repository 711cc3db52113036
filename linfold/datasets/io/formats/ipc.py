"""Arrow IPC (Feather) files, by record batch, and IPC streams, which can only be read from the start."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from linfold.datasets.io.files import File
from linfold.datasets.io.source import Batch, FileSource, batches_of, grouped_spans


class Ipc(FileSource):
    def __init__(self, file: File, is_stream: bool) -> None:
        self.is_stream = is_stream
        with file.open() as raw:
            reader = self._reader(raw, [])
        super().__init__(file, reader.schema, file.size)
        self.batches = 1 if is_stream else reader.num_record_batches

    def _reader(self, raw: Any, fields: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(raw, options=options)

    def spans(self, size: int) -> list[tuple[range, float]]:
        return grouped_spans([self.nbytes // max(self.batches, 1)] * self.batches, size)

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        with self.file.open() as raw:
            reader = self._reader(raw, [self.schema.get_field_index(name) for name in columns] or [0])
            for stored in reader if self.is_stream else map(reader.get_batch, span):
                yield from map(Batch, batches_of(stored.select(columns)))
