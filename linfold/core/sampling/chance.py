"""Random choices that depend on a seed and a row's position, never on how the rows are partitioned."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from linfold.core.types import Array, Floats, Ints, Mask

Keys = NDArray[np.uint64]


def key_of(*words: object) -> Keys:
    """A key for one stream of choices, the same in every process."""
    return np.frombuffer(blake2b(repr(words).encode(), digest_size=8).digest(), "<u8")


def mix(key: Keys, values: Array) -> Keys:
    """SplitMix64: independent 64-bit keys, one for each of the integers `values`."""
    bits: Keys = key + values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def uniform(key: Keys, values: Array) -> Floats:
    """A number in [0, 1) for each of the integers `values`."""
    return (mix(key, values) >> np.uint64(11)) * 2.0**-53


def one_per_window(key: Keys, ordinal: Ints, picks: Array | int, out_of: Array | int) -> tuple[Mask, Ints]:
    """Cut every `out_of` consecutive ordinals into `picks` windows, and pick one at random from each.

    Any run of rows from the start so holds its share to within one row, and no choice depends on a later
    row. Returns which ordinals are picked, and how many earlier ones are.
    """
    window = ordinal * picks // out_of
    divisor = np.maximum(picks, 1)
    first, end = -(-window * out_of // divisor), -(-(window + 1) * out_of // divisor)
    chosen = first + (uniform(key, window) * (end - first)).astype(np.int64)
    return (ordinal == chosen) & (np.asarray(picks) > 0), window + ((ordinal > chosen) & (np.asarray(picks) > 0))
