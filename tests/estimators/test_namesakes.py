"""Each class beside the one that it is named after, solved to a tight tolerance."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import covariance, discriminant_analysis, linear_model, multiclass
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import d2_tweedie_score
from sklearn.model_selection import KFold, ShuffleSplit, StratifiedKFold, TimeSeriesSplit, cross_val_score
from sklearn.tree import DecisionTreeClassifier

import linfold as lf

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

TIGHT = {"tol": 1e-14, "max_iter": 100_000}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
SAGA = {"solver": "saga", "tol": 1e-11, "max_iter": 100_000, "random_state": 0}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", ["vector", "column", "matrix"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LinearRegression", {}),
        ("Ridge", {"alpha": 30, "solver": "cholesky"}),
        ("Lasso", {"alpha": 0.1, **TIGHT}),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 0.3, **TIGHT}),
    ],
)
def test_least_squares(data, close, name, settings, shape, intercept):
    y = {"vector": data.y, "column": data.y[:, None], "matrix": data.Y}[shape]
    ours, theirs = (
        getattr(home, name)(fit_intercept=intercept, **settings).fit(data.X, y, data.weight)
        for home in (lf, linear_model)
    )
    close(ours.coef_, theirs.coef_)
    close(ours.intercept_, theirs.intercept_)
    close(ours.predict(data.X), theirs.predict(data.X))
    assert ours.score(data.X, y) == pytest.approx(theirs.score(data.X, y))
    assert ((ours.coef_ == 0) == (theirs.coef_ == 0)).all()
    if name == "LinearRegression":
        assert ours.rank_ == theirs.rank_
        close(ours.singular_, theirs.singular_)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LassoCV", {"alphas": 20}),
        ("LassoCV", {"alphas": [0.01, 0.3, 0.1], "cv": 7, "fit_intercept": False}),
        ("LassoCV", {"alphas": [0.1], "cv": KFold(3, shuffle=True, random_state=0)}),
        ("LassoCV", {"alphas": 8, "cv": TimeSeriesSplit(3), "eps": 0.01}),
        ("ElasticNetCV", {"alphas": 10, "l1_ratio": [0.2, 0.9]}),
        ("ElasticNetCV", {"alphas": [0.01, 0.1], "l1_ratio": [0.2, 0.9]}),
    ],
)
def test_validated_lasso(data, close, name, settings):
    ours, theirs = (
        getattr(home, name)(**settings, **TIGHT).fit(data.X, data.y, data.weight) for home in (lf, linear_model)
    )
    for attribute in ("alpha_", "alphas_", "coef_", "intercept_"):
        close(getattr(ours, attribute), getattr(theirs, attribute))
    close(ours.mse_path_, theirs.mse_path_, 1e-7)
    assert ours.l1_ratio_ == getattr(theirs, "l1_ratio_", 1)
    assert ours.passes_ == 1


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error", "neg_mean_absolute_error"])
def test_validated_ridge(data, close, scoring):
    settings = {"alphas": np.geomspace(0.1, 1000, 13), "cv": 9, "scoring": scoring}
    ours, theirs = (home.RidgeCV(**settings).fit(data.X[:45], data.Y[:45]) for home in (lf, linear_model))
    for attribute in ("alpha_", "best_score_", "coef_", "intercept_"):
        close(getattr(ours, attribute), getattr(theirs, attribute))


def test_log_linear_predicts_the_smeared_mean(data, close):
    model, logs = lf.LogLinearRegression().fit(data.X, np.exp(data.y)), sm.OLS(data.y, sm.add_constant(data.X)).fit()
    close(model.predict(data.X), np.exp(logs.fittedvalues) * np.exp(logs.resid).mean())
    close(model.summary()["std_err"], logs.bse)


@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 0.02, "fit_intercept": False},
        {"C": np.inf},
        {"penalty": None},
        {"class_weight": "balanced"},
        {"C": 0.05, "l1_ratio": 1},
        {"C": 0.05, "penalty": "elasticnet", "l1_ratio": 0.4},
    ],
    ids=str,
)
def test_logistic(data, close, target, settings):
    X, y = data.X - data.X.mean(axis=0), getattr(data, target)
    ours = lf.LogisticRegression(**settings).fit(X, y, data.weight)
    theirs = linear_model.LogisticRegression(**settings, **SAGA if "l1_ratio" in settings else NEWTON)
    theirs.fit(X, y, data.weight)
    if settings.get("l1_ratio") == 1 and target == "four":
        # With an even number of classes, a lasso is indifferent to a small shift of all their slopes.
        close(np.abs(ours.coef_).sum(), np.abs(theirs.coef_).sum(), 1e-6)
        close(ours.predict_proba(X), theirs.predict_proba(X), 1e-5)
        return
    close(np.c_[ours.coef_, ours.intercept_], np.c_[theirs.coef_, theirs.intercept_], 1e-6)
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        close(getattr(ours, method)(X), getattr(theirs, method)(X), 1e-5)
    assert (ours.predict(X) == theirs.predict(X)).all()
    assert ours.n_iter_.shape == theirs.n_iter_.shape


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "gd", "saga"])
def test_every_solver_reaches_the_optimum_whatever_the_tolerance(data, close, solver):
    settings = {"C": 0.1, "class_weight": {"yes": 3}}
    ours = lf.LogisticRegression(solver=solver, tol=0.1, **settings).fit(data.X, data.two)
    close(ours.coef_, linear_model.LogisticRegression(**settings, **NEWTON).fit(data.X, data.two).coef_, 1e-6)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("two", {"Cs": 5}),
        ("two", {"Cs": [0.3], "scoring": "roc_auc", "l1_ratios": (0.0,)}),
        ("two", {"Cs": [1, 0.001, 0.1], "cv": StratifiedKFold(3, shuffle=True, random_state=0)}),
        ("four", {"Cs": [0.01, 0.1, 10], "cv": 7, "scoring": "neg_log_loss", "class_weight": "balanced"}),
        ("four", {"Cs": [0.01, 1], "cv": 3, "use_legacy_attributes": False}),
    ],
)
def test_validated_logistic(data, close, target, settings):
    y = getattr(data, target)
    ours = lf.LogisticRegressionCV(**settings).fit(data.X, y)
    theirs = linear_model.LogisticRegressionCV(**settings, **NEWTON).fit(data.X, y)
    for attribute in ("C_", "Cs_", "coef_", "intercept_", "scores_", "coefs_paths_"):
        found, wanted = getattr(ours, attribute), getattr(theirs, attribute)
        if isinstance(wanted, dict):
            assert list(found) == list(wanted)
            found, wanted = list(found.values()), list(wanted.values())
        close(found, wanted, 1e-5)


@pytest.mark.parametrize("scoring", ["f1", "f1_macro", "average_precision"])
def test_validated_logistic_scores_as_cross_val_score_does(data, close, scoring):
    y = data.two == "yes"
    ours = lf.LogisticRegressionCV(Cs=[0.1], cv=3, scoring=scoring, use_legacy_attributes=False).fit(data.X, y)
    theirs = cross_val_score(linear_model.LogisticRegression(C=0.1, **NEWTON), data.X, y, cv=3, scoring=scoring)
    close(ours.scores_.ravel(), theirs)


@pytest.mark.parametrize("robust", [False, True])
def test_glm_with_offset_and_its_summary(data, close, robust):
    ours = lf.GLM("poisson").fit(data.X, data.counts, offset=data.offset)
    theirs = sm.GLM(data.counts, sm.add_constant(data.X), sm.families.Poisson(), data.offset)
    theirs = theirs.fit(tol=1e-13, cov_type="HC0" if robust else "nonrobust")
    table = ours.summary(robust=robust)
    assert list(table.index) == ["intercept", "x0", "x1", "x2", "x3", "x4"]
    wanted = np.c_[theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, theirs.conf_int()]
    for name, values in zip(["coef", "std_err", "statistic", "p_value", "ci_low", "ci_high"], wanted.T, strict=True):
        close(table[name], values, 1e-5)
    assert table.attrs["aic"] == pytest.approx(theirs.aic)
    close(ours.predict(data.X, offset=data.offset), theirs.fittedvalues, 1e-6)


def test_penalised_glm(data, close):
    ours = lf.GLM("tweedie", "log", 0.2, power=1.3).fit(data.X, data.counts, data.weight)
    theirs = linear_model.TweedieRegressor(power=1.3, alpha=0.2, **NEWTON).fit(data.X, data.counts, data.weight)
    close(ours.coef_, theirs.coef_, 1e-6)


@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize(
    "settings",
    [
        {"store_covariance": True},
        {"priors": True, "n_components": 1},
        {"solver": "eigen"},
        {"solver": "eigen", "shrinkage": 0.3},
        {"solver": "eigen", "shrinkage": "auto", "n_components": 1},
        {"solver": "eigen", "shrinkage": 0.3, "priors": True},
        {"solver": "eigen", "priors": True},
        {"solver": "lsqr", "priors": True},
        {"solver": "lsqr", "shrinkage": 0.3},
        {"solver": "lsqr", "shrinkage": "auto"},
    ],
    ids=str,
)
def test_discriminant_analysis(data, close, target, settings):
    X, y = data.X, getattr(data, target)
    if "priors" in settings:
        settings = settings | {"priors": [0.4, 0.6] if target == "two" else [0.1, 0.2, 0.3, 0.4]}
    ours, theirs = (home.LinearDiscriminantAnalysis(**settings).fit(X, y) for home in (lf, discriminant_analysis))
    for attribute in ("coef_", "intercept_", "means_", "priors_", "xbar_", "covariance_", "explained_variance_ratio_"):
        if hasattr(theirs, attribute):
            close(getattr(ours, attribute), getattr(theirs, attribute))
    close(ours.decision_function(X), theirs.decision_function(X))
    close(ours.predict_proba(X), theirs.predict_proba(X))
    if settings.get("solver") != "lsqr":
        found, wanted = ours.transform(X), theirs.transform(X)
        close(found * np.sign(found[0] * wanted[0]), wanted)


def test_scatter_matrices(data, close):
    model = lf.LinearDiscriminantAnalysis().fit(data.X, data.four)
    groups = [data.X[data.four == label] for label in model.classes_]
    within = sum((len(rows) - 1) * np.cov(rows.T) for rows in groups)
    close(model.within_scatter_, within)
    close(model.total_scatter_, 399 * np.cov(data.X.T))
    close(model.between_scatter_, 399 * np.cov(data.X.T) - within)


def test_anomaly_detector(data, close):
    ours, theirs = lf.GaussianAnomalyDetector(contamination=0.05).fit(data.X), covariance.EmpiricalCovariance()
    distances = theirs.fit(data.X).mahalanobis(data.X)
    close(ours.mahalanobis(data.X), distances)
    for attribute in ("location_", "covariance_", "precision_"):
        close(getattr(ours, attribute), getattr(theirs, attribute))
    assert set(np.flatnonzero(ours.predict(data.X) == -1)) == set(np.argsort(distances)[-20:])


BASES = [
    linear_model.LogisticRegression(C=0.3, **NEWTON),
    linear_model.LogisticRegression(class_weight="balanced", **NEWTON),
    linear_model.LogisticRegression(class_weight={1: 2}, **NEWTON),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.LinearDiscriminantAnalysis("lsqr", 0.2),
    linear_model.RidgeClassifier(5, class_weight="balanced"),
]


@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize("base", BASES, ids=repr)
@pytest.mark.parametrize("name", ["OneVsOneClassifier", "OneVsRestClassifier"])
def test_fan_out(data, close, name, base, target):
    X, y = data.X, getattr(data, target)
    ours, theirs = (getattr(home, name)(base).fit(X, y) for home in (lf, multiclass))
    close(ours.decision_function(X), theirs.decision_function(X), 1e-5)
    assert (ours.predict(X) == theirs.predict(X)).all()
    for own, other in zip(ours.estimators_, theirs.estimators_, strict=True):
        close(own.coef_.ravel(), other.coef_.ravel(), 1e-5)
    assert hasattr(ours, "predict_proba") == hasattr(base, "predict_proba")
    if hasattr(theirs, "predict_proba"):
        close(ours.predict_proba(X), theirs.predict_proba(X), 1e-5)


@pytest.mark.parametrize("base", [BASES[0], BASES[3]], ids=repr)
def test_several_labels(data, close, base):
    labels = (data.Y > [2.5, -2.5]).astype(int)
    ours, theirs = (home.OneVsRestClassifier(base).fit(data.X, labels) for home in (lf, multiclass))
    close(ours.predict_proba(data.X), theirs.predict_proba(data.X), 1e-5)
    assert ours.multilabel_ and np.array_equal(ours.predict(data.X), theirs.predict(data.X))
    with pytest.raises(lf.InputError, match="0 or 1"):
        ours.fit(data.X, 2 * labels)


@pytest.mark.parametrize("code", [None, "dense", "exhaustive", [[1, 1, 0], [-1, 1, 1], [0, -1, 1], [1, 0, -1]]])
def test_output_code_columns_equal_separate_fits(data, close, code):
    model = lf.OutputCodeClassifier(lf.LogisticRegression(), code=code, decode="hamming", random_state=0)
    model.fit(data.X, data.four)
    sides, signs = model.code_book_[np.searchsorted(model.classes_, data.four)], []
    for own, side in zip(model.estimators_, sides.T, strict=True):
        alone = linear_model.LogisticRegression(**NEWTON).fit(data.X[side != 0], side[side != 0])
        close(own.decision_function(data.X), alone.decision_function(data.X), 1e-5)
        signs.append(alone.predict(data.X))
    distances = (1 - np.transpose(signs)[:, None] * model.code_book_).sum(axis=2)
    chosen = np.searchsorted(model.classes_, model.predict(data.X))
    assert (distances[np.arange(400), chosen] == distances.min(axis=1)).all()


def test_easy_ensemble_averages_distinct_reproducible_members(data, close):
    first, second = (lf.EasyEnsembleClassifier(4, random_state=3).fit(data.X, data.two) for _ in range(2))
    members = np.array([member.coef_ for member in first.estimators_])
    assert len(np.unique(members, axis=0)) == 4
    close(first.coef_, members.mean(axis=0))
    assert np.array_equal(first.coef_, second.coef_)
    X, y = lf.RandomUnderSampler(random_state=3).fit_resample(data.X, data.two)
    close(members[0], linear_model.LogisticRegression(**NEWTON).fit(X, y).coef_, 1e-6)


@pytest.mark.parametrize(
    ("estimator", "named"),
    [
        (lf.Lasso(positive=True), "positive"),
        (lf.Ridge(alpha=[1, 2]), "alpha"),
        (lf.Ridge(alpha=-1), "alpha"),
        (lf.ElasticNet(l1_ratio=[0.1]), "l1_ratio"),
        (lf.RidgeCV(scoring="max_error"), "scoring"),
        (lf.LassoCV(cv=ShuffleSplit(3, random_state=0)), "disjoint"),
        (lf.LassoCV(cv=1), "cv"),
        (lf.GLM("poisson", power=1.2), "power"),
        (lf.GLM("normal"), "family"),
        (lf.LogisticRegression(solver="liblinear"), "intercept"),
        (lf.LogisticRegression(C=0), "'C'"),
        (lf.LogisticRegressionCV(refit=False), "refit"),
        (lf.LogisticRegressionCV(scoring="f1"), "f1_macro"),
        (lf.LinearDiscriminantAnalysis(n_components=4), "n_components"),
        (lf.LinearDiscriminantAnalysis(tol=0.1), "tol"),
        (lf.OneVsRestClassifier(DecisionTreeClassifier()), "DecisionTreeClassifier"),
        (lf.OneVsOneClassifier(linear_model.Ridge(positive=True)), "positive"),
        (lf.OutputCodeClassifier(lf.Ridge(), code="exhaustive", code_size=2), "code_size"),
        (lf.EasyEnsembleClassifier(replacement=True), "replacement"),
    ],
    ids=repr,
)
def test_a_parameter_that_cannot_be_honoured_is_an_error(data, estimator, named):
    with pytest.raises(lf.InputError, match=named):
        estimator.fit(data.X, data.four)


def test_failing_to_converge_warns(data):
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        lf.LogisticRegression(max_iter=1).fit(data.X, data.two)
    with pytest.warns(ConvergenceWarning, match="separation by 'x0'"):
        model = lf.LogisticRegression(C=np.inf).fit(data.X[:, :1], data.X[:, 0] > 1)
    with pytest.raises(lf.InputError, match="did not reach an optimum"):
        model.summary()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PoissonRegressor", {}),
        ("PoissonRegressor", {"alpha": 0, "fit_intercept": False}),
        ("GammaRegressor", {"alpha": 0.1}),
        ("TweedieRegressor", {}),
        ("TweedieRegressor", {"link": "log"}),
        ("TweedieRegressor", {"power": 1.4, "alpha": 0.01}),
        ("TweedieRegressor", {"power": 3}),
    ],
)
def test_glms_by_name(data, close, name, settings):
    y = data.counts + 0.5
    ours = getattr(lf, name)(**settings).fit(data.X, y, data.weight)
    theirs = getattr(linear_model, name)(**settings, **NEWTON).fit(data.X, y, data.weight)
    close(np.r_[ours.intercept_, ours.coef_], np.r_[theirs.intercept_, theirs.coef_], 1e-6)
    assert ours.score(data.X, y, data.weight) == pytest.approx(theirs.score(data.X, y, data.weight), abs=1e-6)
    assert getattr(lf, name)().get_params().items() >= getattr(linear_model, name)().get_params().items()


def test_d2_of_files_is_that_of_their_predictions(data):
    frame = pd.DataFrame(data.X).add_prefix("x").assign(y=data.counts, years=data.weight)
    rows = lf.read(frame, target="y", exposure="years")
    model = lf.PoissonRegressor(alpha=0.01).fit(rows)
    assert model.score(rows) == pytest.approx(d2_tweedie_score(data.counts, model.predict(frame), power=1))


@pytest.mark.parametrize("target", ["two", "four", "labels"])
@pytest.mark.parametrize("settings", [{}, {"alpha": 50, "class_weight": "balanced"}, {"fit_intercept": False}])
def test_ridge_classifier(data, close, target, settings):
    y = (np.median(data.Y, axis=0) < data.Y).astype(int) if target == "labels" else getattr(data, target)
    if target == "labels":
        settings = settings | {"class_weight": None}
    ours, theirs = (home.RidgeClassifier(**settings).fit(data.X, y, data.weight) for home in (lf, linear_model))
    close(ours.coef_, theirs.coef_)
    close(ours.intercept_, theirs.intercept_)
    close(ours.decision_function(data.X), theirs.decision_function(data.X))
    assert (ours.predict(data.X) == theirs.predict(data.X)).all() and not hasattr(ours, "predict_proba")
    assert ours.get_params() == theirs.get_params()


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
def test_overdispersed_counts(data, close, family):
    y = np.random.default_rng(0).poisson(3 * data.counts)
    table = lf.GLM(family).fit(data.X, y, data.weight, data.offset).summary()
    outside = sm.GLM(y, sm.add_constant(data.X), sm.families.Poisson(), data.offset, var_weights=data.weight)
    theirs = outside.fit(scale="X2" if family == "quasipoisson" else None, tol=1e-12)
    close(table[["coef", "std_err", "p_value"]], np.c_[theirs.params, theirs.bse, theirs.pvalues], 1e-6)
    assert table.attrs["overdispersion"] == pytest.approx(theirs.pearson_chi2 / theirs.df_resid, rel=1e-6)
    assert ("aic" in table.attrs) == (family == "poisson")


def test_only_binomial_counts_have_an_overdispersion(data):
    random, trials = np.random.default_rng(0), np.full(400, 12)
    shares = random.binomial(trials, random.beta(2, 2, 400)) / trials
    theirs = sm.GLM(shares, sm.add_constant(data.X), sm.families.Binomial(), var_weights=trials).fit()
    found = lf.GLM("binomial").fit(data.X, shares, trials).summary().attrs
    assert found["overdispersion"] == pytest.approx(theirs.pearson_chi2 / theirs.df_resid, rel=1e-6)
    assert "overdispersion" not in lf.GLM("binomial").fit(data.X, shares.round(), trials).summary().attrs
