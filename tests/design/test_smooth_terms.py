"""Smooth terms reach their penalised optimum, smooth as REML would, and do no harm."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import lsq_linear
from scipy.special import expit, softmax

import linfold as lf
from linfold.core.data.split import Split
from linfold.core.optimize import smoothing
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.core.training import train
from tests.datasets.support import load


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": random.uniform(-3, 3, rows), "b": random.normal(size=rows), "c": random.normal(size=rows)}
    )
    frame["g"], frame["w"] = random.choice(list("pqrs"), rows), random.integers(1, 4, rows)
    frame["truth"] = np.sin(2 * frame.a) + 0.5 * frame.c + np.abs(frame.b) * (frame.g == "p") - 0.3
    frame["y"], frame["count"] = frame.truth + random.normal(size=rows) / 2, random.poisson(np.exp(frame.truth))
    frame["yes"] = random.random(rows) < expit(2 * frame.truth)
    frame["kind"] = (np.c_[2 * frame.truth, frame.b**2 - 1, 0 * frame.b] + random.gumbel(size=(rows, 3))).argmax(axis=1)
    return frame


ROWS, NEW, FEATURES = table(4000), table(4000, 1), list("abcg")
MODELS = {"y": lf.LinearRegression, "count": lambda: lf.GLM("poisson"), "yes": lf.LogisticRegression}
MODELS["kind"] = lf.LogisticRegression


def fitted(target, data=ROWS, **options):
    return MODELS[target]().fit(lf.read(data, target, **{"features": FEATURES, **options}))


def scores(model, rows=NEW):
    return np.asarray(getattr(model, "predict_proba", model.predict)(rows))


def hat_functions(x, knots):
    return np.column_stack([np.interp(x, knots, unit) for unit in np.eye(len(knots))])


def one_fit(formula, recipe, data=ROWS, **options):
    fit = train(load(data, None, classes=False, formula=formula, **options).dataset.rows, recipe)
    assert fit.failure is None
    return fit, fit.solution.smooth_fits[0]


@pytest.mark.parametrize("order", [1, 2])
def test_the_fit_is_the_penalised_optimum(order):
    """A jump is given the penalty on steps, and a sine that on curvature."""
    frame = ROWS.assign(count=ROWS["count"] + 5 * (ROWS.a > 0) * (order == 1))
    fit, chosen = one_fit("count ~ s(a) + c", Recipe("glm", family="poisson"), frame, weight="w")
    spline = fit.predictor.design.terms[-1]
    X, coef = np.c_[ROWS.a, ROWS.c, hat_functions(ROWS.a, spline.knots)], fit.predictor.coef[:, 0]
    residuals = ROWS.w * (frame["count"] - np.exp(fit.predictor.intercept + X @ coef))
    rough = np.diff(np.eye(len(coef))[2:], axis=0)
    if order == 2:
        gaps = np.diff(spline.knots)[:, None] / np.ptp(spline.knots)
        rough = np.diff(rough / gaps, axis=0) / np.sqrt((gaps[1:] + gaps[:-1]) / 2)
    assert chosen.basis.orders[spline.key] == order
    assert abs(residuals.sum()) < 0.01
    assert X.T @ residuals == pytest.approx(chosen.ridges[spline.key] * rough.T @ rough @ coef, abs=0.02)


def test_a_smooth_truth_gains_from_the_penalty_on_curvature(monkeypatch):
    def error(seed):
        frame, truth = table(2000, seed), "sin(2 * b) + c**2 / 2"
        model = fitted("y", frame.eval(f"y = 2 * (y - truth) + {truth}"), terms="smooth")
        return np.mean((scores(model) - NEW.eval(truth)) ** 2)

    with_choice = sum(map(error, range(2, 6)))
    monkeypatch.setattr(smoothing, "SWITCH_COST", np.inf)
    assert with_choice < 0.8 * sum(map(error, range(2, 6)))


def test_shrunk_levels_are_the_random_effects_of_reml():
    random = np.random.default_rng(0)
    groups = random.integers(0, 60, 400)
    frame = ROWS[:400].assign(
        g=groups.astype(str), y=ROWS.c[:400] + random.normal(size=60)[groups] + random.normal(size=400)
    )
    reference = smf.mixedlm("y ~ c", frame, groups=frame.g).fit()
    _, chosen = one_fit("y ~ c + s(g)", Recipe(), frame, categorical="g")
    assert list(chosen.ridges.values()) == pytest.approx([reference.scale / reference.cov_re.iloc[0, 0]], rel=0.1)
    assert chosen.dispersion == pytest.approx(reference.scale, rel=0.01)
    found = lf.LinearRegression().fit(lf.read(frame, formula="y ~ c + s(g)", categorical="g")).predict(frame)
    assert found == pytest.approx(reference.fittedvalues, abs=0.03)


@pytest.mark.parametrize("way", ["increasing", "decreasing"])
def test_a_monotone_smooth_is_the_constrained_optimum(way):
    sign = 1 if way == "increasing" else -1
    frame = ROWS.assign(y=sign * (ROWS.y + ROWS.a))
    fit, chosen = one_fit(f"y ~ s(a, {way}=True)", Recipe(), frame)
    (spline,), values = fit.predictor.design.terms, fit.predictor.intercept + fit.predictor.coef[:, 0]
    size = len(values)
    ramps = np.tri(size) * np.r_[1, [sign] * (size - 1)]
    system = np.vstack(
        [hat_functions(frame.a, spline.knots) @ ramps, np.sqrt(chosen.ridges[spline.key]) * np.eye(size)[1:]]
    )
    bounded = lsq_linear(
        system, np.r_[frame.y, np.zeros(size - 1)], (np.r_[-np.inf, np.zeros(size - 1)], np.inf), "bvls"
    )
    assert (bounded.x[1:] == 0).sum() > 5
    assert values == pytest.approx(ramps @ bounded.x, abs=1e-5)


@pytest.mark.parametrize("target", MODELS)
def test_each_step_comes_nearer_the_truth(target, tmp_path):
    truth = {"y": NEW.truth, "count": np.exp(NEW.truth), "yes": expit(2 * np.c_[-NEW.truth, NEW.truth])}
    truth["kind"] = softmax(np.c_[2 * NEW.truth, NEW.b**2 - 1, 0 * NEW.b], axis=1)
    models = [fitted(target, terms=terms) for terms in ("linear", "smooth", "pairs")]
    linear, smooth, pairs = (np.mean(np.abs(scores(model) - truth[target])) for model in models)
    assert pairs < 0.9 * smooth < 0.5 * linear
    models[-1].save(tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    assert {"b", "g"} in [set(term.inputs) for term in loaded.model.encoder.terms]
    method = loaded.predict if target in ("y", "count") else loaded.predict_proba
    assert method(NEW) == pytest.approx(scores(models[-1]))


@pytest.mark.parametrize("rows", [25, 100, 2000])
def test_no_harm_is_done_where_the_truth_is_linear(rows):
    errors = np.zeros(2)
    for seed in range(8):
        frame = table(rows, seed).eval("y = y - truth + 3 * a - b + c")
        errors += [
            np.mean((scores(fitted("y", frame, terms=terms)) - NEW.eval("3 * a - b + c")) ** 2)
            for terms in ("linear", "pairs")
        ]
    noise = 8 * 0.25
    assert errors[1] + noise < 1.05 * (errors[0] + noise)


@pytest.mark.parametrize("target", ["count", "kind"])
def test_partitions_and_a_cluster_change_nothing(client, target):
    frame = pd.concat([ROWS, NEW], ignore_index=True)
    frame = frame.assign(a=frame.a.mask(frame.c > 1.5))
    whole = fitted(target, frame, terms="pairs", weight="w")
    parted = fitted(target, dd.from_pandas(frame, 3), terms="pairs", weight="w")
    assert scores(parted, frame) == pytest.approx(scores(whole, frame), rel=1e-4, abs=1e-6)


def test_weights_of_classes_are_repeated_rows():
    frame = ROWS.round({"a": 1, "b": 1, "c": 1})[:1500]
    repeated, formula = frame.loc[frame.index.repeat(frame.w)], "yes ~ s(a) + s(b, g)"
    weighted = scores(fitted("yes", frame, features=None, formula=formula, weight="w"))
    assert weighted == pytest.approx(scores(fitted("yes", repeated, features=None, formula=formula)), abs=1e-4)


@pytest.mark.parametrize("target", ["yes", "count", "y"])
def test_the_scale_of_a_surveys_weights_changes_nothing(target):
    rows = ROWS[:1000].assign(w=lambda rows: rows.w + 10)
    model = lf.LogisticRegression(C=np.inf) if target == "yes" else MODELS[target]()
    small, large = (
        scores(model.fit(lf.read(rows.assign(w=rows.w * scale), target, features=FEATURES, terms="smooth", weight="w")))
        for scale in (1e-4, 1e3)
    )
    assert small == pytest.approx(large, rel=1e-3, abs=1e-4)


def test_knots_are_spread_out_where_no_value_repeats():
    (spline,) = one_fit("y ~ s(a, increasing=True)", Recipe())[0].predictor.design.terms
    assert len(spline.knots) == 64 and np.diff(spline.knots).min() > 0.5 * 6 / 64


def test_very_many_levels_need_only_their_diagonal(monkeypatch):
    frame = ROWS.assign(g=(ROWS.index % 300).astype(str))
    frame["y"] += np.sin(frame.index % 300) + frame.g.astype(int) / 300
    frame["c"] += frame.g.astype(int) / 100
    whole = scores(fitted("y", frame, terms="smooth", categorical="g"), frame)
    monkeypatch.setattr(smoothing, "WIDEST_WHOLE", 200)
    assert scores(fitted("y", frame, terms="smooth", categorical="g"), frame) == pytest.approx(whole, abs=0.05)


@pytest.mark.parametrize(
    "settings",
    [{"multiclass": "ovo"}, {"rebalance": Rebalance("smote")}, {"rebalance": Rebalance("easy-ensemble", members=2)}],
    ids=["ovo", "smote", "easy-ensemble"],
)
def test_fan_outs_and_samplers_take_pairs_in_every_fold(settings):
    loaded = load(ROWS, "kind", Split(0.25, cv=2), classes=True, features=FEATURES)
    block = loaded.block[loaded.block.part == 2]
    recipes = (
        Recipe("logistic", Penalty((1.0,), per_weight=True), terms=terms, **settings) for terms in ("linear", "pairs")
    )
    fits = [train(loaded.dataset.rows, recipe) for recipe in recipes]
    linear, pairs = (
        [np.mean(p.predict(block).value == block.labels) for p in (f.predictor, f.validators[0])] for f in fits
    )
    assert min(pairs) > max(linear) + 0.1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lf.LinearDiscriminantAnalysis(), {"target": "kind", "terms": "smooth"}, "likelihood"),
        (lf.Lasso(), {"formula": "y ~ s(a)"}, "L1"),
        (lf.LogisticRegression(), {"formula": "kind ~ s(a, increasing=True)"}, "two classes"),
        (lf.LinearRegression(), {"formula": "y ~ a", "terms": "pairs"}, "formula"),
    ],
)
def test_what_cannot_be_smoothed_is_refused(model, options, message):
    with pytest.raises(lf.InputError, match=message):
        model.fit(lf.read(ROWS, **options))


def by_formula(formula, data=ROWS[:600]):
    return lf.LinearRegression().fit(lf.read(data, formula=formula))


def test_a_smooths_slope_counts_as_the_main_effect_of_its_interactions():
    linear = ROWS[:600].assign(y=lambda rows: rows.y - rows.truth + rows.b)
    reference = smf.ols("y ~ b * g", linear).fit()
    errors = by_formula("y ~ s(b) + g + g:b", linear).summary().std_err
    assert errors["g=q:b"] == pytest.approx(reference.bse["b:g[T.q]"], rel=0.02)


def test_aliased_terms_beside_a_smooth_have_no_errors():
    errors = by_formula("y ~ s(a) + b + I(2 * b) + c").summary().std_err
    assert errors[["b", "I(2 * b)"]].isna().all()
    assert errors["c"] == pytest.approx(by_formula("y ~ s(a) + b + c").summary().std_err["c"], rel=0.01)


def test_a_dot_leaves_a_monotone_smooth_monotone():
    model = by_formula("y ~ . + s(c, decreasing=True)", ROWS[["y", "a", "c"]][:600])
    assert np.diff(model.predict(pd.DataFrame({"a": 0.0, "c": np.linspace(-3, 3, 20)}))).max() < 1e-12
    assert model.summary().edf["s(c)"] < 1.1, "the truth rises, so nearly every step is held at zero"


@pytest.mark.parametrize(
    ("formula", "same"),
    [("s(a) + s(one)", "s(a)"), ("s(a, one)", "s(a)"), ("s(one, a)", "s(a)"), ("s(one, increasing=True) + c", "c")],
)
def test_a_smooth_of_a_constant_adds_nothing(formula, same):
    data = ROWS[:600].assign(one=1.0)
    found, wanted = (by_formula(f"y ~ {terms}", data).predict(data) for terms in (formula, same))
    assert found == pytest.approx(wanted, abs=0.02)


def test_numbers_can_be_shrunk_levels_and_need_no_intercept():
    data = ROWS[:600].assign(k=lambda rows: rows.g.map(ord), y=lambda rows: rows.y - rows.y.mean())
    assert by_formula("y ~ s(C(k))", data).predict(data) == pytest.approx(by_formula("y ~ s(g)", data).predict(data))
    assert by_formula("y ~ 0 + s(g)", data).predict(data) == pytest.approx(
        by_formula("y ~ s(g)", data).predict(data), abs=0.05
    )
