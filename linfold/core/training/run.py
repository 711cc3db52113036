"""Fits recipes, sharing passes and summaries among those that can."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from linfold.core import engine
from linfold.core.data.checks import missing_code_notes
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.optimize.likelihood import Likelihood
from linfold.core.optimize.solution import Solution, require_rows
from linfold.core.recipe import Recipe
from linfold.core.sampling.rebalance import Rebalanced, rebalance
from linfold.core.summaries.incremental import totals_of
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Totals
from linfold.core.training.automatic_terms import best_pairs, with_splines, with_terms
from linfold.core.training.fit import Fit, assemble, assemble_without_rows, with_thresholds
from linfold.core.training.plan import Plan
from linfold.errors import LinfoldError


def train(rows: Rows, recipe: Recipe) -> Fit:
    """Rebalance, then fit on the split's folds and for each of its validations. Never reads a test row's values."""
    return _fit_together([plan_of(rebalance(rows, recipe), recipe)])[0]


def plan_of(rebalanced: Rebalanced, recipe: Recipe) -> Plan:
    """With any automatic terms. Choosing pairs takes a fit of the smooth terms alone."""
    if (terms := recipe.terms or rebalanced.rows.terms) == "linear":
        return Plan.of(rebalanced, recipe)
    rows, margins = with_splines(linear := rebalanced.rows)
    plan = Plan.of(replace(rebalanced, rows=rows.cached(), measured_columns=None), recipe)
    if terms == "smooth" or not rows.design.is_smooth:
        return plan
    rough = replace(recipe, threshold=None, tolerance=1e-2)
    (additive,) = _fit_together([Plan.of(plan.rebalanced, replace(rough, terms="linear"))])
    chosen = best_pairs(additive, margins) if additive.failure is None else [[]]
    if not (pairs := {pair.key: pair for taken in reversed(chosen) for pair in taken}):
        return plan
    plan = Plan.of(replace(plan.rebalanced, rows=with_terms(linear, [*rows.design.terms, *pairs.values()])), recipe)
    excluded = [pairs.keys() - {pair.key for pair in taken} for taken in chosen]
    return replace(plan, request=replace(plan.request, smooth_starts=additive.solution.smooth_fits, excluded=excluded))


def fit_all(candidates: Sequence[tuple[Rebalanced, Recipe]]) -> list[Fit | LinfoldError]:
    """A candidate that fails gets its error, and the rest go on. If all fail, the first error is raised."""
    results: dict[int, Fit | LinfoldError] = {}
    groups: dict[object, dict[int, Plan]] = {}
    for index, candidate in enumerate(candidates):
        try:
            plan = plan_of(*candidate)
            groups.setdefault(plan.sharing_key, {})[index] = plan
        except LinfoldError as error:
            results[index] = error
    pending = list(groups.values())
    while pending:
        plans = pending.pop(0)
        try:
            results |= zip(plans, _fit_together(list(plans.values())), strict=True)
        except LinfoldError as error:
            results |= dict.fromkeys(plans, error)
            pending += [{index: plan} for index, plan in plans.items() if len(plans) > 1]
    ordered = [results[index] for index in range(len(candidates))]
    if isinstance(ordered[0], LinfoldError) and not any(isinstance(result, Fit) for result in ordered):
        raise ordered[0]
    return ordered


def refit(rows: Rows, fitted: Fit) -> Fit:
    """The same model on all the rows, test rows too, with the penalty and any tuned threshold kept."""
    recipe, tuned = fitted.recipe, fitted.recipe.tunes_threshold
    recipe = replace(
        recipe, penalty=replace(recipe.penalty, alphas=(fitted.alpha,)), threshold=None if tuned else recipe.threshold
    )
    cell_counts = np.pad(rows.cell_counts.sum(axis=1, keepdims=True), ((0, 0), (0, 1), (0, 0)))
    split = Split(labels=rows.split.labels)  # kept summaries name their classes by these
    rows = replace(rows.map(partial(replace, part=None), "refit"), cell_counts=cell_counts, split=split)
    whole = train(rows, recipe)
    if tuned:
        rule = with_thresholds(whole.predictor.rule, np.atleast_1d(np.array(fitted.threshold)))
        whole = replace(whole, predictor=replace(whole.predictor, rule=rule))
    return whole


def fit_moments(rows: Rows, recipe: Recipe, moments: Moments) -> Fit:
    """A direct model from the moments of each class alone. The rows are counted, but never read."""
    plan, design, weight = Plan.of(rebalance(rows, recipe), recipe), rows.design, moments.weight
    sums = weight[:, None] * moments.mean[:, len(moments.scatter) - design.width :]
    totals = require_rows(
        [Totals(moments, design, weight, np.arange(len(weight)), sums)], plan.request.problems, design
    )
    return assemble_without_rows(plan, plan.spec.solve(rows, plan.request, totals, [], rereadable=False))


def _fit_together(plans: list[Plan]) -> list[Fit]:
    rows, loss = plans[0].rows, plans[0].loss
    # Small factorisations between passes gain nothing from threads, which would then spin against the tasks.
    widest = 1000 if loss is None or rows.design.is_smooth else 2000
    with engine.one_blas_thread(rows.design.width * (loss.outputs if loss else 1) < widest):
        if loss is None:
            solutions = _solve_directly(rows, plans)
        else:
            with np.errstate(all="ignore"):  # trial points may overflow, and every point that is kept is checked
                solutions = Likelihood(rows, [plan.request for plan in plans], loss).solve()
        return list(map(assemble, plans, map(_with_missing_codes, solutions)))


def _with_missing_codes(solution: Solution) -> Solution:
    """Such a code is the likeliest cause of a poor fit, and of a failure."""
    notes = missing_code_notes(frozenset().union(*(totals.moments.missing_codes for totals in solution.totals)))
    solution.notes[:0] = notes
    if notes and solution.failure is not None:
        solution.failure = type(solution.failure)(" ".join([str(solution.failure), *notes]))
    return solution


def _solve_directly(rows: Rows, plans: list[Plan]) -> list[Solution]:
    """One pass for the moments of every plan's problems."""
    tables = [table for plan in plans for table in (plan.request.problems, plan.request.validation) if table]
    found, solutions = totals_of(rows, Problems.join(tables)), []
    for plan in plans:
        request = plan.request
        totals = require_rows(islice(found, len(request.problems)), request.problems, rows.design)
        scoring = list(islice(found, len(request.validation or ())))
        solutions.append(plan.spec.solve(rows, request, totals, scoring, rereadable=True))
    return solutions
