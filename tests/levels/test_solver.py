"""The solver for many levels, against dense solutions and the optimality conditions."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, hstack
from scipy.sparse.linalg import splu
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import linfold as lf
from linfold.core.data.split import Split
from linfold.core.optimize import absorption, schur
from linfold.core.recipe import Penalty, Recipe
from linfold.core.training import train
from tests.core.building import rows_of


def panel(rows=4000, workers=400, firms=60, seed=0):
    random = np.random.default_rng(seed)
    worker, year = random.integers(0, workers, rows), random.integers(0, 6, rows)
    firm = np.where(random.random(rows) < 0.8, worker % firms, random.integers(0, firms, rows))
    effect = 0.5 * (random.normal(size=workers)[worker] + random.normal(size=firms)[firm])
    frame = pd.DataFrame({"x": random.normal(size=rows) + effect, "z": 1e4 + random.normal(size=rows)})
    frame = frame.assign(worker=worker, firm=firm, year=year, g=random.choice(list("abc"), rows))
    predictor = 0.3 * frame.x - 0.2 * (frame.z - 1e4) + effect
    frame = frame.assign(y=predictor + random.normal(size=rows), visits=random.poisson(np.exp(predictor - 1)))
    return frame.assign(chosen=(random.random(rows) < expit(predictor - 1)) * 1, w=random.integers(1, 4, rows))


def indicators(frame, *names):
    codes = (pd.factorize(frame[name], sort=True)[0] for name in names)
    return hstack([csr_array((np.ones(len(frame)), (np.arange(len(frame)), code))) for code in codes], "csr")


def chain():
    """Each worker is in three neighbouring firms, so that no diagonal preconditioner helps."""
    random, rows = np.random.default_rng(1), 40_000
    worker = random.integers(0, 4000, rows)
    firm = (worker * 3500 // 4000 + random.integers(0, 3, rows)) % 3500
    x = random.normal(size=rows)
    y = (
        0.3 * x
        + 0.4 * random.normal(size=4000)[worker]
        + 0.4 * random.normal(size=3500)[firm]
        + random.normal(size=rows)
    )
    return pd.DataFrame({"x": x, "worker": worker.astype(str), "firm": firm.astype(str), "y": y})


def test_a_chain_of_plain_columns_is_solved_exactly_in_four_passes():
    frame = chain()
    model = lf.LinearRegression().fit(frame.drop(columns="y"), frame.y)
    design = hstack([frame[["x"]].to_numpy(), indicators(frame, "worker", "firm")], "csc")
    normal = (design.T @ design).tolil()
    normal.setdiag(normal.diagonal() + 1e-10)
    factor, coef = splu(normal.tocsc()), np.zeros(design.shape[1])
    for _ in range(3):
        coef += factor.solve(design.T @ (frame.y - design @ coef))
    assert model.passes_ <= 4
    assert_allclose(model.predict(frame.drop(columns="y")), design @ coef, atol=1e-7)
    assert_allclose(model.summary().loc["x", "coef"], coef[0], rtol=1e-9)
    assert model.summary().std_err.notna().sum() == 1


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_least_squares_keeps_its_digits_beside_strong_effects(alpha):
    frame = panel(2000, 200, 60)
    frame = frame.assign(y=frame.y + 30 * np.sin(frame.firm), x=frame.x + 20 * np.cos(frame.firm))
    model = lf.Ridge(alpha).fit(lf.read(frame, formula="y ~ x | worker + firm"))
    design = np.c_[frame.x, indicators(frame, "worker", "firm").toarray()]
    augmented = np.r_[design - design.mean(axis=0), np.sqrt(alpha) * np.eye(design.shape[1])]
    coef = np.linalg.lstsq(augmented, np.r_[frame.y - frame.y.mean(), np.zeros(design.shape[1])])[0]
    assert_allclose(model.coef_[0], coef[0], rtol=1e-10)


def test_one_wide_plain_column_with_levels_without_events_takes_few_passes():
    frame = panel(9000, 3500)
    plain, fixed = (
        lf.GLM("poisson").fit(lf.read(frame, formula=f"visits ~ x {terms}")) for terms in ("+ C(worker)", "| worker")
    )
    assert plain.passes_ <= 12
    assert_allclose(plain.summary().loc["x"], fixed.summary().loc["x"], rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ x | firm", "y ~ . | firm:year", "y ~ x + C(firm)"])
def test_codes_that_are_mostly_numbers_are_levels(formula):
    frame = panel(1000)[["y", "x", "firm", "year"]]
    coded = frame.assign(firm=frame.firm.astype(str).replace("18", "17b"))
    numbers, codes = (lf.LinearRegression().fit(lf.read(rows, formula=formula)) for rows in (frame, coded))
    assert_allclose(codes.predict(coded), numbers.predict(frame), atol=1e-9)


def test_a_smooth_fit_lists_no_intercept_beside_fixed_effects():
    model = lf.LinearRegression().fit(lf.read(panel(500), formula="y ~ s(x) + z | year"))
    assert list(model.summary().index) == ["z", "s(x)"]


def test_a_solve_that_cannot_end_is_a_failure(monkeypatch):
    monkeypatch.setattr(schur, "MOST_ITERATIONS", 3)
    frame = chain()
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        lf.LinearRegression().fit(frame.drop(columns="y"), frame.y)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_penalised_click_log_is_at_its_optimum(intercept):
    random, rows = np.random.default_rng(2), 20_000
    frame = pd.DataFrame({f"c{size}": (size ** random.random(rows)).astype(int) for size in (5, 300, 9000, 20_000)})
    frame["parent"] = frame.c20000 % 1500
    clicked = random.random(rows) < expit(random.normal(size=20_000)[frame.c20000] - 2)
    features = frame.astype("category")
    model = lf.LogisticRegression(C=10, fit_intercept=intercept).fit(features, clicked)
    errors = model.predict_proba(features)[:, 1] - clicked
    names = [f"{name}={level}" for name in frame for level in np.unique(frame[name])]
    coef = pd.Series(model.coef_[0], model.terms_)[names]
    assert_allclose(indicators(frame, *frame).T @ errors + coef / 10, 0, atol=1e-7)
    assert model.passes_ <= 20 and (abs(errors.sum()) < 1e-7 if intercept else model.intercept_ == 0)


MODELS = {
    "y": lf.LinearRegression,
    "visits": lambda **options: lf.GLM("poisson", **options),
    "chosen": lambda **options: lf.GLM("binomial", "probit", **options),
}


@pytest.mark.parametrize("intercept", ["", "0 +"])
@pytest.mark.parametrize("target", MODELS)
def test_fixed_effects_predict_as_their_dummies_do(target, intercept):
    frame = panel(2500, 150, 20).assign(cell=lambda frame: frame.firm * 10 + frame.year)
    frame.loc[::50, "x"] = np.nan
    formulas = "x * g + z | worker + firm:year", "x * g + z + C(worker) + C(cell)"
    fixed, plain = (
        MODELS[target]().fit(lf.read(frame, formula=f"{target} ~ {intercept} {terms}", weight="w"))
        for terms in formulas
    )
    assert_allclose(fixed.predict(frame), plain.predict(frame), atol=2e-5)
    table = fixed.summary()
    assert not table.index.str.contains("worker|firm|intercept").any()
    slopes = table.index[table.index.str.contains("x|z")]
    assert len(slopes) == 5
    assert_allclose(table.loc[slopes, :"std_err"], plain.summary().loc[slopes, :"std_err"], rtol=1e-4)


def test_weights_are_repeated_rows_and_an_exposure_an_offset():
    frame = panel().assign(years=lambda frame: 1 + frame.year / 5)
    weighted = lf.read(frame, formula="visits ~ x | worker + firm", weight="w", exposure="years")
    repeated = lf.read(
        frame.loc[frame.index.repeat(frame.w)], formula="visits ~ x + offset(log(years)) | worker + firm"
    )
    first, second = (lf.GLM("poisson").fit(rows) for rows in (weighted, repeated))
    assert_allclose(first.predict(frame), second.predict(frame), atol=1e-6)
    assert_allclose(first.summary().std_err, second.summary().std_err, rtol=1e-6)


def test_nested_and_disconnected_effects_take_the_right_degrees_of_freedom():
    frame = panel(1500, 200, 20).assign(region=lambda frame: frame.worker % 3, age=lambda frame: frame.worker * 0.1)
    frame = frame.assign(firm=frame.firm + 100 * frame.region, age=frame.age + frame.firm)
    model = lf.LinearRegression().fit(lf.read(frame, formula="y ~ x + age | worker + firm + region"))
    design = np.c_[frame.x, indicators(frame, "worker", "firm").toarray()]
    coef, _, rank, _ = np.linalg.lstsq(design, frame.y)
    error = np.sqrt(
        np.sum((frame.y - design @ coef) ** 2) / (len(frame) - rank) * np.linalg.pinv(design.T @ design)[0, 0]
    )
    table = model.summary()
    assert table.attrs["rank"] == rank
    assert_allclose(table[["coef", "std_err"]], [[coef[0], error], [0, np.nan]], atol=1e-9)
    levels, aliased = model.notes_
    assert "'worker' and 'firm' form 3 disconnected groups" in levels and "'firm' is nested in 'region'" in levels
    assert f"{(frame.worker.value_counts() == 1).sum()} level" in levels and aliased.endswith(": 'age'.")


@pytest.mark.filterwarnings("ignore:.*training")
def test_a_new_worker_gets_the_effect_of_the_firm_that_nests_it():
    frame = panel().assign(firm=lambda frame: frame.worker % 7)
    frame["y"] += frame.firm
    model = lf.LinearRegression().fit(lf.read(frame, formula="y ~ 1 | worker + firm"))
    assert_allclose(model.predict(pd.DataFrame({"worker": -1, "firm": range(7)})), frame.groupby("firm").y.mean())
    assert_allclose(model.predict(pd.DataFrame({"worker": [-1], "firm": [-1]})), frame.y.mean())
    assert model.summary().empty


def test_a_column_of_which_the_levels_leave_a_billionth_keeps_its_slope():
    frame = panel()
    expected = lf.LinearRegression().fit(lf.read(frame, formula="y ~ x | worker + firm")).summary()
    frame["x"] += 1e7 * (frame.worker + frame.firm)
    found = lf.LinearRegression().fit(lf.read(frame, formula="y ~ x | worker + firm")).summary()
    assert_allclose(found[["coef", "std_err"]], expected[["coef", "std_err"]], rtol=1e-4)


def test_levels_without_events_leave_the_other_terms_as_the_other_rows_give_them():
    frame = panel(3000, 600, 150)
    model, rest = lf.LogisticRegression(C=np.inf).fit(lf.read(frame, formula="chosen ~ x | worker + firm")), frame
    for name in ["worker", "firm"] * 5:
        rest = rest[rest.groupby(name).chosen.transform("nunique") == 2]
    expected = lf.LogisticRegression(C=np.inf).fit(lf.read(rest, formula="chosen ~ x | worker + firm"))
    assert_allclose(model.summary(), expected.summary(), rtol=1e-5)
    assert model.summary().attrs["rows"] == len(rest)
    others = frame.drop(rest.index)
    assert_allclose(model.predict_proba(others)[:, 1], others.chosen, atol=1e-6)
    assert "with no events" in model.notes_[-1]


def test_a_term_that_separates_some_rows_is_named_and_one_that_separates_all_fails():
    frame = panel().assign(closed=lambda frame: (frame.visits == 0) & (frame.index % 9 == 0))
    model = lf.GLM("poisson").fit(lf.read(frame.astype({"closed": int}), formula="visits ~ x + closed | firm + year"))
    expected = lf.GLM("poisson").fit(lf.read(frame[~frame.closed], formula="visits ~ x | firm + year"))
    assert_allclose(model.summary().loc[["x"]], expected.summary(), rtol=1e-6)
    assert np.isnan(model.summary().std_err["closed"]) and "perfectly by 'closed'" in model.notes_[0]
    with pytest.warns(ConvergenceWarning, match="Perfect separation by 'x'"):
        lf.LogisticRegression(C=np.inf).fit(lf.read(frame.assign(up=frame.x > 0), formula="up ~ x | firm + year"))


@pytest.mark.parametrize("target", ["y", "visits"])
@pytest.mark.parametrize("budget", [30_000, 1000], ids=["compacted", "by passes"])
def test_memory_changes_only_the_passes(monkeypatch, target, budget):
    rows = lf.read(panel(), formula=f"{target} ~ x + z | worker + firm", cluster="firm")
    expected = MODELS[target]().fit(rows)
    monkeypatch.setattr(absorption, "TABLE_SHARE", 0)
    monkeypatch.setattr(absorption.engine, "summary_budget", lambda: budget)
    found = MODELS[target]().fit(rows)
    assert (found.passes_ > expected.passes_) == (budget == 1000)
    assert_allclose(found.coef_, expected.coef_, atol=1e-6)
    assert_allclose(found.summary().std_err, expected.summary().std_err, rtol=1e-6)


def test_a_cluster_gives_the_same_fit_from_several_files(tmp_path, request):
    frame, options = panel(), {"formula": "visits ~ x | worker + firm:year", "cluster": "worker"}
    expected = lf.GLM("poisson").fit(lf.read(frame, **options))
    for part in range(3):
        frame[part::3].to_parquet(tmp_path / f"{part}.parquet", index=False)
    request.getfixturevalue("client")
    found = lf.GLM("poisson").fit(lf.read(tmp_path, **options))
    assert_allclose(found.coef_, expected.coef_, atol=1e-6)
    assert_allclose(found.summary(), expected.summary(), rtol=1e-6)


def test_folds_and_penalties_match_the_whole_hessian():
    frame = panel(2000, 100, 20)
    options = {"classes": True, "levels": frame[["firm", "worker"]], "weight": frame.w.to_numpy(float)}
    plain = rows_of(frame[["x"]], frame.chosen, 700, Split(cv=3, test_size=0.2), **options)
    terms = (plain.design.terms[0], *(term.changed(is_absorbed=True) for term in plain.design.categorical))
    fixed = type(plain)(**vars(plain) | {"design": type(plain.design)(terms, classes=plain.design.classes)})
    expected, found = (train(rows, Recipe("logistic", Penalty((0.1, 1e-3, 1e-5)))) for rows in (plain, fixed))
    assert_allclose(found.solution.coef, expected.solution.coef, atol=1e-5)
    assert_allclose(found.path.fold_losses, expected.path.fold_losses, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*training")
@pytest.mark.parametrize("options", [{}, {"max_levels": 30}])
def test_a_saved_model_and_its_sql_predict_with_the_fixed_effects(tmp_path, options):
    data, new = panel(600), panel(200, 500, 70, seed=1)
    model = lf.LinearRegression().fit(lf.read(data, formula="y ~ x | worker + firm:year", **options))
    model.save(tmp_path / "model")
    loaded = lf.load(tmp_path / "model")
    loaded.export(tmp_path / "model.sql")
    exported = duckdb.connect().register("data", new).execute((tmp_path / "model.sql").read_text()).df()
    assert_allclose(exported.iloc[:, 0], model.predict(new))
    assert_allclose(np.ravel(loaded.predict(new)), model.predict(new))
    assert list(loaded.summary().index) == list(model.summary().index) == ["x"]


@pytest.mark.parametrize(
    "formula", ["y ~ x | a | b", "y | a ~ x", "y ~ x | s(firm)", "y ~ x | .", "y ~ x |", "y ~ x | firm^year"]
)
def test_a_misplaced_bar_is_refused(formula):
    with pytest.raises(lf.InputError, match=r"fixed effect"):
        lf.LinearRegression().fit(lf.read(panel(100), formula=formula))


def test_a_base_level_in_the_commands_spelling_is_refused():
    with pytest.raises(lf.InputError, match="takes a level for each column"):
        lf.LinearRegression().fit(lf.read(panel(100), formula="y ~ g", base="g=b"))
