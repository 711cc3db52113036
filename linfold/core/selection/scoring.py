"""One pass scores any number of models on the training, validation and test rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.checks import check_roles
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.predictor import Predictor
from linfold.core.selection.marking import mark
from linfold.core.selection.metrics import Scores
from linfold.core.selection.overview import Onlooker, Overview
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.errors import InputError


@dataclass(frozen=True, eq=False)
class Exam:
    """Scores `predictor` on some parts. Exams with the same key add up."""

    key: Any
    predictor: Predictor
    parts: tuple[int, ...]
    probabilities: bool = True
    """Without them only the final decisions are scored, which is several times quicker."""


def score(
    rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]] = ()
) -> list[dict[str, Scores]]:
    """Each predictor's "train", "test" and, given its fits by validation fold, "cv" scores, where there are rows."""
    return _by_predictor(examine(rows, _exams(rows, predictors, validators)), len(predictors))


def score_and_sample(
    rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]] = ()
) -> tuple[list[dict[str, Scores]], Overview]:
    """`score`, and from the same pass an overview of the rows."""
    onlooker = Onlooker(rows)
    found = examine(rows.numbered(), _exams(rows, predictors, validators), onlooker)
    return _by_predictor(found, len(predictors)), onlooker.overview(found)


def _exams(rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]]) -> list[Exam]:
    split, exams = rows.split, []
    for index, predictor in enumerate(predictors):
        exams.append(Exam((index, "train"), predictor, tuple(range(split.folds))))
        exams += validation_exams((index, "cv"), validators[index]) if validators else []
        exams.append(Exam((index, "test"), predictor, (split.test,)))
    return exams


def _by_predictor(found: Keyed[Any, Any], count: int) -> list[dict[str, Scores]]:
    return [{name: found[i, name] for name in ("train", "cv", "test") if (i, name) in found} for i in range(count)]


def tested(scores: Mapping[str, Scores]) -> Scores:
    if "test" not in scores:
        raise InputError("No row has a weight above zero, so there is nothing to score: check the weights.")
    return scores["test"]


def validation_exams(key: Any, validators: Mapping[int, Predictor]) -> list[Exam]:
    return [Exam(key, predictor, (fold,)) for fold, predictor in validators.items()]


def examine(rows: Rows, exams: Sequence[Exam], onlooker: Onlooker | None = None, pooled: int = 0) -> Keyed[Any, Any]:
    """Where the caller will add up the scores of several keys, `pooled` bounds the rows in such a sum."""
    sizes, design = dict.fromkeys((exam.key for exam in exams), 0), rows.design
    for exam in exams:
        sizes[exam.key] += int(rows.counts[list(exam.parts)].sum())
    columns = len(design.classes) if len(design.classes) > 2 else max(len(design.targets), 1)
    rankings = {key: ranking_for((pooled or size) * columns) for key, size in sizes.items()}
    return rows.fold(partial(_examine, exams, rankings, onlooker), "scores")


def _examine(
    exams: Sequence[Exam], rankings: dict[Any, type[Ranking]], onlooker: Onlooker | None, block: Block
) -> Keyed[Any, Any]:
    design = exams[0].predictor.design
    check_roles(block, design)
    total: Keyed[Any, Any] = onlooker.summarize(block) if onlooker else Keyed()
    step = max(BLOCK_BYTES // (16 * max(design.strata, len(design.targets), len(design.dense) // 2)), 256)
    for parts in dict.fromkeys(exam.parts for exam in exams):
        for piece in _pieces(block, parts, step):
            for exam in exams:
                if exam.parts == parts:
                    total += Keyed({exam.key: mark(exam.predictor, piece, rankings[exam.key], exam.probabilities)})
    return total


def _pieces(block: Block, parts: tuple[int, ...], step: int) -> Iterator[Block]:
    """The rows of these parts that have weight, `step` at a time."""
    part = np.zeros(len(block), np.int32) if block.part is None else block.part
    chosen = reduce(or_, (part == own for own in parts))
    if block.weight is not None:
        chosen &= block.weight > 0
    if chosen.all():
        return (block[start : start + step] for start in range(0, len(block), step))
    rows = np.flatnonzero(chosen)
    return (block[rows[start : start + step]] for start in range(0, len(rows), step))
