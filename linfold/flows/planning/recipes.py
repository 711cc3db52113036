"""A job in the terms of the layers below: how to read, how to split, and a recipe for each candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from linfold.core.data.split import Split
from linfold.core.design.design_info import DesignInfo
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.datasets.learning import find_label
from linfold.datasets.schema.roles import Roles
from linfold.errors import InputError
from linfold.flows.planning.candidates import Candidate, applies
from linfold.flows.planning.matrices import read_code, read_costs
from linfold.job import CODE_NAMES, Job

DEFAULT_TEST_SIZE = 0.2
DEFAULT_FOLDS = 5


def roles_of(job: Job) -> Roles:
    given: dict[str, Any] = {field.name: getattr(job, field.name) for field in fields(Roles)}
    given["terms"] = max(job.terms or ["linear"], key="linear".__ne__)  # each candidate's recipe has its own
    return Roles(**{name: value for name, value in given.items() if value is not None})


def split_of(job: Job, candidates: Sequence[Candidate]) -> Split:
    has_path = job.alpha == "auto" or len(job.alpha or ()) > 1
    cv = job.cv or DEFAULT_FOLDS * has_path
    tunes_threshold = isinstance(job.threshold, str) and job.threshold != "prior"
    return Split(
        test_size=0.0 if job.test else DEFAULT_TEST_SIZE if job.test_size is None else job.test_size,
        cv=cv,
        holdout=not cv and (len(candidates) > 1 or tunes_threshold),
        by_time=job.time is not None,
        seed=job.seed,
    )


def metric_of(job: Job, candidates: Sequence[Candidate]) -> str:
    if candidates[0].on_classes:
        return job.metric or "balanced_accuracy"
    if len({(candidate.model, candidate.family) for candidate in candidates}) == 1:
        return job.metric or "deviance"
    if job.metric == "deviance":
        raise InputError("--metric deviance has another scale for each of these models. Use rmse or mae.")
    return job.metric or "rmse"


def recipe_of(job: Job, candidate: Candidate, design: DesignInfo) -> Recipe:
    """Options that were not given, or are meant for other candidates, keep the recipe's defaults."""

    def given(*names: str) -> dict[str, Any]:
        values = {name: getattr(job, name) for name in names if applies(name, job, candidate)}
        return {name: value for name, value in values.items() if value is not None}

    settings = given("link", "power", "intercept", "solver", "shrinkage", "contamination")
    settings |= given("code", "code_size", "decode", "threshold")
    if job.normal is not None:
        settings["normal"] = find_label(design.classes, job.normal)
    if settings.get("code") not in (None, *CODE_NAMES):
        settings["code"] = read_code(settings["code"], _classes(design, "--code"))
    if job.costs:
        settings["costs"] = read_costs(job.costs, _classes(design, "--costs"))
    if job.class_weight:
        weights = _by_class(job.class_weight, design, "--class-weight")
        settings["class_weight"] = tuple(weights.get(index, 1.0) for index in range(design.strata))
    if job.priors:
        settings["priors"] = _priors(job.priors, design)
    if candidate.takes_penalty:
        alphas = job.alpha if candidate.alpha is None else (candidate.alpha,)
        default = candidate.spec.default_alpha
        settings["penalty"] = Penalty(
            alphas or (default,), per_weight=alphas is None and default > 0, **given("l1_ratio", "standardize")
        )
    return Recipe(
        candidate.model,
        family=candidate.family or Recipe.family,
        multiclass=candidate.multiclass or Recipe.multiclass,
        rebalance=Rebalance(
            candidate.resample or Rebalance.method, **given("ratio", "neighbors", "neighbor_search", "members")
        ),
        terms=candidate.terms or "linear",
        ignored=candidate.ignored(job),
        seed=job.seed,
        **settings,
    )


def _classes(design: DesignInfo, option: str) -> tuple[Any, ...]:
    if not design.classes:
        raise InputError(f"{option} needs one target column of classes.")
    return design.classes


def _by_class(values: Mapping[str, float], design: DesignInfo, option: str) -> dict[int, float]:
    return {find_label(_classes(design, option), label): value for label, value in values.items()}


def _priors(priors: Mapping[str, float], design: DesignInfo) -> tuple[float, ...]:
    shares = _by_class(priors, design, "--priors")
    for index, label in enumerate(design.classes):
        if index not in shares:
            raise InputError(f"--priors gives no share for class {label!r}. Name every class.")
    return tuple(shares[index] / sum(shares.values()) for index in range(design.strata))
