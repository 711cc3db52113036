"""Whether a new model beats the champion, on the same rows, which neither trained on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.model.model import Model
from linfold.core.rows import Rows
from linfold.core.sampling.chance import Keys, key_of, mix
from linfold.core.selection.metrics import HIGHER_IS_BETTER
from linfold.core.selection.scoring import score
from linfold.core.types import Mask
from linfold.datasets.prepare import Dataset, labelled_rows
from linfold.datasets.table import open_for
from linfold.errors import InputError
from linfold.flows.models import open_model, read_options
from linfold.flows.results import Promotion
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.recorder import open_store
from linfold.flows.trial import metrics_of
from linfold.job import Job

FEWEST_ROWS = 20
"""Left after the rows that a model has seen are taken out; fewer would make the verdict a matter of luck."""
MOST_ROWS = 2_000_000
"""More test rows are sampled down to about this many, since the driver holds their ids."""
TIE = 1e-9
"""A smaller relative gain is rounding."""


@dataclass(frozen=True)
class Challenger:
    model: Model
    """As it was before any refit on the test rows."""
    seen: Seen
    metric: str


def judge(job: Job, challenger: Challenger, version: int, dataset: Dataset | None) -> Promotion:
    """A champion that cannot be fairly scored keeps its place, and the reason is recorded.

    Without the `dataset` that the challenger was trained on, its test rows are found in the data by their values.
    """
    model, metric = challenger.model, challenger.metric
    try:
        champion = open_model(f"models:/{job.register}/{version}")
        if _task(champion) != _task(model):
            raise InputError("They differ in target, classes or weights.")
        is_same_scale = all(champion.about[key] == model.about[key] for key in ("model", "family"))
        if metric == "deviance" and not is_same_scale and not model.encoder.layout.classes:
            metric = "rmse"
        ours, theirs, count = _fair_rows(job, dataset, challenger, champion, version)
        new, old = _score(ours, model, metric), _score(theirs, champion, metric)
    except InputError as error:
        return Promotion(False, f"Not promoted: it cannot be compared with version {version}. {error}", version)
    promoted = (new - old if HIGHER_IS_BETTER[metric] else old - new) > TIE * abs(old)
    verdict = "Promoted" if promoted else "Not promoted"
    reason = f"{verdict}: {metric} is {new:.5g} against {old:.5g} for version {version}, on {count:,} rows."
    return Promotion(promoted, reason, version, metric, count, new, old)


def _task(model: Model) -> object:
    encoder = model.encoder
    return [(t.name, t.labels) for t in encoder.targets], encoder.weight, model.about["model"] == "anomaly"


def _fair_rows(
    job: Job, dataset: Dataset | None, challenger: Challenger, champion: Model, version: int
) -> tuple[Rows, Rows, int]:
    """The test rows that are new to both, as each model encodes them, and their number."""
    held_out = dataset and challenger.model.about["held_out"]
    dataset = dataset or _labelled(job, challenger.model)
    ours, theirs = dataset.rows, _labelled(job, champion).rows
    everything = _Ids(None, int(min(MOST_ROWS / max(dataset.counts["test"], 1), 1) * 2**53))
    if held_out and champion.about["held_out"] == held_out:
        # Both held out these very rows, so training rows with equal values are coincidences.
        ids = everything.among(ours, None).among(theirs, None)
    else:
        theirs_seen = Seen.from_bytes(open_store().version_file(str(job.register), version, SEEN_FILE))
        ids = everything.among(ours, challenger.seen).among(theirs, theirs_seen)
        if len(ids) < FEWEST_ROWS:
            raise InputError(f"Only {len(ids)} test rows are new to both. Give --test with fresh rows.")
    return ours.map(ids.select), theirs.map(ids.select), len(ids)


def _labelled(job: Job, model: Model) -> Dataset:
    data, labels = (job.test, None) if job.test else (job.data, job.target_file)
    return labelled_rows(open_for(model.encoder, list(data), read_options(job), labels), model)


def _score(rows: Rows, model: Model, metric: str) -> float:
    metrics = metrics_of(score(rows, [model.predictor])[0])
    if f"test_{metric}" not in metrics:
        raise InputError(f"One of them has no {metric} on these rows. Give another --metric.")
    return metrics[f"test_{metric}"]


@dataclass(frozen=True, eq=False)
class _Ids:
    """A set of rows, by a hash of file and record number."""

    keys: Keys | None
    """Sorted; None stands for all rows."""
    limit: int
    """Rows whose key, cut to 53 bits, is past this are sampled out."""

    def __len__(self) -> int:
        return 0 if self.keys is None else len(self.keys)

    def among(self, rows: Rows, seen: Seen | None) -> _Ids:
        """Those in the test part of `rows` that are not `seen`."""
        found = rows.fold(partial(self._find, rows.split.test, seen), "find rows for the promotion")
        return replace(self, keys=np.sort(np.concatenate(found)))

    def select(self, block: Block) -> Block:
        return block[self._holds(block)]

    def _find(self, part: int, seen: Seen | None, block: Block) -> list[Keys]:
        block = block[self._holds(block) & (block.part == part)]
        return [_keys(block if seen is None or not len(block) else block[seen.lacks(block)])]

    def _holds(self, block: Block) -> Mask:
        keys = _keys(block)
        if self.keys is None:
            return keys >> np.uint64(11) < self.limit
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)


def _keys(block: Block) -> Keys:
    assert block.records is not None
    return mix(key_of(block.source), block.records)
