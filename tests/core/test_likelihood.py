from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.sparse import random_array
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

from linfold.core import engine
from linfold.core.data.split import Split
from linfold.core.engine import Meter
from linfold.core.inference import coefficient_table
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.core.sampling.rebalance import rebalance
from linfold.core.storage.cache import SummaryCache
from linfold.core.training import fit_all, train
from linfold.errors import ConvergenceError, InputError, SeparationError
from tests.core.building import (
    UNIT_RIDGE,
    classification,
    correlated,
    counted,
    error,
    reference_theta,
    rows_of,
    theta,
    whole,
)

LOGISTIC = Recipe("logistic", UNIT_RIDGE)
links = sm.families.links


def newton(x, y, **options):
    return LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=300, **options).fit(x, y)


def one_hot(x, levels, drop_first=False):
    return np.hstack([x, pd.get_dummies(levels.astype(str), drop_first=drop_first).to_numpy(float)])


@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs", "gd"])
@pytest.mark.parametrize("classes", [2, 4])
def test_every_solver_reaches_the_optimum_and_logs_its_loss(solver, classes):
    x, y = classification(classes=classes)
    x = x * [1, 10, 0.1, 1, 1] + 5
    found = train(rows_of(x, y, 100, classes=True), replace(LOGISTIC, solver=solver))
    assert error(theta(found), reference_theta(newton(x, y))) < 1e-6
    assert found.losses[-1] < found.losses[0]


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "gd"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_l1_penalties_match_scikit_learn(solver, classes, l1_ratio):
    x, y = classification(300, 8, classes)
    expected = LogisticRegression(C=0.2, l1_ratio=l1_ratio, solver="saga", tol=1e-12, max_iter=10**5).fit(x, y)
    found = train(rows_of(x, y, classes=True), Recipe("logistic", Penalty((5.0,), l1_ratio, True), solver=solver))
    assert error(theta(found), reference_theta(expected)) < 1e-6
    assert ((found.predictor.coef.T == 0) == (expected.coef_ == 0)).all()


@pytest.mark.parametrize(("classes", "columns", "most_passes"), [(2, 40, 8), (4, 20, 10)])
def test_sample_start_ends_at_the_full_optimum(classes, columns, most_passes):
    x, y = classification(80_000, columns, classes)
    found, passes = counted(rows_of(x, y, classes=True), LOGISTIC)
    assert error(theta(found), reference_theta(newton(x, y))) < 1e-6
    assert passes <= most_passes


@pytest.mark.parametrize("penalty", [Penalty(), UNIT_RIDGE])
@pytest.mark.parametrize("seed", range(3))
def test_a_sample_that_misses_rare_columns_affects_only_speed(seed, penalty):
    x, y = classification(60_000, 30, seed=seed)
    x[:, :3] = 0
    for column in range(3):
        rows = slice(10 * column, 10 * column + 4 + 2 * column)
        x[rows, column], y[rows] = 1, np.arange(rows.stop - rows.start) > 0
    found = train(rows_of(x, y, classes=True), Recipe("logistic", penalty))
    assert error(theta(found), reference_theta(newton(x, y, C=1 if penalty.per_weight else np.inf))) < 1e-6


@pytest.mark.parametrize("penalty", [Penalty(), UNIT_RIDGE])
@pytest.mark.parametrize("name", ["a", "z"])
def test_a_rare_level_far_from_the_base_rate_is_not_overshot(name, penalty):
    x, y = classification(200_000, 2, shares=[0.999, 0.001])
    x[y == 1] += 1
    levels = pd.DataFrame({"g": np.resize(["m", "n"], len(y))})
    levels.iloc[:4], y[:4] = name, [0, 1, 1, 1]
    rows = rows_of(x, y, classes=True, levels=levels)
    for solver in ("auto", "newton"):
        found = train(rows, Recipe("logistic", penalty, solver=solver))
        design = sm.add_constant(one_hot(x, levels, drop_first=not penalty.per_weight))
        coef = theta(found)
        gradient = design.T @ (expit(design @ coef) - y) + penalty.alphas[0] * np.r_[0, coef[1:]]
        assert np.abs(gradient).max() < 1e-6


def test_features_near_1000_do_not_overflow():
    x, y = classification()
    x[:4, 0] = [1000, -1000, 1000, 990]
    with np.errstate(all="raise", under="ignore"):
        found = train(rows_of(x, y, classes=True), Recipe("logistic"))
    assert error(theta(found), reference_theta(newton(x, y, C=np.inf))) < 1e-6


@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
def test_complete_separation_is_named(solver):
    x = correlated(200, 3)
    failure = train(rows_of(x[:, 1:2], x[:, 1] > 0, classes=True), Recipe("logistic", solver=solver)).failure
    assert isinstance(failure, SeparationError)
    assert "'x0'" in str(failure)
    assert "--alpha" in str(failure)


def test_saturated_table_fits_normally():
    counts = np.array([18.0, 17, 15, 2000])
    rows = rows_of(np.empty((4, 0)), counts, levels=pd.DataFrame({"cell": list("abcd")}))
    found = train(rows, Recipe("glm", family="poisson"))
    assert found.failure is None
    np.testing.assert_allclose(found.predictor.predict(whole(rows)).value[:, 0], counts, rtol=1e-9)


FAMILIES = {
    ("gaussian", "identity", None): sm.families.Gaussian(),
    ("gaussian", "log", None): sm.families.Gaussian(links.Log()),
    ("binomial", "logit", None): sm.families.Binomial(),
    ("binomial", "probit", None): sm.families.Binomial(links.Probit()),
    ("binomial", "cloglog", None): sm.families.Binomial(links.CLogLog()),
    ("poisson", "log", None): sm.families.Poisson(),
    ("poisson", "identity", None): sm.families.Poisson(links.Identity()),
    ("gamma", "log", None): sm.families.Gamma(links.Log()),
    ("gamma", "inverse", None): sm.families.Gamma(),
    ("inverse-gaussian", "log", None): sm.families.InverseGaussian(links.Log()),
    ("tweedie", "log", 1.3): sm.families.Tweedie(var_power=1.3),
    ("negative-binomial", "log", 0.5): sm.families.NegativeBinomial(alpha=0.5),
}


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(("family", "link", "power"), FAMILIES)
def test_families_match_statsmodels_with_weights_and_offsets(family, link, power):
    random, x = np.random.default_rng(0), correlated(500, 3)
    mean, weight, offset = (
        np.exp(1.5 + x @ [0.1, -0.2, 0]),
        random.integers(1, 4, 500) * 1.0,
        random.uniform(0, 0.02, 500),
    )
    y = random.poisson(mean) if family in ("poisson", "tweedie", "negative-binomial") else random.gamma(5, mean / 5)
    y = y > 4 if family == "binomial" else y
    model = sm.GLM(y * 1.0, sm.add_constant(x), FAMILIES[family, link, power], offset=offset, var_weights=weight)
    expected = model.fit(tol=1e-14, maxiter=500)
    found = train(
        rows_of(x, y, 128, weight=weight, offset=offset), Recipe("glm", family=family, link=link, power=power)
    )
    inference = coefficient_table(found)
    assert error(theta(found), expected.params) < 1e-6
    assert error(inference.table.std_err, expected.bse) < 1e-6
    for name in ("deviance", "null_deviance", "aic"):
        assert inference.statistics[name] == pytest.approx(getattr(expected, name), rel=1e-6)
    assert error(coefficient_table(found, robust=True).table.std_err, model.fit(tol=1e-14, cov_type="HC0").bse) < 1e-6


def test_targets_outside_the_family_are_named():
    with pytest.raises(InputError, match=r"'y' is '0' in the row with index 1: the gamma family needs targets above 0"):
        train(rows_of([[1.0], [2], [3]], [1, 0, -1]), Recipe("glm", family="gamma"))


def test_running_out_of_passes_is_a_failure():
    found = train(rows_of(*classification(), classes=True), replace(LOGISTIC, max_passes=2))
    assert isinstance(found.failure, ConvergenceError)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_wide_sparse_data_goes_matrix_free(l1_ratio):
    random = np.random.default_rng(0)
    sparse = random_array((4000, 6000), density=0.003, format="csr", rng=random)
    y = random.random(4000) < expit(sparse @ random.normal(0, 2, 6000))
    found = train(
        rows_of(np.empty((4000, 0)), y, classes=True, sparse=sparse),
        Recipe("logistic", Penalty((0.5,), l1_ratio, True)),
    )
    if l1_ratio:  # no outside solver gets this tight quickly, so check the conditions for an optimum
        slopes = found.predictor.coef[:, 0]
        gradient = sparse.T @ (expit(sparse @ slopes + found.predictor.intercept) - y)
        assert found.failure is None
        assert np.abs(gradient + 0.5 * np.sign(slopes))[slopes != 0].max() < 1e-6
        assert np.abs(gradient)[slopes == 0].max() <= 0.5 + 1e-6
    else:
        expected = LogisticRegression(C=2, solver="newton-cg", tol=1e-13).fit(sparse, y)
        assert error(theta(found), reference_theta(expected)) < 1e-6


@pytest.mark.parametrize("memory", [None, "8MB", "200kB"])
def test_many_levels_give_the_same_fit_under_any_budget(memory):
    x, y = classification(5000, 4)
    random = np.random.default_rng(0)
    levels = pd.DataFrame({"few": random.integers(0, 5, 5000), "many": random.integers(0, 400, 5000)})
    with engine.limits(memory):
        logistic = train(rows_of(x, y, classes=True, levels=levels), LOGISTIC)
        ridge = train(rows_of(x, y, levels=levels), Recipe("linear", UNIT_RIDGE))
    assert error(theta(logistic), reference_theta(newton(one_hot(x, levels), y))) < 1e-6
    assert error(theta(ridge), reference_theta(Ridge().fit(one_hot(x, levels), y))) < 1e-6


def test_aliased_terms_share_their_coefficient():
    x, y = classification()
    found = train(rows_of(np.hstack([x, x[:, :1]]), y, classes=True), Recipe("logistic"))
    expected = reference_theta(newton(x, y, C=np.inf))
    assert error(theta(found), np.r_[expected[0], expected[1] / 2, expected[2:], expected[1] / 2]) < 1e-6
    assert "'x0', 'x5'" in found.notes[0]


def test_folds_and_penalties_share_passes():
    rows = rows_of(*classification(), classes=True, split=Split(cv=3))
    alphas = (1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5)
    found, passes = counted(rows, Recipe("logistic", Penalty(alphas)))
    block = whole(rows)
    for fold in range(3):
        trained, held = block[block.part != fold], block[block.part == fold]
        models = [newton(trained.dense, trained.labels, C=1 / alpha / len(trained)) for alpha in alphas]
        expected = [log_loss(held.labels, model.predict_proba(held.dense)) for model in models]
        np.testing.assert_allclose(found.path.fold_losses[fold], expected, rtol=1e-7)
    assert found.alpha == alphas[found.path.validation_loss.argmin()]
    assert passes <= 14


def test_automatic_lasso_path_starts_where_the_slopes_vanish():
    x, y = classification()
    found = train(rows_of(x, y, classes=True, split=Split(cv=3)), Recipe("logistic", Penalty("auto", 1)))
    expected = GeneralizedLinearRegressor(family="binomial", alpha=found.alpha, l1_ratio=1, gradient_tol=1e-12).fit(
        x, y
    )
    assert not found.path.coef[0].any()
    assert found.path.coef[1].any()
    assert error(theta(found), reference_theta(expected)) < 1e-6


def test_many_labels_share_passes():
    x, y = classification(classes=4)
    labels = np.column_stack([y > 0, y % 2, y == 2])
    found, passes = counted(rows_of(x, labels), LOGISTIC)
    assert error(theta(found), [reference_theta(newton(x, label)) for label in labels.T]) < 1e-6
    assert passes <= 9


def test_candidates_share_passes_and_fail_alone():
    rows = rows_of(*classification(classes=3, shares=[0.7, 0.2, 0.1]), classes=True, split=Split(0.2, holdout=True))
    recipes = [
        Recipe(
            model, UNIT_RIDGE if model == "logistic" else Penalty(), multiclass=multiclass, rebalance=Rebalance(method)
        )
        for model in ("logistic", "lda")
        for multiclass in ("ovo", "ovr")
        for method in ("none", "under")
    ]
    with Meter().running() as meter:
        *fits, failed = fit_all([(rebalance(rows, r), r) for r in [*recipes, replace(LOGISTIC, threshold=0.3)]])
    assert isinstance(failed, InputError)
    assert meter.purposes.count("moments") == meter.purposes.count("first pass") == 1
    for together, recipe in zip(fits, recipes, strict=True):
        assert error(theta(together), theta(train(rows, recipe))) < 1e-7


def test_checkpoint_is_only_a_start(tmp_path):
    def resumed(rows):
        with Meter().running() as meter:
            return train(replace(rows, cache=SummaryCache(tmp_path)), LOGISTIC), meter.passes

    x, y = classification()
    levels = pd.DataFrame({"g": np.where(np.arange(600) < 500, np.arange(600) % 2 + 1, 0)})
    first = rows_of(x[:500], y[:500], classes=True, levels=levels[:500])
    assert resumed(first)[1] > resumed(first)[1] == 2
    more = resumed(rows_of(x, y, classes=True, levels=levels))[0]
    assert error(theta(more), reference_theta(newton(one_hot(x, levels), y))) < 1e-6
