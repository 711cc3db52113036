"""Partials absorbed levels out of the other columns (Frisch, Waugh and Lovell), for Newton steps and for errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import Levels
from linfold.core.linalg.factor import EPSILON, Factor
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss
from linfold.core.optimize.hessian import WIDEST_HESSIAN
from linfold.core.optimize.objective import Objective
from linfold.core.optimize.schur import LevelSystem, PairFactors, Unsolved
from linfold.core.summaries.levels import Combinations, LevelProfile, LevelSummarizer, LevelSums
from linfold.core.types import Floats, Mask
from linfold.errors import ConvergenceError

EXACT = 1e-17
"""The squared error of a projection, as a share of its column's sum of squares, where the rank or errors rest on it."""
DOUBTFUL_CONDITION = 1e10
TABLE_SHARE = 1 / 8
"""Of the memory limit. The cross table is held twice while it is sorted, and the next is gathered beside it."""
FEW_KEPT = 8
"""So many columns take no more memory than any solver's own vectors."""
MOST_KEPT = 512
"""Each kept column costs a solve. Only fixed effects, which ask for this solver, may have more."""


@dataclass(frozen=True, eq=False)
class Absorption:
    """The kept columns, less their weighted projection on the absorbed levels and so on the intercept."""

    whitened: Combinations
    """Of the partialled columns, such that their information is the identity. So `whitened.kept` is a root of the
    inverse Schur complement, which is the sandwich's bread."""
    aliases: Floats
    """(kept, m): the combinations of kept columns of which the levels leave nothing."""
    profile: LevelProfile
    """Without the rows that a level without events predicts perfectly."""

    @property
    def terms(self) -> AbsorbedTerms:
        return self.whitened.terms

    @cached_property
    def rank(self) -> int:
        """Of the whole design. The levels' share includes the intercept."""
        levels = self.profile.rank(self.terms, self.profile.rows > 0, range(len(self.terms.spans)))
        return levels + int(self.whitened.kept.shape[1])


def all_levels(design: DesignInfo) -> list[int]:
    """The places of the terms that can be absorbed."""
    return [place for place, term in enumerate(design.terms) if isinstance(term, Levels) or term.is_fixed_effect]


def can_absorb(design: DesignInfo, places: list[int]) -> bool:
    """Whether the other columns are few enough to be projected on these terms."""
    levels = sum(design.terms[place].width for place in places)
    kept, most = design.width - levels, WIDEST_HESSIAN if design.has_fixed_effects else MOST_KEPT
    return levels > 0 and kept < most and (kept <= FEW_KEPT or 8 * kept * (levels + kept) <= engine.summary_budget())


def needs_absorbing(design: DesignInfo) -> bool:
    """Whether standard errors do."""
    return design.has_fixed_effects or design.width >= WIDEST_HESSIAN


def absorbed_for_errors(design: DesignInfo) -> list[int] | None:
    """The terms to absorb so that the others have standard errors: fixed effects, and as few more as can be."""
    places, terms = all_levels(design), design.terms
    widest_first = sorted((p for p in places if not terms[p].is_fixed_effect), key=lambda p: -terms[p].width)
    fixed = [place for place in places if terms[place].is_fixed_effect]
    choices = (fixed + widest_first[:count] for count in range(len(widest_first) + 1))
    return next((choice for choice in choices if can_absorb(design, choice)), None)


class LevelPasses:
    """Reads one problem's rows, leaving out those of levels that predict them perfectly."""

    profile: LevelProfile
    """Set by `begin`."""

    def __init__(self, rows: Rows, summarizer: LevelSummarizer, before_pass: Callable[[], None] = lambda: None) -> None:
        problem, terms = summarizer.problem, summarizer.terms
        self.rows = rows.holding(problem.used).in_few_tasks()
        self.summarizer, self.terms, self.before_pass = summarizer, terms, before_pass
        self.separations: list[Floats] = []
        """For each round of the search for such levels, −1 at those without events and 1 at those with nothing else."""
        budget = int(TABLE_SHARE * engine.memory_limit())
        self.compacts = bool(int(problem.sizes(rows)[0]) * (4 * len(terms.spans) + 8) > budget)
        self.budget = 0 if len(terms.spans) == 1 else engine.summary_budget() if self.compacts else budget

    def fold[S](self, summarize: Callable[[Block], S], purpose: str) -> S:
        self.before_pass()
        return self.rows.fold(summarize, purpose)

    def at(self, theta: Floats, mean_target: float | None = None) -> None:
        self.summarizer = replace(self.summarizer, theta=theta, mean_target=mean_target)

    def hessian(self, with_profile: bool = False) -> LevelSums:
        sums = self.fold(partial(self.summarizer.hessian, self.budget, self.compacts, with_profile), "hessian")
        if sums.table is not None and sums.table.pieces is None:
            self.budget = 0
        return sums

    def product(self, summarizer: LevelSummarizer, vectors: Floats) -> Floats:
        return self.fold(partial(replace(summarizer, basis=None).product, vectors), "hessian product")

    def begin(self) -> LevelSums:
        """The Hessian, once no level is left whose targets are all at one end of their range.

        Leaving out one level's rows can leave another with no events, or only events, so this may take several passes.
        """
        is_low, is_high = _open_ends(self.summarizer.loss)
        while True:
            sums = self.hessian(with_profile=True)
            assert sums.profile is not None
            self.profile, (rows, above, below) = sums.profile, sums.profile.counts.T
            signs = (rows > 0) * (1.0 * (is_high & (below == 0)) - (is_low & (above == 0)))
            if not signs.any():
                return sums
            self.separations.append(signs)
            self.summarizer = replace(self.summarizer, separated=np.asarray(np.any(self.separations, axis=0)))


def _open_ends(loss: Loss) -> tuple[bool, bool]:
    """Whether the mean reaches 0, and 1, only as the predictor runs to −∞ and ∞."""
    if not isinstance(loss, GLMLoss):
        return True, True
    is_sigmoid = loss.link in ("logit", "probit", "cloglog")
    return is_sigmoid or loss.link == "log", is_sigmoid


class Projection:
    """The kept columns' projection on the levels, and the factor of what it leaves, from one Hessian to the next.

    A Gram matrix cannot tell what is left of a column from nothing, once that is a millionth of it. Then a further pass
    measures the remainders themselves, scaled to be nearly orthonormal, as shifted CholeskyQR does.
    """

    system: LevelSystem | None
    curvature: float
    factor: Factor
    whitened: Combinations
    flat: Combinations
    """The directions that have lost their curvature since the first update, which sets all of these."""

    def __init__(self, passes: LevelPasses, objective: Objective, free_levels: Mask) -> None:
        terms, columns = passes.terms, objective.columns
        self.passes, self.terms, self.free_levels, self.pairs = passes, terms, free_levels, PairFactors()
        self.free, self.ridge = objective.free[terms.kept], objective.l2[terms.kept]
        self.mean_squares = np.r_[1, columns.mean**2 + columns.variance][terms.kept]
        self.spread, self.projection = objective.spread[terms.kept], np.zeros((terms.size, len(terms.kept)))
        self.condition = np.inf
        self.aliases: Combinations | None = None
        """The directions that had no curvature at the first update. They are held from then on."""

    def update(self, sums: LevelSums, ridge: Floats, gradient: Floats, floor: float, reduction: float) -> Floats:
        """`ridge` is that of the levels. Their `gradient` shares the solve, and its solution is returned."""
        solved, complement, scale = self._solve(sums, ridge, gradient, floor, reduction)
        self._factorise(complement, scale)
        if self.factor.rank < self.free.sum() or self.condition > DOUBTFUL_CONDITION:
            self._rebase(complement, scale)
            solved, complement, _ = self._solve(self.passes.hessian(), ridge, gradient, floor, reduction)
            self._factorise(complement, np.ones(len(complement)))
        self.flat = self._remainders @ self.factor.null_space()
        if self.aliases is None:
            self.aliases, self.flat = self.flat, self.flat @ np.zeros((self.flat.kept.shape[1], 0))
            self.free = np.isin(np.arange(len(self.free)), self.factor.order[: self.factor.rank])
        self.whitened = self._remainders @ self.factor.inverse_root()
        return solved

    @property
    def _remainders(self) -> Combinations:
        if (basis := self.passes.summarizer.basis) is None:
            return Combinations(self.terms, np.eye(len(self.ridge)), self.projection)
        return replace(basis, levels=basis.levels + self.projection)

    def _solve(
        self, sums: LevelSums, ridge: Floats, gradient: Floats, floor: float, reduction: float
    ) -> tuple[Floats, Floats, Floats]:
        """The gradient's solution, the Schur complement, and its diagonal before the levels were partialled out."""
        assert sums.gram is not None and sums.by_level is not None and sums.table is not None
        diagonal, cross, summarizer = sums.by_level[:, 0], sums.by_level[:, 1:], self.passes.summarizer
        self.curvature = diagonal[self.terms.levels[0]].sum()
        if (basis := summarizer.basis) is None:
            gram = sums.gram + np.diag(self.ridge)
        else:
            gram = sums.gram + basis.kept.T * self.ridge @ basis.kept + basis.levels.T * ridge @ basis.levels
            cross = cross - ridge[:, None] * basis.levels
        times = partial(self.passes.product, summarizer)
        self.system = LevelSystem(self.terms, diagonal, ridge, self.free_levels, sums.table, times, self.pairs)
        # The error must be small beside the combination of columns of which the levels leave least.
        allowed = np.r_[floor, max(EXACT, reduction**2 / self.condition) * gram.diagonal()]
        right, start = np.c_[gradient, cross], np.c_[np.zeros(len(gradient)), self.projection]
        solved, residual = self.system.solve(right, start, allowed, np.r_[reduction, np.zeros(len(gram))])
        self.projection = projection = np.ascontiguousarray(solved[:, 1:])
        # With the residual's term, an error in the projection has only a second-order effect.
        complement = gram - cross.T @ projection - projection[: len(residual)].T @ residual[:, 1:]
        return solved[:, 0], (complement + complement.T) / 2, gram.diagonal()

    def _factorise(self, complement: Floats, scale: Floats) -> None:
        self.factor = Factor.of_gram(complement, self.free, scale)
        self.condition = max(float(scale @ np.sum(self.factor.inverse_root() ** 2, axis=1)), 1.0)

    def _rebase(self, complement: Floats, scale: Floats) -> None:
        remainders = self._remainders
        rounding = remainders.kept.T * (EPSILON * self.curvature * self.mean_squares) @ remainders.kept
        shifted = Factor.of_gram(complement + np.diag(scale / DOUBTFUL_CONDITION) + rounding, self.free)
        self.passes.summarizer = replace(self.passes.summarizer, basis=remainders @ shifted.inverse_root())
        self.projection, self.free = np.zeros((self.terms.size, shifted.rank)), np.ones(shifted.rank, bool)
        self.condition = np.inf

    def involved(self, null_space: Combinations) -> Mask:
        """The kept columns that have a part in each of some directions, beyond rounding."""
        parts = np.abs(null_space.kept) * self.spread[:, None]
        return np.asarray(parts > 1e-5 * parts.max(axis=0, initial=0))

    def absorption(self) -> Absorption:
        assert self.aliases is not None
        aliases = self.aliases.kept * self.involved(self.aliases)
        return Absorption(self.whitened, aliases, self.passes.profile)


def absorb(rows: Rows, summarizer: LevelSummarizer, objective: Objective) -> Absorption:
    """At the summarizer's coefficients, for an objective without a penalty."""
    passes, nothing = LevelPasses(rows, summarizer), np.zeros(summarizer.terms.size)
    projection = Projection(passes, objective, nothing == 0)
    try:
        projection.update(passes.begin(), nothing, nothing, 0, 0)
    except Unsolved:
        raise ConvergenceError("The levels are too weakly connected to give the other terms standard errors.") from None
    return projection.absorption()
