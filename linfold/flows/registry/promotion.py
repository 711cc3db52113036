"""Whether a new model takes the champion's place: for a gain beyond noise, on data like that which it knew.

Both are scored on the same rows, which neither trained on, and a jackknife gives the noise in their difference.
"""

import math
import operator
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from operator import add

import numpy as np
from scipy.special import stdtrit

from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.random import Keys, key_of, mix
from linfold.core.selection.metrics import HIGHER_IS_BETTER, Scores
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.core.selection.scoring import score_block
from linfold.core.types import Floats, Mask
from linfold.datasets.io.databases.snapshot import one_snapshot
from linfold.datasets.io.table import open_for
from linfold.datasets.prepare import labelled_rows
from linfold.errors import InputError, TransientError
from linfold.flows.predict import read_options, selection_of
from linfold.flows.registry.row_hashes import ROW_HASHES_FILE, RowHashes
from linfold.flows.results import Metrics, Promotion
from linfold.flows.runtime.redaction import Redactor
from linfold.flows.tracking.recorder import open_store
from linfold.job import CONDITION, Job

FEWEST_ROWS = 20
"""Left after the rows that a model has seen are taken out; fewer would make the verdict a matter of luck."""
TIE = 1e-4
"""A smaller relative gain is not worth a change of model, however certain it is."""
WORSE_ERRORS = 1.5
"""A regression's typical error is far worse from this many times the recorded one."""
WORSE_SHARE = 0.1
"""A classifier's score is far worse once it has fallen by this, or its log loss has risen by twice this."""
CHANGED_SCALE = 3
"""A column has changed its scale once its standard deviation has by this factor, or its mean by so many of them."""
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ROW_COUNTS = ("rows_read", "rows_train", "rows_test", "rows_dropped")
MOST_ROWS = 2_000_000
"""More test rows are sampled down to about this many, since the driver holds their ids."""
GROUPS = 40
CONFIDENCE = 0.975


@dataclass(frozen=True)
class Challenger:
    model: Model
    """As it was before any refit on the test rows."""
    trained_on: RowHashes
    metric: str
    unmet: tuple[str, ...] = ()
    """Why it fails `--require`."""
    files: tuple[str, ...] | None = None
    """The locations of the files to judge on, where an incremental run has left the others unread."""


def decide_promotion(
    job: Job, challenger: Challenger, version: int, incumbent: int | None, rows: Rows | None
) -> Promotion:
    """A champion that cannot be fairly scored keeps its place, and the reason is recorded.

    Without the `rows` that the challenger was scored on, its test rows are found in the data by their values.
    """
    name = str(job.register)
    if challenger.files == () and incumbent is not None:
        return Promotion(False, "Not promoted: no file is new, so there are no rows to judge by.", incumbent)
    if challenger.unmet:
        return _held(" ".join(challenger.unmet), incumbent)
    try:
        registered_model(name, version)
    except InputError as error:
        return _held(f"version {version} cannot be read back. {error}", incumbent)
    if incumbent is None:
        return Promotion(True, "Promoted: there was no champion.")
    remedy = f"If that is as it should be, move the alias champion of {name} to version {version} in MLflow."
    try:
        promotion = _compare(job, challenger, incumbent, rows)
    except TransientError:
        raise
    except InputError as error:
        why = Redactor(job).stored(error)
        promotion = _held(f"it cannot be compared with version {incumbent}. {why}", incumbent)
    return replace(promotion, reason=f"{promotion.reason} {remedy}") if promotion.held else promotion


def registered_model(name: str, version: int) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        return Model.load(open_store().download_version(name, version, folder))


def _held(why: str, incumbent: int | None) -> Promotion:
    return Promotion(False, f"Not promoted: {why}", incumbent, held=True)


def _compare(job: Job, challenger: Challenger, version: int, rows: Rows | None) -> Promotion:
    model, metric, champion = challenger.model, challenger.metric, registered_model(str(job.register), version)
    if _task(champion) != _task(model):
        raise InputError("They differ in target, classes or weights.")
    is_same_scale = all(champion.about[key] == model.about[key] for key in ("model", "family"))
    if metric == "deviance" and not is_same_scale and not model.encoder.design.classes:
        metric = "rmse"
    ours, theirs, ids = _fair_rows(job, rows, challenger, champion, version)
    new, old = Jackknife.of(ours, ids, model.predictor), Jackknife.of(theirs, ids, champion.predictor)
    if not all(math.isfinite(scores.metrics.get(metric, math.nan)) for scores in (new, old)):
        raise InputError(f"One of them has no {metric} on these rows. Give another --metric.")
    score, champion_score = new.metrics[metric], old.metrics[metric]
    gain = score - champion_score if HIGHER_IS_BETTER[metric] else champion_score - score
    margin = max(new.margin(metric, old), TIE * abs(champion_score))
    reason = f"{metric} is {score:.5g} against {champion_score:.5g} for version {version}, on {len(ids):,} rows."

    recorded = _held_out_scores(open_store().version_metrics(str(job.register), version))
    watched = ["deviance" if is_same_scale else "rmse"] if "rmse" in old.metrics else [metric, "roc_auc", "log_loss"]
    change = None
    if declined := [name for name in watched if _is_far_worse(name, old, recorded)]:
        change = _lasting_decline(declined, new, recorded) or _changed_scale(model, champion, new.metrics, recorded)
    elif challenger.files:  # a corrupt file stays in the model, though only its own night scores it
        change = _lasting_decline(watched, new, recorded)
    if change:
        files = "new" if declined else "older"
        reason = f"the data is unlike that of version {version}: {change}. Check the {files} files. Its {reason}"
    elif 0 < gain <= margin:
        reason += f" The gain is within the noise of {margin:.2g}."
    promoted = gain > margin and not change
    reason = f"{'Promoted' if promoted else 'Not promoted'}: {reason}"
    return Promotion(promoted, reason, version, metric, len(ids), score, champion_score, margin, bool(change))


def _task(model: Model) -> object:
    encoder = model.encoder
    return [(t.name, t.labels) for t in encoder.targets], encoder.weight, model.about["model"] == "anomaly"


def _held_out_scores(metrics: Metrics) -> Metrics:
    """Of a run's metrics, the scores on the best kind of rows that it has."""
    pairs = [(key.partition("_"), value) for key, value in metrics.items()]
    return {name: value for part in ("train", "cv", "test") for (prefix, _, name), value in pairs if prefix == part}


def _is_far_worse(metric: str, scores: Jackknife, recorded: Metrics) -> bool:
    if metric not in scores.metrics or metric not in recorded:
        return False
    now, then = scores.metrics[metric], recorded[metric]
    if "rmse" in scores.metrics:  # with no allowance for noise, which a few wild rows would make vast
        return not now <= then * WORSE_ERRORS ** (2 if metric == "deviance" else 1)
    decline = then - now if HIGHER_IS_BETTER[metric] else now - then
    least = WORSE_SHARE * {"log_loss": 2, "deviance": 4}.get(metric, 1)
    return decline > max(least, math.sqrt(2) * scores.margin(metric))


def _lasting_decline(declined: list[str], new: Jackknife, recorded: Metrics) -> str | None:
    """Where the world has changed, a new fit is as good as the champion once was. On corrupt rows neither is."""
    for metric in declined:
        if _is_far_worse(metric, new, recorded):
            shown = "rmse" if "rmse" in recorded and new.metrics.get("rmse", 0) > recorded["rmse"] else metric
            return f"{shown} is {new.metrics[shown]:.5g}, far worse than the {recorded[shown]:.5g} that it recorded"
    return None


def _changed_scale(model: Model, champion: Model, metrics: Metrics, recorded: Metrics) -> str | None:
    """A change of units, or wild values, which a new fit absorbs at the cost of the ordinary rows."""
    now, then = _spreads(model, metrics), _spreads(champion, recorded)
    for name in filter(then.__contains__, now):
        (mean, deviation), (old_mean, old_deviation) = now[name], then[name]
        if old_deviation and not 1 / CHANGED_SCALE < deviation / old_deviation < CHANGED_SCALE:
            return f"the standard deviation of {name!r} went from {old_deviation:.3g} to {deviation:.3g}"
        if old_deviation and abs(mean - old_mean) > CHANGED_SCALE * old_deviation:
            return f"the mean of {name!r} went from {old_mean:.3g} to {mean:.3g}"
    return None


def _spreads(model: Model, metrics: Metrics) -> dict[str, tuple[float, float]]:
    """The mean and standard deviation of each numeric column. A target's deviation follows from its scores."""
    predictor, targets = model.predictor, model.encoder.targets
    times = {column.name for column in model.encoder.numbers if column.is_time}
    slots = {name: slot for name, slot in predictor.design.plain_slots.items() if name not in times}
    spreads = {name: (predictor.feature_mean[at], predictor.feature_variance[at] ** 0.5) for name, at in slots.items()}
    if len(targets) == 1 and "rmse" in metrics and "r2" in metrics:
        spreads[targets[0].name] = (0, metrics["rmse"] / math.sqrt(max(1 - metrics["r2"], 1e-16)))
    return spreads


def _fair_rows(
    job: Job, rows: Rows | None, challenger: Challenger, champion: Model, version: int
) -> tuple[Rows, Rows, RowIds]:
    """The rows as each model encodes them, and which of them are test rows that are new to both."""
    model = challenger.model
    with one_snapshot():
        ours, theirs = rows or _labelled(job, model, challenger.files), _labelled(job, champion, challenger.files)
    if rows and model.about["held_out"] and champion.about["held_out"] == model.about["held_out"]:
        # Both held out these very rows, so training rows with equal values are coincidences.
        ids = RowIds.sampling(ours).among(ours, None).among(theirs, None)
        fewest = 2
    else:
        trained_on = RowHashes.from_bytes(open_store().version_file(str(job.register), version, ROW_HASHES_FILE))
        ids = RowIds.sampling(ours).among(ours, challenger.trained_on.finder(model.encoder))
        ids, fewest = ids.among(theirs, trained_on.finder(champion.encoder)), FEWEST_ROWS
    if len(ids) < fewest:
        raise InputError(f"Only {len(ids)} test rows are new to both. Give --test with fresh rows.")
    return ours, theirs, ids


def _labelled(job: Job, model: Model, files: tuple[str, ...] | None) -> Rows:
    data, labels = (job.test, None) if job.test else (job.data, job.target_file)
    table = open_for(model.encoder, list(data), read_options(job), labels, selection_of(job, bool(job.test)))
    table.expect(table.columns)  # the other model shares this snapshot
    if files is not None:
        wanted = set(files)
        table = replace(table, sources=tuple(source for source in table.sources if source.location in wanted))
        if not table.sources:
            raise InputError("The files that were new to it are gone.")
    return labelled_rows(table, model).rows


def _parse(condition: str) -> tuple[str, str, float]:
    found = re.fullmatch(CONDITION, condition)
    assert found is not None  # the job has checked it
    name, comparison, bound = found.groups()
    return f"test_{name}" if name in HIGHER_IS_BETTER else name, comparison, float(bound)


def check_conditions(conditions: Sequence[str]) -> None:
    for name, _, _ in map(_parse, conditions):
        part, _, metric = name.partition("_")
        if name not in _ROW_COUNTS and not (part in ("train", "cv", "test") and metric in HIGHER_IS_BETTER):
            raise InputError(
                f"--require names {name}, which no run records. Use one of {', '.join(_ROW_COUNTS)}, or train_, cv_ "
                f"or test_ before one of: {', '.join(HIGHER_IS_BETTER)}."
            )


def unmet(conditions: Sequence[str], metrics: Mapping[str, float]) -> Iterator[str]:
    """Why each condition that fails does."""
    for name, comparison, bound in map(_parse, conditions):
        if name not in metrics:
            yield f"--require needs {name}{comparison}{bound:g}, and this run has no {name}."
        elif not _COMPARISONS[comparison](metrics[name], bound):
            yield f"--require needs {name}{comparison}{bound:g}, and it is {metrics[name]:.6g}."


@dataclass(frozen=True, eq=False)
class RowIds:
    """A set of rows, by a hash of file and record number."""

    keys: Keys | None
    """Sorted; None stands for all rows."""
    limit: int
    """Rows whose key, cut to 53 bits, is past this are sampled out."""

    @staticmethod
    def sampling(rows: Rows) -> RowIds:
        return RowIds(None, int(min(MOST_ROWS / max(rows.counts[rows.split.test].sum(), 1), 1) * 2**53))

    def __len__(self) -> int:
        return 0 if self.keys is None else len(self.keys)

    def among(self, rows: Rows, is_new: Callable[[Block], Mask] | None) -> RowIds:
        """Those in the test part of `rows` that have weight and are new."""
        found = rows.fold(partial(self._find, rows.split.test, is_new), "find rows for the promotion")
        return replace(self, keys=np.sort(np.concatenate(found)))

    def select(self, block: Block) -> Block:
        return block[self._holds(block)]

    def _find(self, part: int, is_new: Callable[[Block], Mask] | None, block: Block) -> list[Keys]:
        block = block[self._holds(block) & (block.part == part) & (block.weight is None or block.weight > 0)]
        return [_keys(block if is_new is None or not len(block) else block[is_new(block)])]

    def _holds(self, block: Block) -> Mask:
        keys = _keys(block)
        if self.keys is None:
            return keys >> np.uint64(11) < self.limit
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)


def _keys(block: Block) -> Keys:
    assert block.records is not None
    return mix(key_of(block.source), block.records)


@dataclass(frozen=True, eq=False)
class Jackknife:
    """A model's metrics on some rows, and with each of `GROUPS` random groups of them left out in turn.

    This serves metrics that are no mean over rows, such as F1 and the AUC. Two models get the same groups.
    """

    metrics: dict[str, float]
    replicates: list[dict[str, float]]

    @staticmethod
    def of(rows: Rows, ids: RowIds, predictor: Predictor) -> Jackknife:
        ranking = ranking_for(GROUPS * len(ids) * max(rows.design.strata, len(rows.design.targets)))
        found = rows.map(ids.select).fold(partial(_by_group, predictor, ranking), "scores for the promotion")
        groups = [found[group] for group in sorted(found)]
        before, after = list(accumulate(groups)), list(accumulate(groups[::-1]))[::-1]
        rests = (before[max(k - 1, 0) : k] + after[k + 1 : k + 2] for k in range(len(groups)))
        return Jackknife(before[-1].metrics(), [reduce(add, rest).metrics() for rest in rests if rest])

    def margin(self, metric: str, other: Jackknife | None = None) -> float:
        """How far chance may move the metric, or its difference from the `other` model's."""
        values = self._values(metric) - (other._values(metric) if other else 0)
        values = values[np.isfinite(values)]
        if len(values) < 2:
            return np.inf
        return float(stdtrit(len(values) - 1, CONFIDENCE) * np.sqrt((len(values) - 1) * values.var()))

    def _values(self, metric: str) -> Floats:
        return np.array([metrics.get(metric, np.nan) for metrics in self.replicates])


def _by_group(predictor: Predictor, ranking: type[Ranking], block: Block) -> Keyed[int, Scores]:
    groups = _keys(block) % np.uint64(GROUPS)
    return Keyed({int(k): score_block(predictor, block[groups == k], ranking, True) for k in np.unique(groups)})
