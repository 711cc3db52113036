"""Maximum likelihood for logistic regression and generalised linear models.

Fits to samples give each problem a warm start and a Hessian. Quasi-Newton passes over all the rows then reach the
optimum, and where that is in doubt Newton's method finishes. Memory is width² per problem, or where that is too much,
a few columns of the Hessian and its diagonal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

import numpy as np

from linfold.core import engine
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss
from linfold.core.optimize.checkpoint import Checkpoint
from linfold.core.optimize.diagnostics import conclude
from linfold.core.optimize.first_pass import first_pass
from linfold.core.optimize.hessian import WIDEST_HESSIAN, choose_structure, is_complete
from linfold.core.optimize.lbfgs import QuasiNewton, Start
from linfold.core.optimize.lockstep import Passes, Progress, Query, Status, differentiate, run_in_lockstep
from linfold.core.optimize.many_levels import ManyLevels, suits_many_levels
from linfold.core.optimize.newton import Newton, exact_structure, solve_on_working_sets
from linfold.core.optimize.objective import Objective
from linfold.core.optimize.smoothing import Smoothing, smoothing_structure
from linfold.core.optimize.solution import Request, Solution, automatic_alphas, require_rows
from linfold.core.optimize.warm_start import Descents
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.derivatives import HessianPrecision, HessianStructure
from linfold.core.summaries.design_effect import design_effects
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats
from linfold.errors import InputError

PATH_LENGTH = 20
ALPHAS_PER_WAVE = 4
"""Penalties share passes in waves, each starting from where the last one ended."""
CENTRING_RATIO = 100
FIRST_ORDER_PASSES = 200
"""After so many, a wide L1 fit turns to a working set."""
MOST_PASSES = {"with a Hessian": 1000, "matrix-free": 5000, "gd": 100_000}


@dataclass(frozen=True, eq=False)
class _PenaltyPath:
    """One problem of a request, and the solution in which its coefficients go, penalty by penalty."""

    request: Request
    problem: int
    scale: Floats
    null: Floats
    solution: Solution
    checkpoint: Checkpoint

    @property
    def columns(self) -> ColumnStats:
        return self.solution.totals[self.problem].columns

    @property
    def mean_target(self) -> float:
        return self.solution.totals[self.problem].label_share(self.request.problems.targets[self.problem])

    @property
    def coef(self) -> Floats:
        """(alphas, outputs, width), a view that is NaN until solved."""
        return self.solution.coef[self.problem]  # type: ignore[no-any-return]

    def known(self, at: int, per_wave: int = ALPHAS_PER_WAVE) -> Floats | None:
        """An earlier run's coefficients at this penalty, or else those that ended the last wave."""
        stored, wave = self.checkpoint.recalled, at - at % per_wave
        guesses = [*([] if stored is None else [stored[self.problem, at]]), *self.coef[:wave][-1:]]
        return next((coef for coef in guesses if np.isfinite(coef).all()), None)


class Likelihood:
    """Fits requests that have the same loss and solver settings, in shared passes."""

    def __init__(self, rows: Rows, requests: Sequence[Request], loss: Loss) -> None:
        self.requests, self.recipe, self.design = requests, requests[0].recipe, rows.design
        self.problems = Problems.join([request.problems for request in requests])
        rows = rows.cached()
        self.rows = rows.numbered() if self.problems.has_draws else rows
        totals, stages = first_pass(self.rows, self.problems, loss)
        self.stages = stages if self.recipe.solver == "auto" else stages[-1:]
        self.totals = require_rows(totals, self.problems, self.design)
        columns = self.totals[-1].columns
        centre = columns.centre(self.design) * self.recipe.intercept
        needs_centring = bool(np.any(centre**2 > CENTRING_RATIO**2 * columns.variance))
        has_l1, solver = self.recipe.penalty.l1_ratio > 0, self.recipe.solver
        whole = replace(choose_structure(self.design, loss, centre, has_l1), needs_centring=needs_centring)
        self.structure = replace(whole, head=0, coupled=False) if solver in ("lbfgs", "gd") else whole
        self.full_structure = whole if is_complete(whole, has_l1) else None
        if self.design.is_smooth:
            self.structure, self.full_structure = smoothing_structure(whole), None
        # The whole Hessian has more safeguards, which huge codes for missing values need.
        has_codes = any(totals.moments.missing_codes for totals in self.totals)
        # Thousands of levels hold some without events, which the whole Hessian takes dozens of passes to give up.
        may_separate = loss.can_separate and all(request.recipe.penalty.alphas == (0,) for request in requests)
        is_preferred = self.design.has_fixed_effects or (may_separate and self.design.width >= WIDEST_HESSIAN)
        is_wide = self.full_structure is None or (is_preferred and not has_codes)
        self.has_many_levels = is_wide and suits_many_levels(self.design, loss, self.recipe)
        self.needs_barrier = self.full_structure is not None and isinstance(loss, GLMLoss) and loss.has_edge

    def solve(self) -> list[Solution]:
        totals = iter(self.totals)
        by_request = [self._paths(request, list(islice(totals, len(request.problems)))) for request in self.requests]
        paths = [path for group in by_request for path in group]
        if self.has_many_levels:
            for index, path in enumerate(paths):
                self._solve_with_many_levels(self.problems[[index]], path)
        else:
            self._solve_in_waves(paths)
        for path, *_ in by_request:
            path.checkpoint.save()
            if path.request.validation is not None:
                path.solution.validation_loss = self._validation_loss(path.request.validation, path.solution)
        return [path.solution for path, *_ in by_request]

    def _solve_in_waves(self, paths: list[_PenaltyPath]) -> None:
        for first in range(0, max(len(path.coef) for path in paths), ALPHAS_PER_WAVE):
            wave = [
                (index, at)
                for index, path in enumerate(paths)
                for at in range(len(path.coef))[first : first + ALPHAS_PER_WAVE]
            ]
            for start in range(0, len(wave), self._batch_size):
                batch = wave[start : start + self._batch_size]
                self._descend(self.problems[[index for index, _ in batch]], [(paths[index], at) for index, at in batch])

    def _solve_with_many_levels(self, problem: Problems, path: _PenaltyPath) -> None:
        """One fit at a time, since each needs a cross table of its own, and its solves cost more than its passes."""
        solution, recipe, is_final = path.solution, self.recipe, path.problem >= path.request.final.start
        for at, alpha in enumerate(solution.alphas):
            objective = Objective.of(path.columns, path.scale, self.design, path.request.recipe, alpha)
            # An unpenalised fit may hold the large effects of levels that had no events.
            known = path.known(at, per_wave=1) if alpha else None
            theta = path.null if known is None else self.structure.centred(known) * objective.free
            progress = Progress(self.structure, objective, problem.sizes(self.rows)[0], theta)
            most_passes = recipe.max_passes or MOST_PASSES["matrix-free"]
            solver = ManyLevels(self.rows, problem, progress, recipe.tolerance, most_passes)
            solver.run(path.mean_target if known is None else None)
            if (
                progress.status not in (Status.CONVERGED, Status.SEPARATED)
                and self.full_structure
                and solver.passes_left
            ):
                self._descend(problem, [(path, at)])
                continue
            path.coef[at] = conclude(progress, solution, is_final, recipe)
            solution.train_loss[path.problem, at] = progress.loss / path.columns.weight
            if is_final:
                solution.rank, solution.absorption = solver.rank, solver.absorption
                solution.notes += [note for note in solver.notes if note not in solution.notes]
            if path.checkpoint.is_due:
                path.checkpoint.save()

    @property
    def _batch_size(self) -> int:
        """As many problems as their curvature and quasi-Newton memory allow in one pass."""
        structure = self.full_structure or self.structure
        rows = structure.width if structure.hessian_places is None else structure.head
        values = structure.grams * rows * max(structure.head, 1) + 4 * structure.width * structure.loss.outputs
        return max(engine.summary_budget() // (8 * values), 1)

    def _paths(self, request: Request, totals: list[Totals]) -> list[_PenaltyPath]:
        scales = request.penalty_scales([total.columns for total in totals], self.design)
        nulls = list(map(self._null_model, totals, request.problems.targets))
        if request.recipe.penalty.alphas == "auto":
            alphas = self._automatic_alphas(request, totals, scales, nulls)
        else:
            alphas = np.sort(np.array(request.recipe.penalty.alphas, np.float64))[::-1]
        coef = np.full((len(totals), len(alphas), self.structure.loss.outputs, self.structure.width), np.nan)
        solution = Solution(alphas, coef, totals, np.zeros(coef.shape[:2]))
        checkpoint = Checkpoint(self.rows, request.recipe, coef)
        return [_PenaltyPath(request, at, scales[at], nulls[at], solution, checkpoint) for at in range(len(totals))]

    def _null_model(self, totals: Totals, target: int) -> Floats:
        moments, design, loss = totals.moments, self.design, self.structure.loss
        theta = np.zeros((loss.outputs, 1 + design.width))
        if self.recipe.intercept:
            lead = moments.weight @ moments.mean[:, : len(moments.scatter) - design.width] / moments.total
            mean = moments.weight / moments.total if loss.outputs > 1 else np.array([totals.label_share(target)])
            has_offset = len(lead) > (0 if design.classes else len(design.targets))
            theta[:, 0] = loss.fit_intercept_only(mean) - (lead[-1] if has_offset else 0)
            if not np.isfinite(theta).all():
                raise InputError(f"Label {design.targets[target]!r} has one value only in the training rows.")
        return theta.ravel()

    def _automatic_alphas(
        self, request: Request, totals: list[Totals], scales: list[Floats], nulls: list[Floats]
    ) -> Floats:
        penalty, final = request.recipe.penalty, request.final
        structure, problems = replace(self.structure, head=0, coupled=False), request.problems[final]
        at_null = differentiate(
            self.rows, problems, [Query(structure, null, HessianPrecision.DOUBLE) for null in nulls[final]]
        )
        shape = len(problems), structure.loss.outputs, structure.width
        gradient = np.reshape([point.gradient for point in at_null], shape)[..., 1:]
        curvature = np.reshape([point.grams.tail for point in at_null if point.grams], shape)[..., 1:]
        if not np.isfinite(sum(point.loss for point in at_null)):
            raise InputError("The null model's mean is outside the family's range, so list the penalties (--alpha).")
        scale = np.array(scales[final])[:, None]
        weight = np.array([1 if penalty.per_weight else total.columns.weight for total in totals[final]])[:, None, None]
        return automatic_alphas(gradient / scale / weight, curvature / scale**2 / weight, penalty, PATH_LENGTH)

    def _descend(self, problems: Problems, places: list[tuple[_PenaltyPath, int]]) -> None:
        """Solve each path at one of its penalties, first on the samples and then on all the rows."""
        structure, recipe, objectives, starts = self.structure, self.recipe, [], []
        for path, at in places:
            alpha, known = path.solution.alphas[at], path.known(at)
            objective = Objective.of(
                path.columns, path.scale, self.design, path.request.recipe, alpha, structure.loss.outputs
            )
            objectives.append(objective)
            starts.append(Start(path.null if known is None else structure.centred(known) * objective.free, path.null))
        if any(path.checkpoint.recalled is None for path, _ in places) and not self.needs_barrier:
            starts = Descents(structure, recipe, problems, objectives, starts).warm_starts(self.stages)
        fits = [
            Progress(structure, objective, size, start.theta, values=list(start.values))
            for objective, size, start in zip(objectives, problems.sizes(self.rows), starts, strict=True)
        ]

        def keep_progress() -> None:
            if due := {path.checkpoint for path, _ in places if path.checkpoint.is_due}:
                for (path, at), progress in zip(places, fits, strict=True):
                    path.coef[at] = progress.structure.raw(progress.theta)
                for checkpoint in due:
                    checkpoint.save()

        paths = [path for path, _ in places]
        if self.design.is_smooth:
            solvers = list(map(self._smooth, fits, places, design_effects(self.rows, problems).tolist()))
        else:
            solvers = list(map(self._minimise, fits, starts, paths))
        method = "with a Hessian" if self.full_structure else "gd" if recipe.solver == "gd" else "matrix-free"
        run_in_lockstep(self.rows, problems, solvers, recipe.max_passes or MOST_PASSES[method], keep_progress)
        for (path, at), progress in zip(places, fits, strict=True):
            path.coef[at] = conclude(progress, path.solution, path.problem >= path.request.final.start, recipe)
            path.solution.train_loss[path.problem, at] = progress.loss / path.columns.weight

    def _smooth(self, progress: Progress, place: tuple[_PenaltyPath, int], design_effect: float) -> Passes[None]:
        path, at = place
        request, problem, progress.theta = path.request, path.problem, path.null
        excluded = request.excluded[problem // request.shape.per_set] if request.excluded else ()
        solver = Smoothing(progress, self.recipe.tolerance, design_effect, request.smooth_starts.get(problem), excluded)
        if (fit := (yield from solver.run())) is not None:
            path.solution.smooth_fits[problem], path.solution.freedom[problem, at] = fit, fit.freedom

    def _minimise(self, progress: Progress, start: Start, path: _PenaltyPath) -> Passes[None]:
        """Descend, and finish by Newton's method whatever that leaves unproven."""

        def newton(progress: Progress, structure: HessianStructure, null: Floats) -> Passes[None]:
            return Newton(progress, exact_structure(structure), null, path.mean_target, self.recipe.tolerance).run()

        if self.full_structure is not None:
            if self.needs_barrier:
                progress.theta = start.null  # the barrier's path begins far from the edge
            else:
                yield from QuasiNewton(progress, self.recipe, start).run()
            if progress.status is not Status.CONVERGED:
                yield from newton(progress, self.full_structure, start.null)
            return
        most_passes = FIRST_ORDER_PASSES if progress.objective.has_l1 else inf
        yield from QuasiNewton(progress, self.recipe, start, has_successor=False).run(most_passes)
        if progress.objective.has_l1 and progress.status in (Status.UNFINISHED, Status.STALLED, Status.IMPRECISE):
            yield from solve_on_working_sets(
                progress, start.null, lambda part: newton(part, part.structure, 0 * part.theta)
            )
            if progress.status in (Status.UNFINISHED, Status.STALLED):
                resumed = Start(progress.theta, start.null, progress.null_loss)
                yield from QuasiNewton(progress, self.recipe, resumed, has_successor=False).run()

    def _validation_loss(self, validation: Problems, solution: Solution) -> Floats:
        """One pass scores every penalty of every fold."""
        count, alphas = len(validation), len(solution.alphas)
        thetas = (self.structure.centred(coef) for path in solution.coef[:count] for coef in path)
        problems = validation[np.repeat(np.arange(count), alphas)]
        structure = self.structure
        if isinstance(structure.loss, GLMLoss):
            structure = replace(structure, loss=replace(structure.loss, is_clipped=True))
        evaluations = differentiate(
            self.rows, problems, [Query(structure, theta, HessianPrecision.NONE) for theta in thetas]
        )
        losses = np.array([evaluation.loss for evaluation in evaluations])
        # A fold's rows stand for their weight at the training rows' mean weight.
        rows = np.einsum("pfc,fc->p", validation.weights, self.rows.counts)
        trained = solution.totals[-1].moments.total / np.sum(self.problems.weights[-1] * self.rows.counts)
        return losses.reshape(count, alphas) / np.maximum(rows * trained, 1e-300)[:, None]  # type: ignore[no-any-return]
