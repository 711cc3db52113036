"""One pass scores any number of models on the training, validation and test rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.checks import check_roles
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample, rates_for
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.predictor import Predictor
from linfold.core.selection.block_scores import score_block
from linfold.core.selection.metrics import PARTS, Scores
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Pools
from linfold.errors import InputError


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """Scores `predictor` on some parts. Requests with the same key add up."""

    key: Any
    predictor: Predictor
    parts: tuple[int, ...]
    probabilities: bool = True
    """Without them only the final decisions are scored, which is several times quicker."""


def score(
    rows: Rows, predictors: Sequence[Predictor], validators: Sequence[Mapping[int, Predictor]] = ()
) -> tuple[list[dict[str, Scores]], Overview]:
    """Each predictor's scores by part, where there are rows, and from the same pass an overview of the rows.

    The parts are "train", "test" and, given the predictor's fits by validation fold, "cv".
    """
    split, summary, requests = rows.split, OverviewSummary(rows), []
    for index, predictor in enumerate(predictors):
        by_fold = validators[index] if validators else {}
        requests.append(ScoreRequest((index, "train"), predictor, tuple(range(split.folds))))
        requests += [ScoreRequest((index, "cv"), validator, (fold,)) for fold, validator in by_fold.items()]
        requests.append(ScoreRequest((index, "test"), predictor, (split.test,)))
    found = score_requests(rows.numbered(), requests, summary)
    scores = [{part: found[i, part] for part in PARTS if (i, part) in found} for i in range(len(predictors))]
    return scores, summary.overview(found)


def tested(scores: Mapping[str, Scores]) -> Scores:
    if "test" not in scores:
        raise InputError("No row has a weight above zero, so there is nothing to score: check the weights.")
    return scores["test"]


def score_requests(
    rows: Rows, requests: Sequence[ScoreRequest], overview: OverviewSummary | None = None, pooled: int = 0
) -> Keyed[Any, Any]:
    """Where the caller will add up the scores of several keys, `pooled` bounds the rows in such a sum."""
    sizes, design = dict.fromkeys((request.key for request in requests), 0), rows.design
    for request in requests:
        sizes[request.key] += int(rows.counts[list(request.parts)].sum())
    columns = len(design.classes) if len(design.classes) > 2 else max(len(design.targets), 1)
    rankings = {key: ranking_for((pooled or size) * columns) for key, size in sizes.items()}
    return rows.fold(partial(_score_requests, requests, rankings, overview), "scores")


def _score_requests(
    requests: Sequence[ScoreRequest], rankings: dict[Any, type[Ranking]], overview: OverviewSummary | None, block: Block
) -> Keyed[Any, Any]:
    design = requests[0].predictor.design
    check_roles(block, design)
    total: Keyed[Any, Any] = overview.summarize(block) if overview else Keyed()
    step = max(BLOCK_BYTES // (16 * max(design.strata, len(design.targets), len(design.dense) // 2)), 256)
    for parts in dict.fromkeys(request.parts for request in requests):
        for piece in _pieces(block, parts, step):
            for request in requests:
                if request.parts == parts:
                    total += Keyed(
                        {
                            request.key: score_block(
                                request.predictor, piece, rankings[request.key], request.probabilities
                            )
                        }
                    )
    return total


def _pieces(block: Block, parts: tuple[int, ...], step: int) -> Iterator[Block]:
    """The rows of these parts that have weight, `step` at a time."""
    part = np.zeros(len(block), np.int32) if block.part is None else block.part
    chosen = reduce(or_, (part == wanted for wanted in parts))
    if block.weight is not None:
        chosen &= block.weight > 0
    if chosen.all():
        return (block[start : start + step] for start in range(0, len(block), step))
    rows = np.flatnonzero(chosen)
    return (block[rows[start : start + step]] for start in range(0, len(rows), step))


SAMPLED_ROWS = 1500


@dataclass(frozen=True, eq=False)
class Overview:
    """What the scoring pass learns of the rows themselves, whatever the models."""

    sample: Block
    """For plots. It is even, except that a rare class gets enough rows to be seen."""
    columns: ColumnStats | None
    """Of the training rows as they are, which a reweighted fit never sees; if none train, of the rest."""
    training_rows: int


class OverviewSummary:
    """Summarises numbered blocks for an `Overview`."""

    def __init__(self, rows: Rows) -> None:
        design, counts = rows.design, rows.counts
        size = min(SAMPLED_ROWS, BLOCK_BYTES // (8 * len(design.dense) + 1))
        least = size / (4 * design.strata) / np.maximum(counts.sum(axis=0), 1)
        self.rates = rates_for(rows, size).clip(min=least).clip(max=1)
        trains = np.ones(counts.shape) * (np.arange(len(counts)) < rows.split.folds)[:, None]
        self.training_rows = int(np.sum(counts * trains))
        described = Problems.single(trains if self.training_rows else 1 - trains)
        is_needed = design.classes or rows.has_exposure or not self.training_rows
        self.pools = Pools(described, design, diagonal=True) if is_needed else None

    def summarize(self, block: Block) -> Keyed[Any, Any]:
        moments = {"moments": self.pools.summarize(block)} if self.pools else {}
        return Keyed({"sample": Sample.of(block, self.rates), **moments})

    def overview(self, found: Keyed[Any, Any]) -> Overview:
        totals = self.pools.totals(found["moments"], 0) if self.pools else None
        return Overview(found["sample"].as_block(), totals.columns if totals else None, self.training_rows)
