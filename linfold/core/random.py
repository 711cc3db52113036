"""Random choices that depend on a seed and a row's position, never on how the rows are partitioned."""

from hashlib import blake2b
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from linfold.core.jit import elementwise, kernel
from linfold.core.types import Array, Floats, Ints, Mask

Keys = NDArray[np.uint64]


def key_of(*words: object) -> Keys:
    """A key for one stream of choices, the same in every process."""
    return np.frombuffer(blake2b(repr(words).encode(), digest_size=8).digest(), "<u8")


@elementwise
def mix(key: Keys, values: Any) -> Keys:
    """SplitMix64: independent 64-bit keys, one for each of the integers `values`."""
    bits: Keys = key + np.uint64(values) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@elementwise
def uniform(key: Keys, values: Any) -> Floats:
    """A number in [0, 1) for each of the integers `values`."""
    return np.int64(mix(key, values) >> np.uint64(11)) * 2.0**-53  # type: ignore[return-value]


@elementwise
def one_per_window(key: Keys, ordinal: Any, picks: Any, out_of: Any) -> tuple[Mask, Ints]:
    """Cut every `out_of` consecutive ordinals into `picks` windows, and pick one at random from each.

    Any run of rows from the start so holds its share to within one row, and no choice depends on a later
    row. Returns which ordinals are picked, and how many earlier ones are.
    """
    window, divisor = ordinal * picks // out_of, np.maximum(picks, 1)
    first, end = -(-window * out_of // divisor), -(-(window + 1) * out_of // divisor)
    chosen = first + np.int64(uniform(key, window) * (end - first))
    return (ordinal == chosen) & (picks > 0), window + ((ordinal > chosen) & (picks > 0))


def hash_text(text: pa.Array) -> Keys:
    """Of strings without nulls, the same on every platform. Saved models depend on it, so it must never change."""
    return _hash(*text_buffers(text))


def text_buffers(text: pa.Array) -> tuple[Array, Ints]:
    """The bytes of strings, and where each starts and the last ends."""
    _, offsets, characters = text.buffers()
    ends = np.frombuffer(offsets or bytes(4), np.int32)[text.offset :][: len(text) + 1]
    return np.frombuffer(characters or b"", np.uint8).copy(), ends.copy()


@kernel
def _hash(characters: Array, ends: Ints) -> Keys:
    """FNV-1a, mixed so that the hashes are uniform."""
    hashes = np.empty(len(ends) - 1, np.uint64)
    for row in range(len(hashes)):
        bits = np.uint64(0xCBF29CE484222325)
        for at in range(ends[row], ends[row + 1]):
            bits = (bits ^ np.uint64(characters[at])) * np.uint64(0x100000001B3)
        hashes[row] = mix(bits, 1)  # type: ignore[arg-type]
    return hashes
