"""Logistic regression and generalised linear models: cheap steps, exact end.

After a survey pass, every problem is rehearsed on ever larger samples, which gives a start and a Hessian.
Passes over all the rows then correct it to the full-data optimum. Memory is that of the curvature: width²
per problem, or where that is too much, a few columns of it and a diagonal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linfold.core import engine
from linfold.core.losses.loss import Loss
from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.checkpoint import Checkpoint
from linfold.core.solvers.curvature import choose_design
from linfold.core.solvers.descent import Descent, Start
from linfold.core.solvers.endings import conclude
from linfold.core.solvers.lockstep import differentiate, run_in_lockstep
from linfold.core.solvers.objective import Objective
from linfold.core.solvers.solution import Request, Solution, automatic_alphas, require_rows
from linfold.core.solvers.survey import survey
from linfold.core.summaries.columns import Columns
from linfold.core.summaries.derivatives import Want
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats
from linfold.errors import InputError

PATH_LENGTH = 20
ALPHAS_PER_WAVE = 4
"""Penalties share passes in waves, each starting from where the last one ended."""
CENTRING_RATIO = 100
REHEARSAL_PASSES = 50
MOST_PASSES = {"newton": 200, "matrix-free": 5000, "gd": 100_000}


@dataclass(frozen=True, eq=False)
class _Entry:
    """One problem of one request, with what the survey found."""

    request: int
    problem: int
    columns: Columns
    scale: Floats
    null: Floats


class Likelihood:
    """Fits requests that have the same loss and solver settings, in shared passes."""

    def __init__(self, rows: Rows, requests: Sequence[Request], loss: Loss) -> None:
        self.requests, self.recipe, self.layout = requests, requests[0].recipe, rows.layout
        self.problems = Problems.join([request.problems for request in requests])
        rows = rows.cached()
        self.rows = rows.numbered() if self.problems.has_draws else rows
        surveyed = survey(self.rows, self.problems, loss)
        self.stages = surveyed.stages if self.recipe.solver == "auto" else surveyed.stages[-1:]
        totals = require_rows(surveyed.totals, self.problems, self.layout)
        self.totals: list[list[Totals]] = []
        self.entries: list[_Entry] = []
        for number, request in enumerate(requests):
            own = totals[len(self.entries) :][: len(request.problems)]
            columns = [total.columns for total in own]
            scales = request.penalty_scales(columns, self.layout)
            self.totals.append(own)
            for problem, (total, target) in enumerate(zip(own, request.problems.targets, strict=True)):
                null = self._null_model(total, int(target), loss)
                self.entries.append(_Entry(number, problem, columns[problem], scales[problem], null))
        centre = self.entries[-1].columns.mean[: len(self.layout.dense)] * self.recipe.intercept
        has_l1 = self.recipe.penalty.l1_ratio > 0
        needs_centring = bool(np.any(centre**2 > CENTRING_RATIO**2 * columns[-1].variance[: len(centre)]))
        design = choose_design(self.layout, loss, centre, self.recipe.solver, has_l1)
        self.design = replace(design, needs_centring=needs_centring)

    def solve(self) -> list[Solution]:
        solutions = [self._blank_solution(number) for number in range(len(self.requests))]
        checkpoints = [
            Checkpoint(self.rows, request.recipe, solution.coef)
            for request, solution in zip(self.requests, solutions, strict=True)
        ]
        for first in range(0, max(len(solution.alphas) for solution in solutions), ALPHAS_PER_WAVE):
            wave = [
                (index, at)
                for index, entry in enumerate(self.entries)
                for at in range(first, min(first + ALPHAS_PER_WAVE, len(solutions[entry.request].alphas)))
            ]
            for start in range(0, len(wave), self._batch_size):
                self._solve_batch(wave[start : start + self._batch_size], first, solutions, checkpoints)
        for request, solution, checkpoint in zip(self.requests, solutions, checkpoints, strict=True):
            checkpoint.save()
            if request.validation is not None:
                solution.validation_loss = self._validation_loss(request.validation, solution)
        return solutions

    @property
    def _batch_size(self) -> int:
        """As many problems as their curvature and quasi-Newton memory allow in one pass."""
        design = self.design
        values = design.width * (design.grams * max(design.head, 1) + 4 * design.loss.outputs)
        return max(engine.summary_budget() // (8 * values), 1)

    def _null_model(self, totals: Totals, target: int, loss: Loss) -> Floats:
        moments, layout = totals.moments, self.layout
        theta = np.zeros((loss.outputs, 1 + layout.width))
        if self.recipe.intercept:
            lead = moments.weight @ moments.mean[:, : len(moments.scatter) - layout.width] / moments.total
            mean = moments.weight / moments.total if loss.outputs > 1 else np.array([totals.label_share(target)])
            has_offset = len(lead) > (0 if layout.classes else len(layout.targets))
            theta[:, 0] = loss.start(mean) - (lead[-1] if has_offset else 0)
            if not np.isfinite(theta).all():
                raise InputError(f"Label {layout.targets[target]!r} has one value only in the training rows.")
        return theta.ravel()

    def _blank_solution(self, number: int) -> Solution:
        request = self.requests[number]
        penalty = request.recipe.penalty
        alphas = self._automatic_alphas(number) if penalty.alphas == "auto" else np.sort(penalty.alphas)[::-1]
        shape = (len(request.problems), len(alphas))
        coef = np.full((*shape, self.design.loss.outputs, self.design.width), np.nan)
        return Solution(alphas.astype(np.float64), coef, self.totals[number], np.zeros(shape))

    def _automatic_alphas(self, number: int) -> Floats:
        request = self.requests[number]
        penalty = request.recipe.penalty
        entries = [entry for entry in self.entries if entry.request == number][request.final]
        design = replace(self.design, head=0, coupled=False)
        nulls, wants = np.array([entry.null for entry in entries]), np.full(len(entries), Want.EXACT)
        at_null = differentiate(self.rows, design, request.problems[request.final], nulls, wants)
        scale = np.array([entry.scale for entry in entries])[:, None]
        weight = np.array([1 if penalty.per_weight else entry.columns.weight for entry in entries])[:, None, None]
        curvature = at_null.curvature.tail.reshape(at_null.gradient.shape)[..., 1:] / scale**2 / weight
        return automatic_alphas(at_null.gradient[..., 1:] / scale / weight, curvature, penalty, PATH_LENGTH)

    def _solve_batch(
        self,
        batch: list[tuple[int, int]],
        first: int,
        solutions: list[Solution],
        checkpoints: list[Checkpoint],
    ) -> None:
        """Solve each (entry, penalty) of the batch, and write the answers into `solutions`."""
        objectives, starts = [], []
        for index, at in batch:
            entry = self.entries[index]
            solution, stored = solutions[entry.request], checkpoints[entry.request].recalled
            recipe, outputs = self.requests[entry.request].recipe, self.design.loss.outputs
            objective = Objective.of(entry.columns, entry.scale, self.layout, recipe, solution.alphas[at], outputs)
            known = (
                stored is not None and stored[entry.problem, at],
                first and solution.coef[entry.problem, first - 1],
            )
            warm = next((c for c in known if isinstance(c, np.ndarray) and np.isfinite(c).all()), None)
            objectives.append(objective)
            starts.append(Start(entry.null if warm is None else self._centred(warm) * objective.free, entry.null))

        def record(descents: list[Descent]) -> None:
            if any(checkpoint.is_due for checkpoint in checkpoints):
                for (index, at), descent in zip(batch, descents, strict=True):
                    entry = self.entries[index]
                    solutions[entry.request].coef[entry.problem, at] = self._raw(descent.theta)
                for checkpoint in checkpoints:
                    checkpoint.save()

        resumed = all(checkpoint.recalled is not None for checkpoint in checkpoints)
        descents = self._descend(self.problems[[index for index, _ in batch]], objectives, starts, resumed, record)
        for (index, at), descent in zip(batch, descents, strict=True):
            entry = self.entries[index]
            request, solution = self.requests[entry.request], solutions[entry.request]
            is_final = entry.problem >= request.final.start
            coef = self._raw(conclude(descent, solution, is_final))
            if len(coef) > 1:
                coef[:, 0] -= coef[:, 0].mean()  # a softmax's intercepts matter only by their differences
            entry.columns.fill_unseen(self.layout, coef[:, 1:])
            solution.coef[entry.problem, at] = coef
            solution.train_loss[entry.problem, at] = descent.loss / entry.columns.weight

    def _descend(
        self,
        problems: Problems,
        objectives: list[Objective],
        starts: list[Start],
        resumed: bool,
        record: Callable[[list[Descent]], None],
    ) -> list[Descent]:
        """Rehearse on each sample in turn, then descend on all the rows."""
        design, recipe, used = self.design, self.recipe, problems.weights > 0
        for stage in () if resumed else self.stages[:-1]:
            sizes = np.maximum((used * stage.rows.counts).sum(axis=(1, 2)), 1)
            descents = [
                Descent(design, _with_weak_prior(objective, size), recipe, size, start, rehearsal=True)
                for objective, size, start in zip(objectives, sizes, starts, strict=True)
            ]
            run_in_lockstep(stage.rows, design, stage.reweigh(problems), descents, REHEARSAL_PASSES)
            later = self.stages[self.stages.index(stage) + 1].rates
            shares = np.where(used, stage.rates / np.where(later > 0, later, 1), 1).min(axis=(1, 2))
            starts = [descent.handover(share) for descent, share in zip(descents, shares, strict=True)]
        sizes = (used * self.rows.counts).sum(axis=(1, 2))
        descents = [
            Descent(design, objective, recipe, size, start, rehearsal=False)
            for objective, size, start in zip(objectives, sizes, starts, strict=True)
        ]
        method = "gd" if recipe.solver == "gd" else "newton" if descents[0].is_newton else "matrix-free"
        most_passes = recipe.max_passes or MOST_PASSES[method]
        run_in_lockstep(self.rows, design, problems, descents, most_passes, lambda: record(descents))
        return descents

    def _validation_loss(self, validation: Problems, solution: Solution) -> Floats:
        """One pass scores every penalty of every fold."""
        count, alphas = len(validation), len(solution.alphas)
        thetas = np.array([self._centred(coef) for path in solution.coef[:count] for coef in path])
        problems = validation[np.repeat(np.arange(count), alphas)]
        losses = differentiate(self.rows, self.design, problems, thetas, np.zeros(len(thetas), int)).value
        # A fold's rows stand for their weight at the training rows' mean weight.
        rows = np.einsum("pfc,fc->p", validation.weights, self.rows.counts)
        trained = solution.totals[-1].moments.total / np.sum(self.problems.weights[-1] * self.rows.counts)
        return losses.reshape(count, alphas) / np.maximum(rows * trained, 1e-300)[:, None]  # type: ignore[no-any-return]

    def _raw(self, theta: Floats) -> Floats:
        coef = theta.reshape(-1, self.design.width).copy()
        coef[:, 0] -= coef[:, 1 : 1 + len(self.design.centre)] @ self.design.centre
        return coef

    def _centred(self, coef: Floats) -> Floats:
        theta = coef.copy()
        theta[:, 0] += coef[:, 1 : 1 + len(self.design.centre)] @ self.design.centre
        return theta.ravel()


def _with_weak_prior(objective: Objective, rows: float) -> Objective:
    """A sample may be separable where the data is not. A fraction of a row's worth of ridge keeps it finite."""
    prior = 0.25 * objective.columns.weight / rows * objective.spread**2
    prior[:: 1 + len(objective.columns.mean)] = 0
    return replace(objective, l2=objective.l2 + prior)
