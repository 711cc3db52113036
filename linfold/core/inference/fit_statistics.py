"""Deviance, dispersion and log-likelihood, and the pass that sums them along with the information."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import gammaln

from linfold.core.block import Block, pick
from linfold.core.data.problems import Problems
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine.keyed import Keyed
from linfold.core.inference.absorbed import MOST_SINGLETON_PASSES, LevelClusters, singletons
from linfold.core.inference.clusters import ClusterScores, add_outer_products, row_scores, sum_by_cluster
from linfold.core.linalg.tile import Grams, Tile, tiles
from linfold.core.losses.families import COUNT_FAMILIES
from linfold.core.losses.glm import GLMLoss
from linfold.core.optimize.absorption import Absorption, absorb, absorbed_for_errors, needs_absorbing
from linfold.core.optimize.least_squares import NEARLY_PERFECT, residuals_of
from linfold.core.optimize.objective import Objective
from linfold.core.storage.cache import SummaryCache
from linfold.core.summaries.by_key import total_bytes
from linfold.core.summaries.levels import Combinations, LevelSummarizer, has_none
from linfold.core.training import Fit, train
from linfold.core.types import Floats, Mask


@dataclass(frozen=True, eq=False)
class LikelihoodSums:
    information: Grams
    """Two matrices: from the rows with a positive second derivative, and from those with a negative one."""
    meat: Grams
    """The outer products of the rows' gradients, for robust errors; or of the clusters', for each way."""
    totals: Floats
    """Rows, log weights, deviance, null deviance, Pearson's χ² and the saturated log-likelihood of counts."""
    scores: ClusterScores = field(default_factory=Keyed)
    """Until the pass has ended and they have become the meat."""
    levels: LevelClusters | None = None
    """Where levels are absorbed and errors have a small-sample correction."""
    cluster_counts: tuple[int, ...] = ()

    def __add__(self, other: LikelihoodSums) -> LikelihoodSums:
        grams = self.information + other.information, self.meat + other.meat
        levels = self.levels + other.levels if self.levels and other.levels else None
        return LikelihoodSums(*grams, self.totals + other.totals, self.scores + other.scores, levels)


class FittedModel:
    """A fit with one coefficient vector, seen as a generalised linear model. Rows are read only when needed."""

    def __init__(self, fit: Fit, robust: bool) -> None:
        solution, loss = fit.solution, fit.plan.spec.likelihood(fit.recipe)
        assert loss is not None
        self.fit, self.loss, self.design = fit, loss, fit.predictor.design
        self.clusters = fit.plan.rows.clusters
        self.robust = robust or bool(self.clusters)
        self.has_correction = bool(self.clusters) or (robust and self.design.has_fixed_effects)
        """For small samples. Fixed effects shrink the residuals however many the rows are, which biases HC0."""
        self.problem, self.rows = fit.plan.request.problems[-1:], fit.plan.rows
        self.moments, self.columns = solution.totals[-1].moments, solution.totals[-1].columns
        self.coef = np.r_[fit.predictor.intercept, fit.predictor.coef[:, 0]]
        centre = solution.centre
        self.centre = self.columns.centre(self.design) * fit.recipe.intercept if centre is None else centre
        self.absorption = self._absorbed() if needs_absorbing(self.design) else None
        if solution.factor is None:
            count, self.log_weights, self.deviance, self.null_deviance, self.pearson, _ = self.sums.totals
        else:
            count, self.log_weights = self._count_and_log_weights()
            self.deviance, self.null_deviance = self._sums_of_squares()
            self.pearson = self.deviance
        self.count = int(count)

    def _absorbed(self) -> Absorption:
        objective = Objective.of(self.columns, np.ones(self.design.width), self.design, self.fit.recipe, 0)
        terms = AbsorbedTerms.of(self.design, absorbed_for_errors(self.design) or (), objective.free)
        if (known := self.fit.solution.absorption) is not None and known.terms.spans == terms.spans:
            return known
        # The solve needs weights that are never negative.
        is_observed = self.robust and self.loss.family.is_convex(self.loss.link)
        loss = replace(self.loss, information="observed" if is_observed else "expected")
        theta = np.r_[self.coef[0] + self.centre @ self.coef[1:], self.coef[1:]]
        summarizer = LevelSummarizer(self.design, terms, self.problem, loss, self.centre, theta)
        return absorb(self.problem.within(self.rows), summarizer, objective)

    def dispersion(self, rank: int) -> float:
        if not self.loss.family.has_dispersion:
            return 1.0
        return float(self.pearson / (self.count - rank)) if self.count > rank else np.nan

    def log_likelihood(self, dispersion: float) -> float:
        loss, count = self.loss, self.count
        if (loss.name, loss.link) == ("gaussian", "identity"):
            with np.errstate(all="ignore"):
                return float(self.log_weights - count * (np.log(2 * np.pi * self.deviance / count) + 1)) / 2
        if not loss.family.has_dispersion:
            return float(self.sums.totals[-1] - self.deviance / 2)
        if loss.name == "quasipoisson":
            return np.nan
        summarize = partial(_saturated, self.problem, loss, dispersion)
        saturated = self.problem.within(self.rows).fold(summarize, "likelihood")
        return float(saturated - self.deviance / dispersion / 2) if dispersion > 0 else np.nan

    def statistics(self, rank: int) -> dict[str, float]:
        log_likelihood = self.log_likelihood(dispersion := self.dispersion(rank))
        statistics = {
            "rows": self.count,
            "rank": rank,
            "residual_degrees_of_freedom": self.count - rank,
            "deviance": self.deviance,
            "null_deviance": self.null_deviance,
            "dispersion": dispersion,
            "log_likelihood": log_likelihood,
            "aic": 2 * rank - 2 * log_likelihood,
        }
        # Outcomes of 0 and 1, whose perfect fit has a likelihood of 1, cannot vary more than their mean implies.
        is_counts = self.loss.name in COUNT_FAMILIES and (self.loss.name != "binomial" or self.sums.totals[-1] < -1e-6)
        if is_counts and self.count > rank:
            statistics["overdispersion"] = self.pearson / (self.count - rank)
        return {name: float(value) for name, value in statistics.items() if np.isfinite(value)}

    @cached_property
    def sums(self) -> LikelihoodSums:
        if self.absorption is None or not self.has_correction:
            return self.read_sums(with_roots=False)
        # Leaving out one singleton can make another.
        rows, left_out = self.absorption.profile.rows, np.zeros(self.absorption.terms.size, bool)
        for _ in range(MOST_SINGLETON_PASSES):
            left_out = left_out | singletons(self.absorption, rows)
            sums = self.read_sums(False, left_out)
            assert sums.levels is not None
            if not singletons(self.absorption, rows := sums.levels.rows).any():
                break
        return sums

    def read_sums(self, with_roots: bool, left_out: Mask | None = None) -> LikelihoodSums:
        """`left_out` are absorbed levels whose rows count towards no small-sample correction."""
        point = self.design, self.problem, self.loss, self.coef, self.centre, self._null_intercept
        summarize, rows = partial(_sums, *point, self.robust, with_roots), self.problem.within(self.rows)
        width, row_width = len(self.coef), 2 + len(self.design.dense) + len(self.design.terms)
        if self.absorption is not None:
            whitened, is_separated = self.absorption.whitened, self.absorption.profile.rows == 0
            summarize = partial(summarize, whitened=whitened, is_separated=is_separated, left_out=left_out)
            width, row_width = whitened.kept.shape[1], 1 + whitened.kept.shape[1]
        if not self.clusters:
            return rows.fold(summarize, "inference")
        ways, total = 2 * len(self.clusters) - 1, None
        most_bytes = int(rows.counts.sum()) * ways * 12 * row_width

        def scores() -> Iterator[ClusterScores]:
            nonlocal total
            for sums in rows.fold_in_waves(summarize, "inference", lambda sums: total_bytes(sums.scores), most_bytes):
                yield sums.scores
                rest = replace(sums, scores=Keyed())
                total = rest if total is None else total + rest

        counts = add_outer_products(scores(), most_bytes, meat := Grams.zeros(ways, width, width, with_roots))
        assert total is not None
        return replace(total, meat=meat, cluster_counts=counts)

    @property
    def cluster_counts(self) -> tuple[int, ...]:
        return self.sums.cluster_counts

    def _count_and_log_weights(self) -> tuple[float, float]:
        """The moments that the first release stored lack both. Unit weights imply them; others take a pass."""
        if not np.isnan(self.moments.count):
            return self.moments.count, self.moments.log_weight
        rows = int(self.problem.sizes(self.rows)[0])
        return (rows, 0.0) if self.moments.total == rows else (self.sums.totals[0], self.sums.totals[1])

    def _sums_of_squares(self) -> tuple[float, float]:
        """Residual and total, of least squares."""
        moments, solution = self.moments, self.fit.solution
        null = moments.scatter[0, 0] + (0 if self.fit.recipe.intercept else moments.total * moments.mean[0, 0] ** 2)
        squares = 2 * moments.total * solution.train_loss[-1, 0]
        if squares < NEARLY_PERFECT * null or (solution.factor and solution.factor.condition > 1 / NEARLY_PERFECT**2):
            squares = residuals_of(self.rows, self.problem, self.coef[None]).squares[0]
        return squares, null

    @cached_property
    def _null_intercept(self) -> float:
        """Of the model with no slopes. With offsets that takes a fit of its own."""
        fit, design = self.fit, self.design
        if not fit.recipe.intercept:
            return 0.0
        if len(self.moments.scatter) - design.width == (0 if design.classes else 1):
            return float(self.loss.fit_intercept_only(np.array([fit.solution.totals[-1].label_share(0)]))[0])
        bare = replace(design, terms=())
        rows = replace(fit.plan.rebalanced.rows.map(_without_features), design=bare, cache=SummaryCache(), files=())
        return float(train(rows, replace(fit.recipe, threshold=None, solver="auto")).predictor.intercept[0])


def _without_features(block: Block) -> Block:
    return replace(block, dense=np.empty((len(block), 0)), codes=None, sparse=None)


def _target(block: Block, problem: Problems) -> Floats:
    return problem.outcomes[0][block.labels, None].astype(np.float64) if block.target is None else block.target


def _sums(
    design: DesignInfo,
    problem: Problems,
    loss: GLMLoss,
    coef: Floats,
    centre: Floats,
    null_intercept: float,
    robust: bool,
    with_roots: bool,
    block: Block,
    whitened: Combinations | None = None,
    is_separated: Mask | None = None,
    left_out: Mask | None = None,
) -> LikelihoodSums:
    """Where levels are absorbed, the meat is of the `whitened` columns, and separated levels' rows do not count."""
    weights, targets = problem.row_weights(0, block), _target(block, problem)
    width = len(coef) if whitened is None else whitened.kept.shape[1]
    codes = None if whitened is None else whitened.terms.codes(block)
    theta = np.r_[coef[0] + centre @ coef[1:], coef[1:]][:, None]
    informer = replace(loss, information="observed" if robust else "expected")
    by_row = robust and block.clusters is None
    information, meat = (Grams.zeros(count, width, width, with_roots) for count in (2, int(by_row)))
    totals, scores, used = np.zeros(6), [], np.flatnonzero(weights)
    for tile in tiles(block, design, used, 1, centre[None], outputs=1 if whitened is None else width):
        tile.dense[:, 0] = 1
        weight, target = weights[tile.rows, None], targets[tile.rows]
        offset = np.zeros_like(weight) if block.offset is None else block.offset[tile.rows, None]
        exposure = 1.0 if block.exposure is None else block.exposure[tile.rows, None]
        predictor = tile.times(theta) + offset
        derivatives, mean = informer.derivatives(predictor, target, weight), loss.mean(predictor)
        if whitened is not None and codes is not None:
            tile = Tile(tile.rows, whitened.of(tile, tile.pick(codes)), None)
        else:
            tile.add_grams(np.maximum(derivatives.hessian, 0), information[:1])
            if (derivatives.hessian < 0).any():
                tile.add_grams(np.maximum(-derivatives.hessian, 0), information[1:])
        if by_row:
            tile.add_grams(derivatives.gradient**2, meat)
        elif robust:
            scores.append(row_scores(tile, derivatives.gradient, width))
        deviance = 2 * derivatives.loss.sum()
        null_deviance = 2 * loss.derivatives(offset + null_intercept, target, weight).loss.sum()
        pearson = np.sum(weight * (target - mean.value) ** 2 / np.maximum(loss.family.variance(mean)[0], 1e-300))
        saturated = 0 if loss.family.has_dispersion else _saturated_counts(loss, target, weight, exposure)
        totals += [len(weight), np.log(weight).sum(), deviance, null_deviance, pearson, saturated]
    if codes is None or is_separated is None:
        by_cluster = Keyed() if block.clusters is None else sum_by_cluster(block.clusters[used], scores)
        return LikelihoodSums(information, meat, totals, by_cluster)
    totals[0] = np.count_nonzero(has_none(codes := pick(codes, used), is_separated))
    if left_out is None:
        return LikelihoodSums(information, meat, totals)
    counted = np.flatnonzero(has_none(codes, is_separated | left_out))
    clusters = np.empty((len(counted), 0), np.uint64) if block.clusters is None else pick(block.clusters, used[counted])
    scores = [(pick(np.concatenate([dense for dense, _ in scores]), counted), None)] if scores else []
    levels = LevelClusters.of(pick(codes, counted), clusters, len(left_out))
    return LikelihoodSums(information, meat, totals, sum_by_cluster(clusters, scores), levels)


def _saturated_counts(loss: GLMLoss, target: Floats, weight: Floats, exposure: Floats | float) -> float:
    """The log-likelihood of a perfect fit. It is that of the counts, where the target is a share or a Poisson rate."""
    if loss.name == "poisson":
        target, weight = target * exposure, weight / exposure
    saturated = weight * loss.family.saturated_log_likelihood(target, 1)
    if loss.name == "binomial":
        # With an exposure, it is the trials, and the rest of the weight repeats the row.
        trials = weight if np.isscalar(exposure) else exposure
        choices = gammaln(trials + 1) - gammaln(trials * target + 1) - gammaln(trials * (1 - target) + 1)
        saturated += weight / trials * choices
    return float(saturated.sum())


def _saturated(problem: Problems, loss: GLMLoss, dispersion: float, block: Block) -> float:
    weights = problem.row_weights(0, block)
    rows = np.flatnonzero(weights)
    with np.errstate(all="ignore"):  # a perfect fit has no dispersion, and so no likelihood to report
        saturated = loss.family.saturated_log_likelihood(_target(block, problem)[rows, 0], dispersion / weights[rows])
        return float(saturated.sum())
