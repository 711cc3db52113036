"""Newton's method for any number of terms with many levels, at one pass a step.

Each step absorbs the levels by a sparse solve, and factorises what that leaves of the other columns. The fit ends where
a step from the gradient of all the rows promises nothing and moves no coefficient by more than the tolerance.
"""

from math import inf, isfinite, sqrt

import numpy as np

from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import EPSILON, shortest
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss
from linfold.core.optimize.absorption import EXACT, Absorption, LevelPasses, Projection, all_levels, can_absorb
from linfold.core.optimize.convergence import NewtonConvergence
from linfold.core.optimize.hessian import Step
from linfold.core.optimize.least_squares import NEARLY_PERFECT, REFINE_ABOVE
from linfold.core.optimize.lockstep import (
    LOSS_ROUNDING,
    RAPID,
    SATURATION,
    Point,
    Progress,
    Status,
    backtracking_factor,
)
from linfold.core.optimize.newton import MOST_TRIALS, VANISHED, Stopped
from linfold.core.optimize.schur import Unsolved
from linfold.core.optimize.solution import name_terms
from linfold.core.recipe import Recipe
from linfold.core.summaries.levels import Combinations, LevelSummarizer, LevelSums
from linfold.core.types import Floats, Mask
from linfold.wording import counted, listed

MOST_STEPS = 200
LOOSEST, TIGHTEST = 0.1, 1e-4
"""What a step's solve leaves of the residual: far from the optimum, and where the step is to prove convergence."""
NOISE = 1e-24
"""A squared residual below this share of the null loss may be rounding, which a singular system cannot remove."""
LONGEST_MOVE = 3.0
"""Of one level's effect in a step. A rare level has too little curvature to be trusted further."""
SEPARATED_EFFECT = 30.0
NAMED_LEVELS = 3
RUNAWAY = 0.01
"""A coefficient that still moves the predictor this much when the loss no longer falls has no finite optimum."""


def suits_many_levels(design: DesignInfo, loss: Loss, recipe: Recipe) -> bool:
    is_plain = loss.outputs == 1 and not (isinstance(loss, GLMLoss) and loss.has_edge) and not design.is_smooth
    # SMOTE's rows lie between two cells of an interaction.
    has_one_level = "smote" not in recipe.rebalance.method or not (design.sparse and design.has_fixed_effects)
    is_newton = recipe.solver in ("auto", "newton") and not recipe.penalty.l1_ratio
    return is_plain and has_one_level and is_newton and can_absorb(design, all_levels(design))


class ManyLevels:
    """Fits one problem at one penalty, from `progress.theta`."""

    def __init__(self, rows: Rows, problem: Problems, progress: Progress, tolerance: float, most_passes: int) -> None:
        structure, objective = progress.structure, progress.objective
        self.progress, self.objective, self.design, self.loss = progress, objective, structure.design, structure.loss
        self.tolerance, self.passes_left = tolerance, most_passes
        self.is_quadratic = isinstance(self.loss, GLMLoss) and (self.loss.name, self.loss.link) == (
            "gaussian",
            "identity",
        )
        # Without a penalty the levels stand in for the intercept, and base levels are chosen at the end.
        is_penalised = objective.is_penalised
        self.terms = terms = AbsorbedTerms.of(
            self.design, all_levels(self.design), objective.free, is_penalised and bool(objective.free[0])
        )
        free_levels = terms.by_level(objective.free) > 0 if is_penalised else np.ones(terms.size, bool)
        summarizer = LevelSummarizer(self.design, terms, problem, self.loss, structure.centre, progress.theta)
        self.passes = LevelPasses(rows, summarizer, self._count_pass)
        self.projection = Projection(self.passes, objective, free_levels)
        self.sums: LevelSums | None = None
        """The latest Hessian, until a step has used it."""
        self.absorption: Absorption | None = None
        """Where the curvature is constant, the fit's own serves for standard errors."""
        self.rank: int | None = None
        """Of the columns beside the intercept, where there is no penalty."""
        self.notes: list[str] = []

    def run(self, mean_target: float | None) -> None:
        """`mean_target` is given for a cold start."""
        try:
            self._minimise(self._begin(mean_target))
            if not self.objective.is_penalised:
                self._identify()
            elif (lost := self._involved(self.projection.aliases) | self._involved(self.projection.flat)).any():
                self.progress.imprecise = lost
                raise Stopped(Status.IMPRECISE)
            self.progress.status = Status.CONVERGED
        except Stopped as stopped:
            self.progress.status = stopped.status
        except Unsolved:
            self.progress.status = Status.STALLED

    def _count_pass(self) -> None:
        if not self.passes_left:
            raise Stopped(Status.UNFINISHED)
        self.passes_left -= 1
        self.progress.values.append(inf)

    def _point(self, theta: Floats, sums: LevelSums) -> Point:
        is_finite = isfinite(sums.loss + sums.gradient.sum() + (0 if sums.by_level is None else sums.by_level.sum()))
        self.progress.values[-1] = value = sums.loss + self.objective.penalty(theta) if is_finite else inf
        return Point(theta, sums.loss, value, sums.gradient + self.objective.l2 * theta, None)

    def _evaluate(self, theta: Floats) -> Point:
        self.passes.at(theta)
        if self.is_quadratic:
            return self._point(theta, self.passes.fold(self.passes.summarizer.gradient, "gradient"))
        self.sums = self.projection.system = None  # their memory is needed for the next
        self.sums = self.passes.hessian()
        return self._point(theta, self.sums)

    def _begin(self, mean_target: float | None) -> Point:
        """From the null model, a level with many times the mean count would be thrown far past its optimum."""
        progress, loss, theta = self.progress, self.loss, self.progress.theta
        is_log = isinstance(loss, GLMLoss) and loss.link == "log" and loss.has_exact_hessian
        is_guessed = mean_target is not None and is_log and not np.isfinite(loss.bounds).any()
        self.passes.at(theta, mean_target if is_guessed else None)
        self.sums = self.passes.hessian() if self.objective.is_penalised else self.passes.begin()
        if (here := self._point(theta, self.sums)).value == inf:
            raise Stopped(Status.INFEASIBLE)
        if self.passes.separations and not self.passes.profile.counts.any():
            progress.theta = self.terms.by_coefficient(self.passes.separations[0], 0)
            raise Stopped(Status.SEPARATED)
        progress.loss, progress.null_loss = here.loss, abs(here.value)
        if not is_guessed:
            return here
        there = self._evaluate(self._step(here, LOOSEST**2).target)
        return there if there.value < here.value else self._evaluate(theta)

    def _minimise(self, here: Point) -> None:
        progress, objective = self.progress, self.objective
        reduction, test = sqrt(EXACT) if self.is_quadratic else LOOSEST, NewtonConvergence(progress, self.tolerance)
        can_separate = self.loss.can_separate and not objective.is_penalised
        unit = progress.null_loss / progress.rows
        for _ in range(MOST_STEPS):
            progress.theta, progress.loss = here.theta, here.loss
            sums, step, previous = self.sums, self._step(here, reduction), test.last
            if sums is not None and self._needs_no_check(here, step):
                self._finish_from_table(here, step, sums)
                return
            del sums
            if step.decrement < LOSS_ROUNDING * here.value and reduction > TIGHTEST:
                step = self._step(here, TIGHTEST)  # a loose solve may not have seen the weakest connections
            test.update(here, step, self._rounding(here) ** 2, 0)
            if can_separate and previous / RAPID < step.decrement < min(previous, VANISHED * unit):
                is_running = np.abs(step.direction) * np.where(self._is_level, 1, objective.spread) > RUNAWAY
                if is_running.any():
                    progress.separated = is_running
                    break
            if test.is_done:
                progress.theta = step.target if test.is_quadratic else here.theta
                progress.imprecise = np.abs(step.direction) > 1e-4 * step.error_scale
                break
            here = self._search(here, step)
            share = sqrt(abs(step.decrement) / max(progress.null_loss, 1e-300))
            reduction = TIGHTEST if self.is_quadratic else float(np.clip(share, TIGHTEST, LOOSEST))
        else:
            raise Stopped(Status.UNFINISHED)
        is_binary = not isinstance(self.loss, GLMLoss) or self.loss.name == "binomial"
        if can_separate and is_binary and progress.separated is not None and here.loss < SATURATION * unit:
            raise Stopped(Status.SEPARATED)

    def _needs_no_check(self, here: Point, step: Step) -> bool:
        """Whether the sums of least squares have kept their digits, so that a further pass would say nothing new."""
        projection = self.projection
        is_well_conditioned = projection.condition < REFINE_ABOVE and self.passes.summarizer.basis is None
        is_held = projection.system is not None and not projection.system.reads_rows
        return (
            self.is_quadratic
            and is_well_conditioned
            and is_held
            and step.decrement / 2 < (1 - NEARLY_PERFECT) * here.value
        )

    def _finish_from_table(self, here: Point, step: Step, sums: LevelSums) -> None:
        """One step of iterative refinement, with the true residual at the step's end from the sums."""
        assert sums.gram is not None and sums.by_level is not None and self.projection.system is not None
        terms, progress, whitened, cross = self.terms, self.progress, self.projection.whitened, sums.by_level[:, 1:]
        kept, start = step.direction[terms.kept], terms.by_level(step.direction)[:, None]
        right, floor = -terms.by_level(here.gradient) - cross @ kept, np.r_[NOISE * progress.null_loss]
        levels = self.projection.system.solve(right[:, None], start, floor, np.r_[TIGHTEST])[0][:, 0]
        gradient = here.gradient[terms.kept] + sums.gram @ kept + self.projection.ridge * kept + levels @ cross
        correction = whitened.as_coefficients(gradient @ whitened.kept)
        progress.theta = here.theta + terms.by_coefficient(levels, kept) - correction
        progress.values.append(here.value - step.decrement / 2)
        progress.loss = progress.values[-1] - self.objective.penalty(progress.theta)

    @property
    def _is_level(self) -> Mask:
        return self.terms.by_coefficient(np.ones(self.terms.size), 0) > 0

    def _step(self, here: Point, reduction: float) -> Step:
        terms, objective, projection = self.terms, self.objective, self.projection
        gradient, floor = terms.by_level(here.gradient), NOISE * self.progress.null_loss
        if (sums := self.sums) is None:
            assert projection.system is not None
            right = gradient[:, None]
            solved = projection.system.solve(right, 0 * right, np.r_[floor], np.r_[reduction])[0][:, 0]
        else:
            assert sums.by_level is not None
            ridge, self.sums = terms.by_level(objective.l2), None
            if self.loss.can_separate and self.passes.summarizer.mean_target is None:
                ridge = np.maximum(ridge, np.abs(gradient) / LONGEST_MOVE - sums.by_level[:, 0])
            solved = projection.update(sums, ridge, gradient, floor, reduction)
        whitened = projection.whitened
        slopes = here.gradient[terms.kept] @ whitened.kept - gradient @ whitened.levels
        direction = -terms.by_coefficient(solved, 0) - whitened.as_coefficients(slopes)
        step = Step.to(here.theta + direction, here.theta, here.gradient, objective, direction)
        return step._replace(decrement=float(gradient @ solved + slopes @ slopes))

    def _rounding(self, here: Point) -> float:
        """The norm of the rounding errors in the predictors, weighted by curvature. Its square is a decrement."""
        sizes = abs(here.theta[0]) + np.abs(here.theta[self.terms.kept]) @ self.projection.spread
        return EPSILON * sqrt(self.projection.curvature) * float(sizes + np.abs(self.terms.by_level(here.theta)).max())

    def _search(self, here: Point, step: Step) -> Point:
        length = min(10 * here.value / step.decrement, 1.0) if min(step.decrement, here.value) > 0 else 1.0
        rounding = 1e-14 * self.progress.null_loss + 4 * self._rounding(here) * sqrt(abs(here.value))
        for _ in range(MOST_TRIALS):
            there = self._evaluate(here.theta + length * step.direction)
            if (factor := backtracking_factor(self.objective, here, there, rounding)) == 1:
                return there
            length *= factor
        raise Stopped(Status.STALLED)

    def _identify(self) -> None:
        """Choose one among the coefficients that predict the training rows alike, and say what the rows leave open."""
        progress, terms, passes, projection = self.progress, self.terms, self.passes, self.projection
        absorption, aliases = projection.absorption(), projection.aliases
        assert aliases is not None
        self.absorption = absorption if self.is_quadratic else None
        self.rank = absorption.rank - int(self.objective.free[0])
        # A column that was independent at the start can only have lost its curvature to perfectly predicted rows.
        if (lost := self._involved(projection.flat)).any():
            progress.separated = lost if progress.separated is None else lost | progress.separated
        kept = progress.theta[terms.kept]
        both = np.vstack([absorption.aliases, -aliases.levels])
        kept, effects = np.split(
            shortest(np.r_[kept, terms.by_level(progress.theta)], both, slice(len(kept))), [len(kept)]
        )
        shares = terms.by_level(np.r_[1, self.objective.columns.mean]) * (passes.profile.rows > 0)
        constant = progress.theta[0] + self._share_out(effects, shares)
        progress.theta = terms.by_coefficient(self._with_separated(effects), kept)
        self._rebase(progress.theta, constant)
        if passes.separations:
            progress.without_events = terms.by_coefficient(np.sum(passes.separations, axis=0), 0) != 0
        self.notes = self._describe(self._involved(aliases))

    def _involved(self, null_space: Combinations | None) -> Mask:
        parts = 0 if null_space is None else self.projection.involved(null_space).sum(axis=1)
        return self.terms.by_coefficient(np.zeros(self.terms.size), parts) > 0

    def _share_out(self, effects: Floats, shares: Floats) -> float:
        """Centre each term, and return the constant. What two terms could both explain goes to the narrower.

        A new worker in a known firm then gets the firm's effect. A fixed effect goes before other terms.
        """
        levels, is_fixed = self.terms.levels, self.terms.is_fixed_effect
        for narrow, wide, narrow_roots, wide_roots in self.passes.profile.components(self.terms):
            sides = [(levels[wide], wide_roots), (levels[narrow], narrow_roots)]
            (giver, given), (taker, taken) = sides[:: -1 if is_fixed[wide] and not is_fixed[narrow] else 1]
            size = len(given) + len(taken)
            weights = np.bincount(given, shares[giver], size)
            means = np.bincount(given, shares[giver] * effects[giver], size) / np.where(weights > 0, weights, 1)
            effects[giver] -= means[given]
            effects[taker] += means[taken]
        constants = [np.average(effects[part], weights=shares[part]) for part in levels]
        effects -= np.repeat(constants, np.diff(self.terms.starts))
        effects[shares == 0] = 0
        return float(sum(constants))

    def _with_separated(self, effects: Floats) -> Floats:
        """The levels of each round must outweigh those that share their rows: the finite, and those of later rounds."""
        for signs in reversed(self.passes.separations):
            later = sorted(np.abs(effects[levels]).max() for levels in self.terms.levels)
            effects += signs * (SEPARATED_EFFECT + sum(later[1:]))
        return effects

    def _rebase(self, theta: Floats, constant: float) -> None:
        """Measure each column's levels against its base. Without an intercept, the first term takes the constant."""
        design, has_intercept = self.design, bool(self.objective.free[0])
        bases = list(zip(design.level_slots, design.base_slots(self.objective.columns.mean), strict=True))
        for slots, base in bases[not has_intercept :]:
            constant += (shift := theta[1 + base])
            theta[1:][slots] -= shift
        theta[0] = constant * has_intercept
        if not has_intercept:
            theta[1:][bases[0][0] if bases else design.slots[all_levels(design)[0]]] += constant

    def _describe(self, aliased: Mask) -> list[str]:
        passes, names, rows = self.passes, self.terms.names, self.passes.profile.rows
        counts, facts = [np.count_nonzero(rows[levels]) for levels in self.terms.levels], []
        for (narrow, wide), components in passes.profile.component_counts(self.terms, rows > 0).items():
            if components > 1 and components == counts[narrow]:
                facts.append(f"{names[wide]!r} is nested in {names[narrow]!r}, so their effects are aliased")
            elif components > 1:
                pair = f"{names[wide]!r} and {names[narrow]!r}"
                facts.append(f"{pair} form {components:,} disconnected groups, between which their effects are aliased")
        if singletons := int(np.sum(rows == 1)):
            facts.append(f"{counted(singletons, 'level')} with one row")
        if passes.separations:
            slots = np.flatnonzero(self.terms.by_coefficient(np.sum(passes.separations, axis=0), 0)) - 1
            left_out = f"{counted(len(slots), 'level')} with no events or nothing else"
            named = listed(self.design.names_of(slots[:NAMED_LEVELS]))
            facts.append(
                f"{left_out} ({named}{', …' * (len(slots) > NAMED_LEVELS)}), whose rows are predicted perfectly"
            )
        notes = [f"Among the levels: {'; '.join(facts)}."] if facts else []
        if aliased.any():
            notes.append(
                "These terms are aliased with the levels or with each other, and get the minimum-norm solution: "
                f"{name_terms(self.design, aliased[1:])}."
            )
        return notes
