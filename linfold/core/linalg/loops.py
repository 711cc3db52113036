"""The compiled loops behind tiles.

Compressed rows are (starts, slots, values): row `i` has `values[k]` in column `slots[k]` for
`starts[i] ≤ k < starts[i + 1]`, with slots rising. Unsigned indices spare Numba's test for negative ones.
"""

import numpy as np

from linfold.core.jit import kernel, prefetch, strict_kernel
from linfold.core.types import Array, Floats, Ints

Compressed = tuple[Ints, Ints, Floats]

TRANSPOSED_ROWS = 32
ROWS_AHEAD, LINE_BYTES, LINES_AHEAD = 6, 64, 8


@strict_kernel
def gather(source: Array, rows: Ints, shifts: Floats, groups: Ints, out: Floats) -> None:
    """Fill the last columns of out[i] with source[rows[i]] − shifts[groups[i]]."""
    columns = source.shape[1]
    lead = out.shape[1] - columns
    if source.strides[0] >= source.strides[1]:
        for i in range(len(rows)):
            # The processor foresees the rest of a long row, but not which row comes next.
            ahead = np.int64(source.ctypes.data) + rows[min(i + ROWS_AHEAD, len(rows) - 1)] * source.strides[0]
            for line in range(min(source.strides[0] // LINE_BYTES, LINES_AHEAD) + 1):
                prefetch(ahead + line * LINE_BYTES)
            row, shift, into = source[rows[i]], shifts[groups[i]], out[i, lead:]
            for j in range(columns):
                into[j] = row[j] - shift[j]
        return
    # Column-major: read each column in runs, while the rows being written stay in the nearest cache.
    for start in range(0, len(rows), TRANSPOSED_ROWS):
        ahead = np.int64(source.ctypes.data) + rows[min(start + 2 * TRANSPOSED_ROWS, len(rows) - 1)] * source.strides[0]
        for j in range(columns):
            for line in range(TRANSPOSED_ROWS * 8 // LINE_BYTES):  # the processor follows only a few columns by itself
                prefetch(ahead + j * source.strides[1] + line * LINE_BYTES)
            column, at = source[:, j], np.uint64(lead + j)
            for k in range(np.uint64(start), np.uint64(min(start + TRANSPOSED_ROWS, len(rows)))):
                out[k, at] = column[np.uint64(rows[k])] - shifts[np.uint32(groups[k]), j]


@kernel
def compress(rows: Ints, codes: Ints, first_slots: Ints, indptr: Ints, indices: Ints, data: Array) -> Compressed:
    """The chosen rows' level codes, then their entries of a CSR matrix, as compressed rows."""
    coded = len(first_slots) - 1
    total = coded * len(rows)
    for row in rows:
        total += indptr[row + 1] - indptr[row]
    starts, slots, values = np.empty(len(rows) + 1, np.uint64), np.empty(total, np.uint32), np.empty(total)
    at = starts[0] = np.uint64(0)
    for i in range(len(rows)):
        row = rows[i]
        for j in range(coded):
            slots[at], values[at] = first_slots[j] + codes[row, j], 1.0
            at += np.uint64(1)
        for k in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            slots[at], values[at] = first_slots[coded] + indices[k], data[k]
            at += np.uint64(1)
        starts[i + 1] = at
    return starts, slots, values


@kernel
def add_times(starts: Ints, slots: Ints, values: Floats, coef: Floats, out: Floats) -> None:
    if out.shape[1] == 1:
        vector = coef.reshape(-1)
        for i in range(len(out)):
            total = 0.0
            for k in range(starts[i], starts[i + 1]):
                total += values[k] * vector[slots[k]]
            out[i, 0] += total
        return
    for i in range(len(out)):
        for k in range(starts[i], starts[i + 1]):
            for m in range(out.shape[1]):
                out[i, m] += values[k] * coef[slots[k], m]


@kernel
def add_transposed_times(starts: Ints, slots: Ints, values: Floats, factors: Floats, out: Floats) -> None:
    if out.shape[1] == 1:
        vector = out.reshape(-1)
        for i in range(len(factors)):
            factor = factors[i, 0]
            for k in range(starts[i], starts[i + 1]):
                vector[slots[k]] += values[k] * factor
        return
    for i in range(len(factors)):
        for k in range(starts[i], starts[i + 1]):
            for m in range(out.shape[1]):
                out[slots[k], m] += values[k] * factors[i, m]


@kernel
def add_grams(
    starts: Ints, slots: Ints, values: Floats, dense: Floats, weights: Floats, columns: Floats, tail: Floats
) -> None:
    """Add the entries of the weighted Gram matrices that involve a compressed column."""
    head, size = np.uint64(columns.shape[2]), np.uint64(min(dense.shape[1], columns.shape[2]))
    for m in range(weights.shape[1]):
        gram, diagonal = columns[m].reshape(-1), tail[m]
        for i in range(len(dense)):
            row, weight, past_head = dense[i], weights[i, m], starts[i]
            for k in range(starts[i], starts[i + 1]):
                at, weighted = slots[k] * head, weight * values[k]
                if slots[k] < head:
                    past_head = k + np.uint64(1)
                else:
                    diagonal[slots[k] - head] += weighted * values[k]
                for j in range(size):
                    gram[at + j] += weighted * row[j]
                for earlier in range(starts[i], past_head):
                    gram[at + slots[earlier]] += weighted * values[earlier]


@kernel
def add_squares(dense: Floats, weights: Floats, out: Floats) -> None:
    for m in range(weights.shape[1]):
        into = out[m]
        for i in range(len(dense)):
            weight, row = weights[i, m], dense[i]
            for j in range(len(row)):
                into[j] += weight * row[j] * row[j]


@kernel
def scale_rows(dense: Floats, factors: Floats, out: Array) -> None:
    for i in range(len(dense)):
        factor = factors[i]
        for j in range(dense.shape[1]):
            out[i, j] = dense[i, j] * factor


@kernel
def transpose(source: Floats, out: Array) -> None:
    for start in range(0, len(source), 16):
        for j in range(source.shape[1]):
            for i in range(np.uint64(start), np.uint64(min(start + 16, len(source)))):
                out[j, i] = source[i, j]


@kernel
def add_weighted_dots(columns: Array, weights: Array, rows: int, weighted: Array, out: Floats) -> None:
    """out[k, j × len(weights) + m] += Σᵢ weights[m, i] columns[j, i] columns[k, i], at least for k ≤ j.

    Four weighted columns meet three plain ones at a time, so that twelve sums stay in the processor's registers.
    Hence `columns` ends with two spare rows, and `out` has as many, and three spare columns.
    """
    count = len(weights) * (len(columns) - 2)
    for first in range(0, count, 4):
        for at in range(min(4, count - first)):
            j, m = divmod(first + at, len(weights))
            for i in range(rows):
                weighted[at, i] = weights[m, i] * columns[j, i]
        for k in range(0, j + 1, 3):
            ax = ay = az = bx = by = bz = cx = cy = cz = dx = dy = dz = columns.dtype.type(0)
            for i in range(rows):
                # In this order, only four registers are needed beside the sums.
                x, y, z = columns[k, i], columns[k + 1, i], columns[k + 2, i]
                a, b, c, d = weighted[0, i], weighted[1, i], weighted[2, i], weighted[3, i]
                ax, ay, az = ax + a * x, ay + a * y, az + a * z
                bx, by, bz = bx + b * x, by + b * y, bz + b * z
                cx, cy, cz = cx + c * x, cy + c * y, cz + c * z
                dx, dy, dz = dx + d * x, dy + d * y, dz + d * z
            for ahead, sums in enumerate(((ax, bx, cx, dx), (ay, by, cy, dy), (az, bz, cz, dz))):
                for at in range(4):
                    out[k + ahead, first + at] += sums[at]


@kernel
def outer_products(dense: Array, out: Array) -> None:
    """out[i] = the lower triangle of dense[i] ⊗ dense[i], row by row."""
    for i in range(len(dense)):
        row, into, at = dense[i], out[i], np.uint64(0)
        for j in range(len(row)):
            factor, length = row[j], np.uint64(j + 1)
            for k in range(length):
                into[at + k] = factor * row[k]
            at += length


@kernel
def add_triangles(packed: Array, size: int, out: Floats) -> None:
    """Add each row of `packed`, laid out as by `outer_products`, to the lower triangle of a matrix."""
    for m in range(len(packed)):
        for j in range(size):
            row, into = packed[m, j * (j + 1) // 2 :], out[m, j]
            for k in range(j + 1):
                into[k] += row[k]


def sort_by_group(cells: Ints, group_of_cell: Ints, groups: int) -> tuple[Ints, Ints]:
    """Row numbers by group, in order, and where each group's run starts. Group −1 is left out."""
    order, ends = np.empty(len(cells), np.int64), np.zeros(groups + 1, np.int64)
    _counting_sort(cells, group_of_cell, order, ends)
    return order, ends


@kernel
def _counting_sort(cells: Ints, group_of_cell: Ints, order: Ints, ends: Ints) -> None:
    """The run of group g ends at ends[g + 1]."""
    strays = 0
    for cell in cells:
        strays |= group_of_cell[cell]
    if not strays:  # the usual case, in which counting would only wait on one counter
        for row in range(len(cells)):
            order[row] = row
        for slot in range(1, len(ends)):
            ends[slot] = len(cells)
        return
    for cell in cells:
        ends[group_of_cell[cell] + 1] += 1
    total = 0
    for slot in range(len(ends)):
        ends[slot], total = total, total + ends[slot]
    for row in range(len(cells)):
        slot = group_of_cell[cells[row]] + 1
        order[ends[slot]] = row
        ends[slot] += 1
