"""Ranks the past runs of an experiment."""

from dataclasses import replace
from typing import Any

from linfold.errors import InputError
from linfold.flows.results import Leaderboard, Ranked
from linfold.flows.tracking.recorder import open_store
from linfold.flows.tracking.records import METRIC_TAG, PARENT_TAG, ROWS_TAG, as_params
from linfold.job import RUNNING, Job

_PARTS = ("test", "cv", "train")
_DESCRIBED: dict[str, Any] = {name: field.json_schema_extra for name, field in Job.model_fields.items()}
_INCIDENTAL = {name for name, described in _DESCRIBED.items() if described["group"] == RUNNING}
_DEFAULTS = as_params(Job.model_construct().options())


def leaderboard(experiment: str = Job.model_fields["experiment"].default, metric: str | None = None) -> Leaderboard:
    """A comparison appears as its candidates. A bare metric means its test value, else cv, else train."""
    store = open_store()
    from linfold.core.selection.metrics import HIGHER_IS_BETTER  # loads beside MLflow

    finished = store.finished_runs(experiment)
    parents = {run.tags.get(PARENT_TAG) for run in finished}
    runs = [run for run in finished if run.run_id not in parents and METRIC_TAG in run.tags]
    if not runs:
        raise InputError(f"The experiment {experiment!r} has no finished run.")
    wanted = metric or runs[0].tags[METRIC_TAG]
    known = {key for run in runs for key in run.metrics if key.partition("_")[2] in HIGHER_IS_BETTER}
    key = next((key for key in (wanted, *(f"{part}_{wanted}" for part in _PARTS)) if key in known), None)
    if key is None:
        names = ", ".join(sorted({key.partition("_")[2] for key in known}))
        raise InputError(f"No run of {experiment!r} has the metric {wanted!r}. Give --metric one of: {names}.")
    part, _, name = key.partition("_")
    scored = [run for run in runs if key in run.metrics]
    scored.sort(key=lambda run: run.metrics[key], reverse=HIGHER_IS_BETTER[name])
    scored = [replace(run, params=_DEFAULTS | run.params) for run in scored]  # evaluations record few
    options = {option for run in scored for option in run.params} - _INCIDENTAL
    differing = sorted(option for option in options if len({run.params.get(option) for run in scored}) > 1)
    rows = ROWS_TAG.format(part)
    ranked = []
    for run in scored:
        params = {option: run.params.get(option, "") for option in differing}
        same_rows = run.tags.get(rows) == scored[0].tags.get(rows)
        ranked.append(Ranked(run.run_id, run.name, run.metrics[key], params, same_rows))
    return Leaderboard(experiment, key, ranked, len(runs) - len(scored))
