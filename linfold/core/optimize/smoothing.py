"""Fits a model with smooth terms, and chooses each term's smoothing by restricted maximum likelihood (REML).

Each term's coefficients are written in a basis where its penalty is a ridge, as in a mixed model. A round measures the
Hessian in one pass, chooses the ridges on the quadratic model that it gives, and descends by L-BFGS, for which
gradients are enough. Once a round moves the fit by less than its noise, the ridges stay and the descent runs to the
optimum. Memory is width² for each linear predictor. A softmax uses the Hessian within each class, and a
term of very many levels only its diagonal, which costs further steps but no accuracy.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import inf, prod

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import Levels, Spline
from linfold.core.linalg.tile import symmetric
from linfold.core.losses.families import Tweedie
from linfold.core.losses.glm import GLMLoss
from linfold.core.optimize.lockstep import Passes, Point, Progress, Query, Status, backtracking_factor
from linfold.core.summaries.derivatives import HessianPrecision, HessianStructure
from linfold.core.types import Floats, Ints, Mask

WIDEST_WHOLE = 1500
"""A term of more levels than this has only the diagonal of its Hessian measured."""
MOST_ROUNDS = 8
MOST_UPDATES = 4
STEPS_PER_HESSIAN = 25
ROUND_REACH = 30
LONGEST_UPDATE = 2.5
"""In the logarithm of a ridge."""
WEAK = 0.02
"""A coefficient on which the data says less than this share of what its penalty says is left out of factorisations."""
ENTRY_COST = 2.0
"""In deviance. A term that would gain less stays out, so that noise does not bend a straight line."""
SWITCH_COST = 1.0
"""In deviance: what a spline must gain to change its penalty."""
WORST_CONDITION = 1e6
"""Of the change of basis between a spline's penalties. Knots too uneven for it keep the penalty on steps."""
STABILISER = 1e-10
"""Of an unpenalised coefficient's curvature: the ridge that keeps aliased and separating terms finite."""
_EXPONENTS = np.linspace(3, -11, 36)


def best_ridge(score: Floats, precision: Floats, dispersion: float) -> tuple[float, float]:
    """The ridge with the highest marginal likelihood for independent coefficients, and twice that likelihood's log.

    `score` and `precision` are the loss's first two derivatives in each of them, at zero.
    """
    if (total := precision.sum()) <= 0:
        return 1.0, 0.0
    ridges = total * 10.0 ** _EXPONENTS[:, None]
    freedom = np.sum(precision / (precision + ridges), axis=1)
    gains = np.sum(score**2 / (precision + ridges) / dispersion - np.log1p(precision / ridges), axis=1)
    gains -= ENTRY_COST * freedom / (1 + freedom)
    at = int(gains.argmax())
    if not 0 < at < len(gains) - 1:
        return float(ridges[at, 0]), float(gains[at])
    before, best, after = gains[at - 1 : at + 2]
    shift = (before - after) / (2 * (before - 2 * best + after) - 1e-300)  # to the top of their parabola
    return float(total * 10 ** (_EXPONENTS[at] + shift * (_EXPONENTS[1] - _EXPONENTS[0]))), float(best)


def _ridge_with_freedom(precision: Floats, freedom: float) -> float:
    ridges = precision.sum() * 10.0**_EXPONENTS
    freedoms = np.sum(precision / (precision + ridges[:, None]), axis=1)
    return float(np.exp(np.interp(freedom, freedoms, np.log(ridges))))


def _independent(scores: Floats, precisions: Floats) -> tuple[Floats, Floats]:
    """Rotates (outputs, m) scores and their (outputs, m, m) precisions to those of independent coefficients."""
    values, vectors = np.linalg.eigh(precisions)
    return np.where(values > 0, np.vecmat(scores, vectors), 0).ravel(), values.clip(0).ravel()


def in_bases(values: Floats, shape: tuple[int, ...], bases: list[Floats | None]) -> Floats:
    """(m, slots) values times the Kronecker product of one or two `bases`."""
    *first, last = bases
    cells = values.reshape(len(values), *shape)
    if last is not None:
        cells = (cells.reshape(prod(cells.shape[:-1]), len(last)) @ last).reshape(*cells.shape[:-1], last.shape[1])
    if first and first[0] is not None:
        cells = first[0].T @ cells
    return cells.reshape(len(values), prod(cells.shape[1:]))


class RidgeBasis:
    """The coordinates of a fit: its free unpenalised coefficients, then those of each smooth term in its own basis."""

    def __init__(self, design: DesignInfo, means: Floats, free: Mask) -> None:
        self.width, is_plain = len(free), free.copy()
        self.terms = [term for term in design.terms if term.is_smooth]
        self.slots = [
            slice(s.start + 1, s.stop + 1) for t, s in zip(design.terms, design.slots, strict=True) if t.is_smooth
        ]
        self.bases = [
            t.penalty_bases(means[s.start - 1 : s.stop - 1]) for t, s in zip(self.terms, self.slots, strict=True)
        ]
        for slots in self.slots:
            is_plain[slots] = False
        self.plain = np.flatnonzero(is_plain)
        self.shapes = [
            tuple(size if basis is None else basis.shape[1] for size, basis in zip(term.shape, bases, strict=True))
            for term, bases in zip(self.terms, self.bases, strict=True)
        ]
        ends = list(accumulate(map(prod, self.shapes), initial=len(self.plain)))
        self.spans, self.size = [slice(*span) for span in pairwise(ends)], ends[-1]
        monotone = (s for t, s in zip(self.terms, self.spans, strict=True) if isinstance(t, Spline) and t.direction)
        self.bounded: Ints = np.r_[(slice(0), *monotone)]
        """The steps of monotone splines, which may not be negative."""
        self.orders = {term.key: 1 for term in self.terms}
        """Of each term's penalty: 1 on steps, or 2 on curvature."""
        self.changes: dict[Hashable, Floats] = {}
        """For each spline that has a choice, the basis of its other penalty in terms of its present one."""
        for term, slots, (steps, *_) in zip(self.terms, self.slots, self.bases, strict=True):
            if isinstance(term, Spline) and not term.direction and term.width > 2 and steps is not None:
                change = np.linalg.lstsq(steps, term.curvature_basis(means[slots.start - 1 : slots.stop - 1]))[0]
                if np.linalg.cond(change) < WORST_CONDITION:
                    self.changes[term.key] = change

    def switch_penalty(self, key: Hashable) -> None:
        bases, change = self.bases[[term.key for term in self.terms].index(key)], self.changes[key]
        bases[0] = in_bases(np.asarray(bases[0]), (len(change),), [change])
        self.changes[key], self.orders[key] = np.linalg.inv(change), 3 - self.orders[key]

    def to_slots(self, delta: Floats) -> Floats:
        """From (m, size) to (m, width) coefficients."""
        theta = np.zeros((len(delta), self.width))
        theta[:, self.plain] = delta[:, : len(self.plain)]
        for slots, span, shape, bases in zip(self.slots, self.spans, self.shapes, self.bases, strict=True):
            theta[:, slots] = in_bases(delta[:, span], shape, [basis if basis is None else basis.T for basis in bases])
        return theta

    def from_slots(self, derivatives: Floats) -> Floats:
        """From (m, width) to (m, size) derivatives."""
        parts = zip(self.terms, self.slots, self.bases, strict=True)
        return np.hstack([derivatives[:, self.plain], *(in_bases(derivatives[:, s], t.shape, b) for t, s, b in parts)])


@dataclass(frozen=True, eq=False)
class _Hessian:
    """Whole among the `inner` coefficients, and otherwise diagonal."""

    block: Floats
    inner: Ints
    diagonal: Floats

    def __matmul__(self, vector: Floats) -> Floats:
        product = self.diagonal * vector
        product[self.inner] = self.block @ vector[self.inner]
        return product

    def change_basis(self, span: slice, change: Floats) -> None:
        """Of some inner coefficients, in place."""
        within = slice(*np.searchsorted(self.inner, [span.start, span.stop]))
        self.block[:, within] @= change
        self.block[within] = change.T @ self.block[within]
        self.diagonal[span] = self.block.diagonal()[within]


class _Factor:
    """Of a Hessian plus ridges, in which weak coefficients count as independent of the rest."""

    def __init__(self, hessian: _Hessian, ridges: Floats, always: Mask) -> None:
        self.diagonal = hessian.diagonal + ridges
        strong = np.flatnonzero((always | (hessian.diagonal > WEAK * ridges))[hessian.inner])
        self.coupled = hessian.inner[strong]
        for boost in (0, 1e-12, 1e-8, 1e-4, 1):  # rounding may leave it just short of definite
            matrix = hessian.block.take(strong, axis=0).take(strong, axis=1)
            np.fill_diagonal(matrix, self.diagonal[self.coupled] * (1 + boost))
            self.lower, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
            if not failed:
                break

    def solve(self, values: Floats) -> Floats:
        solved = (values.T / self.diagonal).T
        solved[self.coupled] = cho_solve((self.lower, True), values[self.coupled], check_finite=False)
        return solved

    def variances(self) -> Floats:
        variances = 1 / self.diagonal
        if len(self.coupled):
            inverse = lapack.dtrtri(self.lower, lower=True)[0]
            variances[self.coupled] = np.einsum("ij,ij->j", inverse, inverse)
        return variances


@dataclass(frozen=True, eq=False)
class SmoothFit:
    """What was chosen for one problem. It can start the fit of a design that has further smooth terms."""

    delta: Floats
    """(outputs, size) coefficients in the `RidgeBasis`."""
    ridges: dict[Hashable, float]
    """By each term's key, on the penalty whose order is in `basis.orders`."""
    freedom: dict[Hashable, float]
    """Each term's effective degrees of freedom."""
    dispersion: float
    basis: RidgeBasis
    factors: list[_Factor]
    stabilisers: Floats
    """The part of each unpenalised coefficient's ridge that only keeps it finite."""

    def variances(self, contrasts: Floats) -> Floats:
        """(outputs, m): the posterior variances of (m, width) combinations of the centred coefficients.

        One that owes much to the stabilisers, as that of an aliased or separating term does, is NaN.
        """
        mixed = self.basis.from_slots(contrasts).T
        solved = np.array([factor.solve(mixed) for factor in self.factors])
        variances, owed = np.sum(mixed * solved, axis=1), self.stabilisers @ solved[:, : len(self.stabilisers)] ** 2
        return np.where(owed > variances / 100, np.nan, self.dispersion * variances)


class Smoothing:
    """The solver of one problem. The terms with `excluded` keys stay at zero."""

    def __init__(
        self,
        progress: Progress,
        tolerance: float,
        design_effect: float,
        start: SmoothFit | None = None,
        excluded: Collection[Hashable] = (),
    ) -> None:
        self.progress, self.tolerance, self.start, objective = progress, tolerance, start, progress.objective
        self.structure, self.outputs, width = progress.structure, objective.outputs, progress.structure.width
        self.basis = basis = RidgeBasis(self.structure.design, objective.columns.mean, objective.free[:width])
        self.is_open = np.array([term.key not in excluded for term in basis.terms], bool)
        self.mask = self._by_coefficient(1.0, self.is_open)
        self.always = self._by_coefficient(1.0, np.zeros(len(basis.terms))) > 0
        self.always[basis.bounded] = True
        self.plain_ridges, self.term_ridges = objective.l2[basis.plain], np.full(len(basis.terms), np.nan)
        self.freedom, self.design_effect, self.dispersion = np.zeros(len(basis.terms)), design_effect, design_effect
        loss = self.structure.loss
        is_squared = isinstance(loss, GLMLoss) and (loss.name, loss.link) == ("gaussian", "identity")
        design, is_inner = self.structure.design, inner_slots(self.structure.design)
        self.is_quadratic, self.inner_basis, self.inner = (
            is_squared and bool(is_inner.all()),
            basis,
            np.arange(basis.size),
        )
        if not is_inner.all():
            terms = tuple(term for term, slots in zip(design.terms, design.slots, strict=True) if is_inner[slots.start])
            means, free = objective.columns.mean[is_inner], objective.free[:width][np.r_[True, is_inner]]
            self.inner_basis = RidgeBasis(replace(design, terms=terms), means, free)
            self.inner = np.flatnonzero(basis.from_slots(np.r_[0.0, ~is_inner][None])[0] == 0)

    def run(self) -> Passes[SmoothFit | None]:
        progress, basis, delta = self.progress, self.basis, np.zeros((self.outputs, self.basis.size))
        if self.start is None:
            delta[:, : len(basis.plain)] = progress.theta.reshape(self.outputs, -1)[:, basis.plain]
        else:
            delta[:, : self.start.delta.shape[1]] = self.start.delta
            self.term_ridges[:] = [self.start.ridges.get(term.key, np.nan) for term in basis.terms]
            for key in (key for key in basis.changes if self.start.basis.orders.get(key) == 2):
                self._switch_penalty(key)
        is_near = self.is_quadratic or self.start is not None
        here = yield from self._measure(delta.ravel())
        if here.value == inf:
            progress.status = Status.INFEASIBLE
            return None
        self.null_loss = here.loss
        for _ in range(MOST_ROUNDS):
            updates = MOST_UPDATES * (1 + 4 * self.is_quadratic) if is_near else 1
            here = self._choose_ridges(here, updates)
            if is_near and self.start is None and (switched := self._choose_penalties(here)):
                here = self._choose_ridges(switched, updates)
            decrement = -float(here.gradient @ self._direction(here, []))
            if self.is_quadratic or (is_near and decrement < self.dispersion * (1 + self.freedom.sum() / 4)):
                break
            here, _ = yield from self._descend(here, max(decrement / 1e3, 0.3 * self.dispersion))
            here, is_near = (yield from self._measure(here.theta)), True
        while True:
            here, progress.status = yield from self._descend(here, self.dispersion * (30 * self.tolerance) ** 2)
            if progress.status is not Status.UNFINISHED:
                break
            here = yield from self._measure(here.theta)
            self._factorise()
        if len(basis.bounded):
            self.freedom = self._freedom_within_bounds(here.theta)
        keys = [term.key for term in basis.terms]
        ridges, freedom = (dict(zip(keys, values.tolist(), strict=True)) for values in (self.term_ridges, self.freedom))
        delta, stabilisers = here.theta.reshape(delta.shape), self.plain_ridges - progress.objective.l2[basis.plain]
        return SmoothFit(delta, ridges, freedom, self.dispersion, basis, self.factors, stabilisers)

    def _by_coefficient(self, plain: Floats | float, by_term: Floats | Mask) -> Floats:
        sizes = [span.stop - span.start for span in self.basis.spans]
        return np.r_[np.broadcast_to(plain, len(self.basis.plain)), np.repeat(by_term, sizes)]  # type: ignore[no-any-return]

    @property
    def ridges(self) -> Floats:
        return self._by_coefficient(self.plain_ridges, np.nan_to_num(self.term_ridges))

    def _evaluate(self, structure: HessianStructure, delta: Floats, precision: HessianPrecision) -> Passes[Point]:
        theta = self.basis.to_slots(delta.reshape(self.outputs, -1)).ravel()
        loss, gradient, grams = yield Query(structure, theta, precision)
        gradient = self.basis.from_slots(gradient.reshape(self.outputs, -1)) * self.mask
        there = self._penalised(Point(delta, loss, loss, gradient.ravel(), grams), self.ridges)
        self.progress.values.append(there.value)
        return there if np.isfinite(there.value + there.gradient.sum()) else there._replace(value=inf)

    def _penalised(self, point: Point, ridges: Floats) -> Point:
        pull = np.tile(ridges, self.outputs) * point.theta
        return point._replace(value=point.value + float(pull @ point.theta) / 2, gradient=point.gradient + pull)

    def _measure(self, delta: Floats) -> Passes[Point]:
        """One pass, or two where some terms have only their diagonal."""
        here = yield from self._evaluate(self.structure, delta, HessianPrecision.DOUBLE)
        if here.grams is None or here.value == inf:
            return here
        diagonals = np.zeros((self.outputs, self.basis.size))
        if self.inner_basis is not self.basis:
            structure = replace(self.structure, head=0, hessian_places=None)
            *_, grams = yield from self._evaluate(structure, delta, HessianPrecision.DOUBLE)
            assert grams is not None
            diagonals = self.basis.from_slots(grams.tail)
        change, self.hessians = self.inner_basis.from_slots, []
        for lower, diagonal in zip(here.grams.columns, diagonals, strict=True):
            block = change(change(symmetric(lower)).T)
            if not self.is_open.all():
                block *= np.outer(self.mask[self.inner], self.mask[self.inner])
            diagonal[self.inner] = block.diagonal()
            self.hessians.append(_Hessian(block, self.inner, diagonal))
        return here._replace(grams=None)

    def _factorise(self) -> None:
        self.factors = [_Factor(hessian, self.ridges, self.always) for hessian in self.hessians]

    def _choose_ridges(self, here: Point, updates: int) -> Point:
        """Updates all ridges at once, each as if the others stayed. The fixed point is Fellner and Schall's."""
        here, spans = self._penalised(here, -self.ridges), self.basis.spans
        curvature = np.array([hessian.diagonal for hessian in self.hessians])
        plain, typical = len(self.basis.plain), curvature.mean(axis=0)
        self.plain_ridges = np.maximum(self.plain_ridges, STABILISER * typical[:plain] * (self.basis.plain > 0))
        self.plain_ridges[:1] += 1e-300
        for index in np.flatnonzero(np.isnan(self.term_ridges)):  # start with about five degrees of freedom
            largest = np.sort(typical[spans[index]])[-5:]
            self.term_ridges[index] = (
                largest.min(initial=typical.max(), where=largest > STABILISER * largest.sum()) or 1
            )
        # The quadratic model holds only nearby, so a round may move a ridge only so far.
        pace, last, first = np.ones(len(spans)), np.zeros(len(spans)), self.term_ridges.copy()
        reach = inf if self.is_quadratic else ROUND_REACH
        for remaining in range(updates, -1, -1):
            self._factorise()
            score, precision, loss = self._marginal_scores(here, curvature)
            self.freedom = self._freedom(precision, self.term_ridges)
            self._estimate_dispersion(loss, plain * self.outputs + self.freedom.sum())
            best = [best_ridge(score[:, s].ravel(), precision[:, s].ravel(), self.dispersion)[0] for s in spans]
            goal = np.where(self.is_open, np.clip(best, first / reach, first * reach), first)
            step = np.log(goal / self.term_ridges).clip(-LONGEST_UPDATE, LONGEST_UPDATE)
            gaps = np.abs(self._freedom(precision, self.term_ridges * np.exp(pace * step)) - self.freedom)
            room = np.minimum(self.freedom, self._freedom(precision, self.term_ridges / 1e3) - self.freedom)
            if not remaining or (gaps < 0.1 + room / 10).all():
                break
            pace[step * last < 0] /= 2  # terms that can stand in for each other would swap for ever
            self.term_ridges *= np.exp(last := pace * step)
        return self._penalised(here, self.ridges)

    def _choose_penalties(self, here: Point) -> Point | None:
        """Gives each spline the likelier of its penalties, at the same degrees of freedom. None if all stay."""
        deltas, gradients = (values.reshape(self.outputs, -1) for values in (here.theta, here.gradient))
        optimum = deltas.copy()
        for delta, hessian, factor, gradient in zip(optimum, self.hessians, self.factors, gradients, strict=True):
            delta += _conjugate_gradients(hessian, self.ridges, factor, -gradient)
        chosen = []
        for index, (term, span) in enumerate(zip(self.basis.terms, self.basis.spans, strict=True)):
            if (change := self.basis.changes.get(term.key)) is None or self.freedom[index] < 0.5:
                continue
            units = np.eye(self.basis.size, len(change), -span.start)
            precisions = np.linalg.inv([factor.solve(units)[span] for factor in self.factors])
            scores = np.matvec(precisions, optimum[:, span])
            precisions -= self.term_ridges[index] * np.eye(len(change))
            now, other = _independent(scores, precisions), _independent(scores @ change, change.T @ precisions @ change)
            if best_ridge(*other, self.dispersion)[1] > max(best_ridge(*now, self.dispersion)[1], 0) + SWITCH_COST:
                chosen.append((index, change, _ridge_with_freedom(other[1], self.freedom[index])))
        if not chosen:
            return None
        # The fit stays where it is, in new coordinates, so this takes no pass.
        here = self._penalised(here, -self.ridges)
        deltas, gradients = (values.reshape(self.outputs, -1).copy() for values in (here.theta, here.gradient))
        for index, change, ridge in chosen:
            span, self.term_ridges[index] = self.basis.spans[index], ridge
            deltas[:, span] = np.linalg.solve(change, deltas[:, span].T).T
            gradients[:, span] @= change
            for hessian in self.hessians:
                hessian.change_basis(span, change)
            self._switch_penalty(self.basis.terms[index].key)
        return self._penalised(here._replace(theta=deltas.ravel(), gradient=gradients.ravel()), self.ridges)

    def _switch_penalty(self, key: Hashable) -> None:
        for basis in {self.basis, self.inner_basis}:
            basis.switch_penalty(key)

    def _freedom(self, precision: Floats, term_ridges: Floats) -> Floats:
        by_term = zip((precision[:, span] for span in self.basis.spans), term_ridges, strict=True)
        return np.array([np.sum(part / (part + ridge)) for part, ridge in by_term])

    def _freedom_within_bounds(self, delta: Floats) -> Floats:
        """A step that its bound holds at zero has none."""
        ridges, bounded = self.ridges, self.basis.bounded
        ridges[bounded[delta[bounded] <= 0]] *= 1e30
        shares = (1 - ridges * _Factor(self.hessians[0], ridges, self.always).variances()).clip(0)
        return np.array([shares[span].sum() for span in self.basis.spans])

    def _marginal_scores(self, here: Point, curvature: Floats) -> tuple[Floats, Floats, float]:
        """The score and precision of each coefficient with all others integrated out, and the loss at their optimum."""
        ridges, loss, scores, precisions = self.ridges, here.loss, [], []
        deltas, gradients = (values.reshape(self.outputs, -1) for values in (here.theta, here.gradient))
        for hessian, factor, delta, gradient, diagonal in zip(
            self.hessians, self.factors, deltas, gradients, curvature, strict=True
        ):
            step = _conjugate_gradients(hessian, ridges, factor, -(gradient + ridges * delta))
            loss += float(step @ (gradient + (hessian @ step) / 2))
            variances = factor.variances()
            scores.append((delta + step) / variances)
            precisions.append(np.clip(1 / variances - ridges, 0, diagonal))
        return np.array(scores), np.array(precisions), loss

    def _estimate_dispersion(self, loss: float, freedom: float) -> None:
        """Counts that vary more than their family allows are smoothed as if it had a dispersion too."""
        family = self.structure.loss.family if isinstance(self.structure.loss, GLMLoss) else None
        if family is not None:
            estimate = 2 * max(loss, 1e-12 * self.null_loss, 1e-300) / max(self.progress.rows - freedom, 1)
            # The mean deviance of small counts is far below their dispersion.
            is_free = family.has_dispersion and family != Tweedie(1, is_quasi=True)
            self.dispersion = estimate if is_free else max(estimate, self.design_effect)

    def _descend(self, here: Point, enough: float) -> Passes[tuple[Point, Status]]:
        """Until a full step would gain less deviance than is `enough`."""
        history: list[tuple[Floats, Floats]] = []
        smooth_part = replace(self.progress.objective, l1=np.zeros(len(here.theta)))
        patience = STEPS_PER_HESSIAN * (1 if self.inner_basis is self.basis else 4)
        for _ in range(patience // 8 if len(self.basis.bounded) else patience):
            self.progress.theta = self.basis.to_slots(here.theta.reshape(self.outputs, -1)).ravel()
            self.progress.loss, step = here.loss, self._direction(here, history)
            if (decrement := -here.gradient @ step) < enough + 1e-22 * self.null_loss:
                return here, Status.CONVERGED
            while True:
                there = yield from self._evaluate(self.structure, here.theta + step, HessianPrecision.NONE)
                if (factor := backtracking_factor(smooth_part, here, there, 0)) == 1:
                    break
                if -here.gradient @ (step := step * factor) < 1e-12 * decrement:
                    return here, Status.STALLED
            if step @ (change := there.gradient - here.gradient) > 0:
                history = [*history[-STEPS_PER_HESSIAN:], (step, change)]
            here = there
        return here, Status.UNFINISHED

    def _direction(self, here: Point, history: list[tuple[Floats, Floats]]) -> Floats:
        if len(self.basis.bounded):
            return _bounded_step(self.factors[0], here, self.basis.bounded)
        pull, sizes = -here.gradient, []
        for step, change in reversed(history):
            sizes.append(step @ pull / (step @ change))
            pull = pull - sizes[-1] * change
        direction = self._balanced(np.array(list(map(_Factor.solve, self.factors, self._balanced(pull))))).ravel()
        for step, change in history:
            direction += (sizes.pop() - change @ direction / (step @ change)) * step
        return direction

    def _balanced(self, values: Floats) -> Floats:
        """A softmax is the same with a constant added to every class, and a ridge is least where that is zero."""
        by_class = values.reshape(self.outputs, -1)
        return by_class - by_class.mean(axis=0) if self.outputs > 1 else by_class


def _conjugate_gradients(hessian: _Hessian, ridges: Floats, factor: _Factor, target: Floats) -> Floats:
    """A few steps take up the couplings that the factor leaves out."""
    from scipy.sparse.linalg import LinearOperator, cg

    system = LinearOperator((len(target),) * 2, lambda vector: hessian @ vector + ridges * vector, dtype=float)
    inverse = LinearOperator((len(target),) * 2, factor.solve, dtype=float)
    return np.asarray(cg(system, target, rtol=1e-12, maxiter=4, M=inverse)[0])


def _bounded_step(factor: _Factor, here: Point, bounded: Ints) -> Floats:
    """Newton's step, with the `bounded` coefficients kept from going below zero. Its dual is a small NNLS problem."""
    from scipy.optimize import nnls

    step, units = factor.solve(-here.gradient), np.zeros((len(here.theta), len(bounded)))
    units[bounded, np.arange(len(bounded))] = 1
    responses = factor.solve(units)
    lower = cholesky(responses[bounded], lower=True)
    forces, _ = nnls(
        lower.T, -solve_triangular(lower, (here.theta + step)[bounded], lower=True), maxiter=100 * len(lower)
    )
    step += responses @ forces
    step[bounded] = np.where(forces > 0, -here.theta[bounded], np.maximum(step[bounded], -here.theta[bounded]))
    return step


def inner_slots(design: DesignInfo) -> Mask:
    """Those among which the Hessian is whole."""
    is_wide = [t.width > WIDEST_WHOLE and (isinstance(t, Levels) or not t.is_smooth) for t in design.terms]
    return ~np.repeat(is_wide, [term.width for term in design.terms])


def smoothing_structure(structure: HessianStructure) -> HessianStructure:
    is_inner = np.r_[True, inner_slots(structure.design)]
    places = None if is_inner.all() else np.where(is_inner, np.cumsum(is_inner) - 1, -1)
    return replace(structure, head=int(is_inner.sum()), coupled=False, hessian_places=places)
