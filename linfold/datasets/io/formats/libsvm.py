"""LIBSVM text: a label, then `index:value` for each feature that is not zero."""

import codecs
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from linfold.datasets.cells.notation import Notation
from linfold.datasets.cells.text import matches
from linfold.datasets.io.formats.lines import Text, TextSource
from linfold.datasets.io.source import Batch
from linfold.errors import InputError

MOST_COLUMNS = 10**9
_NUMBER = Notation().pattern.replace("−", "")
_RECORD = rf"[^\s:]+(?:\s+\d{{1,9}}:{_NUMBER})*"
_IGNORED = r"#.*|\sqid:\S+"


def is_libsvm(head: bytes) -> bool:
    lines = head.removeprefix(codecs.BOM_UTF8)[: 1 << 16].decode(errors="replace").splitlines()[:50]
    records = (re.sub(_IGNORED, "", line).strip() for line in lines)
    first = next((record for record in records if len(record.split()) > 1 or "," in record), "")
    return bool(re.match(rf"[+-]?[\d.]+\s+\d+:{_NUMBER}(\s+\d+:|$)", first))


class Libsvm(TextSource):
    is_sparse = True

    def __init__(self, text: Text, head: bytes, label: str) -> None:
        body = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        super().__init__(text, head, pa.schema([(label, pa.string())]), body, delimiter=None)
        self.label = (label,)

    def parse(self, chunk: memoryview, columns: Sequence[str], place: Callable[[int], str]) -> Batch:
        """Sparse columns keep the file's own indices, since only all the rows show where they start."""
        raw = bytes(chunk).splitlines(keepends=True)
        text = pa.array([line.decode(errors="replace") for line in raw], pa.string())
        lines = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _IGNORED, ""))
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy())
        lines = lines.take(numbers)

        def refuse(row: int, complaint: str) -> InputError:
            return InputError(f"{place(sum(map(len, raw[: numbers[row]])))} {complaint}. Correct the line.")

        if not (is_valid := matches(lines, _RECORD)).all():
            raise refuse(int(is_valid.argmin()), "is not a label followed by index:value pairs")
        words = pc.ascii_split_whitespace(lines)
        pairs = pc.list_slice(words, 1)
        halves = pc.split_pattern(pairs.flatten(), ":")
        indices = pc.list_element(halves, 0).cast(pa.int32()).to_numpy(zero_copy_only=False, writable=True)
        values = pc.list_element(halves, 1).cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        sparse = csr_array((values, indices, pairs.offsets.to_numpy().copy()), (len(lines), MOST_COLUMNS))
        counts = np.diff(sparse.indptr)
        sparse.sum_duplicates()
        if (is_repeated := np.diff(sparse.indptr) < counts).any():
            raise refuse(int(is_repeated.argmax()), "gives an index twice")
        labels = pa.record_batch([pc.list_element(words, 0)], self.schema.names)
        return Batch(labels.select(columns), sparse=sparse)
