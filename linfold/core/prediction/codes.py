"""Code matrices: the one way that many classes become binary fits.

Row k is class k's word. Each column is a fit of its +1 classes against its −1 classes; 0 leaves a class out.
"""

from math import ceil, comb, log2, sqrt

import numpy as np

from linfold.core.recipe import Recipe
from linfold.core.types import Array, Ints
from linfold.errors import InputError

LARGEST_CODE = 20_000_000
"""Classes × columns."""
MOST_EXHAUSTIVE_CLASSES = 12
CANDIDATES = 48


def code_for(recipe: Recipe, classes: int, positive: int) -> Ints | None:
    """None where the model treats all classes at once."""
    if not isinstance(recipe.code, str | None):
        return checked(np.array(recipe.code), classes)
    if classes == 2:
        return np.where(np.arange(2) == positive, 1, -1).astype(np.int8)[:, None]
    if recipe.multiclass == "ovo":
        return one_vs_one(classes)
    if recipe.multiclass == "ovr":
        return one_vs_rest(classes)
    if recipe.multiclass == "native":
        return None
    if recipe.code == "exhaustive":
        return exhaustive(classes)
    length = None if recipe.code_size is None else max(int(recipe.code_size * classes), 1)
    return random_code(classes, length, recipe.code == "dense", recipe.seed)


def one_vs_rest(classes: int) -> Ints:
    return 2 * np.eye(classes, dtype=np.int8) - 1


def one_vs_one(classes: int) -> Ints:
    _limit(classes, comb(classes, 2))
    first, second = np.triu_indices(classes, 1)
    code = np.zeros((classes, len(first)), np.int8)
    code[first, np.arange(len(first))], code[second, np.arange(len(first))] = -1, 1
    return code


def exhaustive(classes: int) -> Ints:
    """Every way to cut the classes in two."""
    if classes > MOST_EXHAUSTIVE_CLASSES:
        raise InputError(
            f"An exhaustive code has 2^{classes - 1} − 1 columns for {classes} classes, and is limited to "
            f"{MOST_EXHAUSTIVE_CLASSES} classes: use the sparse or the dense code."
        )
    bits = np.arange(2 ** (classes - 1) - 1) + 2 ** (classes - 1)
    return np.array(2 * (bits >> np.arange(classes)[::-1, None] & 1) - 1, np.int8)


def random_code(classes: int, length: int | None, dense: bool, seed: int) -> Ints:
    """Grow a code by the random column that most separates the closest pairs of words.

    A sparse column sets two classes against two, which suits a linear fit; a short code takes more, to
    reach every pair. The code grows past `length` only until no two words agree throughout.
    """
    pairs = comb(classes, 2)
    length = length or (ceil(10 * log2(classes)) if dense else max(pairs, ceil(15 * log2(classes))))
    per_outcome = min(max(2, ceil(sqrt(2 * pairs / length))), classes // 2 + 1)
    _limit(classes, length)
    random, taken = np.random.default_rng(seed), set()
    columns: list[Array] = []
    urgency = 1 - np.eye(classes)  # falls fourfold each time that a pair is set against each other
    opposed, misses = np.eye(classes, dtype=bool), 0
    while (len(columns) < length and misses < 20) or not opposed.all():
        size = classes if dense else min(2 * per_outcome, classes)
        members = np.argpartition(random.random((CANDIDATES, classes)), size - 1)[:, :size]
        signs = random.choice([-1, 1], members.shape) if dense else np.resize([1, -1], size) + 0 * members
        if not dense and classes < 6:  # too few classes for enough columns of one shape
            signs[:, 2:] = random.integers(-1, 2, (CANDIDATES, size - 2))
        against = signs[:, :, None] * signs[:, None, :] < 0
        gains = np.sum(urgency[members[:, :, None], members[:, None, :]] * against, axis=(1, 2))
        misses += 1
        for best in np.argsort(-gains)[: np.count_nonzero(against.any(axis=(1, 2)))]:
            column = np.zeros(classes, np.int8)
            column[members[best]] = signs[best]
            if column.tobytes() not in taken and against[best].any():
                taken |= {column.tobytes(), (-column).tobytes()}
                columns.append(column)
                meeting = np.ix_(members[best], members[best])
                urgency[meeting] /= 1 + 3 * against[best]
                opposed[meeting] |= against[best]
                misses = 0
                break
    return np.column_stack(columns)


def checked(code: Array, classes: int) -> Ints:
    """A user's matrix, if it is a code."""
    if code.ndim != 2 or len(code) != classes or not code.size:
        raise InputError(f"The code matrix needs one row for each of the {classes} classes, not shape {code.shape}.")
    if not np.isin(code, (-1, 0, 1)).all():
        raise InputError(f"The code matrix may hold only -1, 0 and 1, not {code[~np.isin(code, (-1, 0, 1))][0]}.")
    code = code.astype(np.int8)
    for column in np.flatnonzero((code.max(axis=0) < 1) | (code.min(axis=0) > -1))[:1]:
        raise InputError(f"Column {column + 1} of the code matrix needs both a 1 and a -1 (0 leaves a class out).")
    upright = code * code[np.abs(code).argmax(axis=0), np.arange(code.shape[1])]
    for words, kind in ((code, "Row"), (upright.T, "Column")):
        _, first, same = np.unique(words, axis=0, return_index=True, return_inverse=True)
        for later in np.flatnonzero(first[same] != np.arange(len(words)))[:1]:
            how = "repeats" if kind == "Row" else "repeats or mirrors"
            raise InputError(f"{kind} {later + 1} of the code matrix {how} {kind.lower()} {first[same[later]] + 1}.")
    for row in np.flatnonzero(~code.any(axis=1))[:1]:
        raise InputError(f"Row {row + 1} of the code matrix is all 0, so its class could never be predicted.")
    return code


def _limit(classes: int, columns: int) -> None:
    if classes * columns > LARGEST_CODE:
        raise InputError(
            f"A code of {columns:,} columns for {classes} classes is past the limit of {LARGEST_CODE:,} entries: "
            "use native or ovr, or ecoc with a smaller code size."
        )
