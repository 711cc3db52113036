"""Carries each file's moments from one run to the next, through new classes, new levels and new means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar, cast

import numpy as np
from scipy.sparse import coo_array

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.model.encoder import POOLED_LEVEL, Encoder, LevelColumn
from linfold.core.records import Record
from linfold.core.rows import Rows
from linfold.core.summaries.gathering import pack_moments, unpack_moments
from linfold.core.summaries.keyed import Keyed
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import CellMoments, cell_moments
from linfold.core.types import Mask
from linfold.datasets.dealing import Dealer
from linfold.datasets.ledger import Step

S = TypeVar("S")


class Carrier:
    """Gives the moments of the training cells, from the ledger for every file that is in it."""

    def __init__(self, dealer: Dealer, encoder: Encoder) -> None:
        self.dealer, self.encoder, self.strata = dealer, encoder, encoder.layout.strata
        self.encoding = encoder.changed(positive=1).model_dump_json(exclude_defaults=True)
        self.labels = dealer.rule.split.labels or (None,)
        self.recodings: dict[str, Recoding] = {}
        size = encoder.layout.width + len(encoder.targets) + 2
        self.files_at_once = engine.summary_budget() // (8 * dealer.rule.split.folds * self.strata * size**2)
        """None at all, where the rows are very wide and have many classes."""

    def __call__(self, rows: Rows) -> CellMoments:
        summarize, empty = partial(cell_moments, rows.layout, rows.split.folds), Keyed[int, Moments]()
        return self.fold(rows, summarize, empty, "moments", None, self._pack, self._unpack)

    def fold(
        self,
        rows: Rows,
        summarize: Callable[[Block], S],
        empty: S,
        purpose: str,
        key: object,
        pack: Callable[[S], Record],
        unpack: Callable[[Record], S | None],
    ) -> S:
        survey, keys = self.dealer.survey, (rows.past.lineage, *([] if key is None else [key]))
        step = Step(purpose, lambda span: (self.dealer.key(span), *keys), pack, unpack, self.files_at_once)
        partitions, own = [p.then(partial(_summed, summarize, empty)) for p in rows.partitions], len(survey.sources)
        found = survey.ledger.summaries(step, survey.table, survey.sources, partitions[:own])
        total: Any = reduce(add, (summary for _, summary in found), empty)
        if rows.census[own:, : rows.split.folds].any():  # separate test files train in a refit
            total += engine.fold(partitions[own:], _itself, purpose)
        return cast(S, total)

    def _pack(self, cells: CellMoments) -> Record:
        named = {(cell // self.strata, self.labels[cell % self.strata]): own for cell, own in cells.items()}
        return {"encoder": self.encoding, **pack_moments(named)}

    def _unpack(self, record: Record) -> CellMoments | None:
        cells = {part * self.strata + self.labels.index(label): own for (part, label), own in unpack_moments(record)}
        if (encoding := record["encoder"]) == self.encoding:
            return Keyed(cells)
        if encoding not in self.recodings:
            self.recodings[encoding] = Recoding.between(Encoder.model_validate_json(encoding), self.encoder)
        recoding = self.recodings[encoding]
        if not all(map(recoding.covers, cells.values())):
            return None
        return Keyed({cell: moments.mapped(recoding.matrix) for cell, moments in cells.items()})


def _summed(summarize: Callable[[Block], S], empty: S, blocks: Iterable[Block]) -> Iterator[S]:
    yield reduce(add, (summarize(block) for block in blocks if len(block)), empty)


def _itself(summary: S) -> S:
    return summary


@dataclass(frozen=True, eq=False)
class Recoding:
    """One encoder's columns as a linear function of an earlier one's."""

    matrix: coo_array
    """(earlier width, width)"""
    lost: Mask
    """The earlier columns that cannot be recoded. Rows that are zero in all of them are recoded exactly."""
    is_void: bool
    """No rows can be recoded, as when the other label of a target has become the positive one."""

    @staticmethod
    def between(old: Encoder, new: Encoder) -> Recoding:
        before, after = old.layout, new.layout
        numbers, products = len(new.numbers), len(new.products)
        moves = [(slot, slot, 1.0) for slot in range(numbers + products)]
        is_void = new.is_multilabel and [t.labels for t in old.targets] != [t.labels for t in new.targets]
        lost = np.zeros(before.width, bool)
        flags, new_flags = _indicator_slots(old), _indicator_slots(new)
        for slot, (was, now) in enumerate(zip(old.numbers, new.numbers, strict=True)):
            shift = 0.0 if was.fill is None or now.fill is None else now.fill - was.fill
            if was.indicator and now.indicator:
                moves += [(flags[slot], new_flags[slot], 1.0), (flags[slot], slot, shift)]
            if was.fill is not None and not was.indicator and not was.fill:
                is_void |= bool(shift or now.indicator)  # a blank column was filled without a trace
            elif was.indicator and (not now.indicator or (shift and products)):
                lost[flags[slot]] = True
        columns = {c.name: (c, slots.start) for c, slots in zip(new.categorical, after.level_slots, strict=True)}
        for column, slots in zip(old.categorical, before.level_slots, strict=True):
            successor, start = columns[column.name]
            for slot, code in enumerate(_new_codes(column, successor), slots.start):
                moves += [] if code is None else [(slot, start + code, 1.0)]
                lost[slot] |= code is None
        kept = {number + new.sparse_start: at for at, number in enumerate(new.sparse_numbers or range(new.sparse))}
        for index, number in enumerate(old.sparse_numbers or range(old.sparse)):
            if (moved := kept.get(number + old.sparse_start)) is not None:
                moves.append((before.level_starts[-1] + index, after.level_starts[-1] + moved, 1.0))
        sources, places, factors = zip(*moves, strict=True)
        return Recoding(coo_array((factors, (sources, places)), (before.width, after.width)), lost, is_void)

    def covers(self, moments: Moments) -> bool:
        design = slice(len(moments.scatter) - len(self.lost), None)
        return not (
            self.is_void or moments.mean[0, design][self.lost].any() or moments.squares[design][self.lost].any()
        )


def _indicator_slots(encoder: Encoder) -> dict[int, int]:
    flagged = (slot for slot, column in enumerate(encoder.numbers) if column.indicator)
    return {slot: place for place, slot in enumerate(flagged, len(encoder.numbers) + len(encoder.products))}


def _new_codes(old: LevelColumn, new: LevelColumn) -> list[int | None]:
    """For each old code, and last that of unseen levels; None where its rows may now have different codes."""
    codes = {level: code for code, level in enumerate(new.levels)}
    codes |= dict.fromkeys(new.pooled, codes.get(POOLED_LEVEL, 0))
    unseen = len(new.levels)

    def code_of(level: str) -> int | None:
        members = old.pooled if level == POOLED_LEVEL and old.pooled else (level,)
        found = {codes.get(member, unseen) for member in members}
        return found.pop() if len(found) == 1 else None

    knows_more = not codes.keys() <= {*old.levels, *old.pooled}
    return [*map(code_of, old.levels), None if knows_more else unseen]
