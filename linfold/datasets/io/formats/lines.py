"""Cuts a text file into runs of whole records, which any worker can find and read on its own."""

import codecs
import io
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import chardet
import numpy as np
import pyarrow as pa

from linfold.core.block import BLOCK_BYTES
from linfold.core.jit import kernel
from linfold.core.types import Array, Ints
from linfold.datasets.io.files import File
from linfold.datasets.io.source import Batch, FileSource, batch_rows, even_spans
from linfold.errors import InputError

HEAD_BYTES = 1 << 20
LONGEST_QUOTE = 1 << 20
CHUNK_BYTES = BLOCK_BYTES // 2
"""Parsing takes about five times this much memory."""

# With rarer ones on offer, a few accents among many digits are often put down to the wrong one.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949"
_LINE_END = re.compile(rb"[\r\n]+")
_SPACE, _LF, _CR = b" \n\r"


@dataclass(frozen=True)
class Text:
    """A file's characters as UTF-8 bytes; offsets count those."""

    file: File
    encoding: str
    content: bytes | None = field(default=None, repr=False)
    """In place of the file's own."""

    @staticmethod
    def of(file: File, encoding: str | None = None, legacy: str | None = None) -> Text:
        """`legacy` is the encoding of similar files, for one that proves not to be Unicode."""
        detect = partial(chardet.detect, max_bytes=HEAD_BYTES, include_encodings=_ENCODINGS.split())
        name = encoding or detect(file.start(HEAD_BYTES))["encoding"]
        if legacy and not encoding and not (name or "").lower().startswith(("ascii", "utf")):
            name = legacy
        if name is None:
            raise InputError(f"{file.location} is not text, Parquet, Arrow or .npy. Save it as one of these.")
        try:
            return Text(file, codecs.lookup(name).name.removesuffix("-sig").replace("ascii", "utf-8"))
        except LookupError:
            raise InputError(f"There is no encoding {name!r}. Give --encoding a name like cp1252.") from None

    @property
    def is_seekable(self) -> bool:
        is_stream = self.content is not None or self.file.is_compressed or self.file.is_web
        return self.encoding == "utf-8" and self.file.size > 0 and not is_stream

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.file.open(in_order=True) if self.content is None else io.BytesIO(self.content) as raw:
            try:
                yield raw if self.encoding == "utf-8" else _Recoded(raw, self.encoding)
            except UnicodeError:
                raise self.misencoded() from None

    def head(self) -> bytes:
        """The first megabyte or so, as whole lines; more if it takes that to hold a few."""
        with self.open() as stream:
            head = b""
            while more := stream.read(HEAD_BYTES):
                head += bytes(more)
                if len(head) >= HEAD_BYTES and _line_ends(head).max() > 2:
                    return head[: max(head.rfind(_LF), head.rfind(_CR)) + 1]
        return head

    def whole(self) -> str:
        """Of a small file."""
        with self.open() as stream:
            return b"".join(iter(partial(stream.read, HEAD_BYTES), b"")).decode("utf-8-sig")

    def misencoded(self) -> InputError:
        return InputError(
            f"{self.file.location} is not {self.encoding} text throughout. Name its encoding with "
            "--encoding (Excel on Windows writes cp1252), or save it as UTF-8."
        )

    def place(self, offset: int) -> str:
        """The file and the line that holds the byte at `offset`."""
        ends = np.zeros(2, np.int64)
        with self.open() as stream:
            while offset and (chunk := stream.read(min(offset, BLOCK_BYTES))[:offset]):
                ends += _line_ends(chunk)
                offset -= len(chunk)
        return f"{self.file.location}, line {ends.max() + 1}"


def _line_ends(text: bytes) -> Ints:
    """How many line feeds and returns it has. `bytes.count` would be a third of the time to open a file."""
    return np.array([np.count_nonzero(np.frombuffer(text, np.uint8) == mark) for mark in (_LF, _CR)])


class _Recoded:
    def __init__(self, raw: Any, encoding: str) -> None:
        self.characters: io.TextIOWrapper = io.TextIOWrapper(raw, encoding, newline="")

    def read(self, size: int) -> bytes:
        return str.encode(self.characters.read(size))


class TextSource(FileSource):
    """Spans are ranges of bytes; each begins and ends at the first record boundary after its ends."""

    is_costly = True
    is_text = True

    def __init__(
        self, text: Text, head: bytes, schema: pa.Schema, body: int, delimiter: str | None, quote: str | None = None
    ) -> None:
        """Records start at byte `body`. With a `quote`, fields may hold line breaks."""
        super().__init__(text.file, schema, text.file.size)
        self.text, self.body, self.delimiter, self.quote = text, body, delimiter, quote
        self.row_bytes = len(head) // (int(_line_ends(head).max()) + 1) + 1
        self.chunk_bytes = min(max(self.row_bytes * batch_rows(len(schema)), HEAD_BYTES), CHUNK_BYTES)
        if not text.encoding.startswith("utf"):
            self.legacy_encoding = text.encoding
            self.notes.append(f"Read {self.location} as {text.encoding}; --encoding names another.")

    @abstractmethod
    def parse(self, chunk: memoryview, columns: Sequence[str], place: Callable[[int], str]) -> Batch:
        """The records in `chunk`; `place` turns an offset within it into a file and line."""

    def check_quoted(self, lines: bytes, place: Callable[[], str]) -> None:
        """Sees the lines of a quoted field that has delimiters enough to be several records."""

    def spans(self, size: int) -> list[tuple[range, float]]:
        if not self.text.is_seekable:
            return [(range(max(self.nbytes, 1)), np.inf)]
        return even_spans(self.nbytes, min(size, 8 * self.chunk_bytes))

    def read(self, columns: Sequence[str], span: range) -> Iterator[Batch]:
        # Where every column is asked for, a blank last row may be a record whose values are all missing.
        for offset, chunk in self._chunks(span, trims_end=len(columns) < len(self.schema)):
            yield self.parse(chunk, columns, lambda at, offset=offset: self.text.place(offset + at))  # type: ignore[misc]

    def _chunks(self, span: range, trims_end: bool) -> Iterator[tuple[int, memoryview]]:
        with self.text.open() as stream:
            offset, left = 0, float("inf")
            if self.text.is_seekable:
                offset = self._boundary(stream, span.start)
                left = self._boundary(stream, span.stop) - offset
                stream.seek(offset)
            buffer = bytearray()
            while True:
                more = stream.read(int(min(self.chunk_bytes, left))) if left > 0 else b""
                left -= len(more)
                buffer += more
                if (header := min(self.body - offset, len(buffer))) > 0:
                    del buffer[:header]
                    offset += header
                is_last = not more or left <= 0
                end = self._whole_records(buffer, offset, is_last)
                filled = self._before_blank_rows(buffer, end) if trims_end else end
                if filled < end and (not is_last or self._is_blank_to_the_end(stream)):
                    end = filled
                if end:
                    yield offset, memoryview(buffer)[:end]
                if is_last:
                    return
                buffer, offset = buffer[end:], offset + end

    @property
    def _blanks(self) -> bytes:
        return f" \t\r\n\x1a{self.delimiter or ''}".encode()

    def _before_blank_rows(self, buffer: bytearray, end: int) -> int:
        """Spreadsheets end files with rows of delimiters alone. Unlike those between records, they are no rows."""
        tail = max(end - 4096, 0)  # spares a copy of the whole buffer
        kept = len(buffer[tail:end].rstrip(self._blanks))
        filled = tail + kept if kept else len(buffer[:tail].rstrip(self._blanks))
        line_end = _LINE_END.search(buffer, filled, end)
        return filled and (line_end.end() if line_end else end)

    def _is_blank_to_the_end(self, stream: Any) -> bool:
        return not any(more.strip(self._blanks) for more in iter(partial(stream.read, 1 << 16), b""))

    def _whole_records(self, buffer: bytearray, offset: int, is_last: bool) -> int:
        """How many bytes of `buffer`, which starts at a record, are whole records."""
        if self.quote is None or self.quote.encode() not in buffer:
            return len(buffer) if is_last else buffer.rfind(_LF) + 1 or buffer.rfind(_CR) + 1
        ends, crowded, opened, is_broken = self._scan(buffer, False, is_last)
        for record in crowded.tolist():
            start, stop = int(ends[record - 1]) if record else 0, ends[record] if record < len(ends) else len(buffer)
            if record < len(ends) or (is_last and not is_broken):
                self.check_quoted(bytes(buffer[start:stop]), partial(self.text.place, offset + start))
        if is_broken:
            raise InputError(
                f"{self.text.place(offset + opened)}: a quote is not closed, or its field is longer than 1 MB. Close "
                "it, and write a quote within a quoted field twice. If quotes are ordinary text, give --quote none."
            )
        return len(buffer) if is_last else int(ends[-1]) if len(ends) else 0

    def _scan(self, text: bytearray, is_quoted: bool, is_last: bool) -> tuple[Ints, Ints, int, bool]:
        marks = map(ord, (self.delimiter or "", self.quote or ""))
        return _scan(np.frombuffer(text, np.uint8), next(marks), next(marks), len(self.schema), is_quoted, is_last)

    def _boundary(self, stream: Any, offset: int) -> int:
        """The start of a record soon after `offset`, found without reading what comes before it.

        A line break may lie inside quotes or not. Reading on under both assumptions, either one proves
        impossible or both come to agree on where a record ends.
        """
        if offset <= self.body or offset >= self.nbytes:
            return min(max(offset, self.body), self.nbytes)
        for size in (LONGEST_QUOTE << shift >> 4 for shift in count(0, 5)):
            stream.seek(offset)
            window: bytes = stream.read(size)
            line = window.find(_LF) + 1 or window.find(_CR) + 1
            is_last = len(window) < size
            if line and (start := self._record_start(window[line:], is_last)) is not None:
                return offset + line + start
            if is_last:
                break
        return self.nbytes

    def _record_start(self, lines: bytes, is_last: bool) -> int | None:
        if self.quote is None:
            return 0
        if self.quote.encode() not in lines:
            return 0 if is_last or len(lines) > LONGEST_QUOTE else None
        (outside, _, _, is_inside), (inside, _, _, is_outside) = (
            self._scan(bytearray(lines), is_quoted, is_last) for is_quoted in (False, True)
        )
        if len(agreed := np.intersect1d(outside, inside, assume_unique=True)):
            return int(agreed[0])
        return 0 if is_outside else int(inside[0]) if is_inside and len(inside) else None


@kernel
def _scan(
    text: Array, delimiter: int, quote: int, width: int, is_quoted: bool, is_last: bool
) -> tuple[Ints, Ints, int, bool]:
    """Where records end; which of them quote lines with a record's delimiters; where a quote that is still open
    began, or −1; and whether that quote is broken.

    A quote is broken when it runs too far, or to the end of the last text, or over a line break to one that
    no delimiter follows, since that one opens a later field. Quotes that follow padding are moved to the
    front of their field, where Arrow needs them.
    """
    ends, crowded = np.empty(len(text), np.int64), np.empty(len(text) // 3 + 1, np.int64)
    found, field, opened, breaks = 0, 0, 0 if is_quoted else -1, int(is_quoted)
    at = crowds = delimiters = 0
    while at < len(text):
        byte = text[at]
        if opened >= 0:
            following = text[at + 1] if at + 1 < len(text) else _LF
            if at - opened >= LONGEST_QUOTE:
                return ends[:found], crowded[:crowds], opened, True
            if byte != quote:
                breaks += byte in (_LF, _CR) and following not in (_LF, _CR)
                delimiters += byte == delimiter
            elif following == quote:
                at += 1
            elif breaks and following != delimiter and following > _SPACE:
                return ends[:found], crowded[:crowds], opened, True
            else:
                if breaks and delimiters >= breaks * (width - 1):
                    crowded[crowds] = found
                    crowds += 1
                opened, field = -1, -1
        elif byte == delimiter:
            field = at + 1
        elif byte in (_LF, _CR):
            ends[found] = field = at + 1
            found += 1
        elif byte == quote and field >= 0:
            text[at], text[field] = text[field], byte
            opened, breaks, delimiters = field, 0, 0
        elif byte != _SPACE:
            field = -1
        at += 1
    return ends[:found], crowded[:crowds], opened, is_last and opened >= 0
