"""Formulas give statsmodels' coefficients and errors, and their models take raw rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import linfold as lf

RANDOM, N = np.random.default_rng(0), 900
ROWS = pd.DataFrame(
    {
        "a": RANDOM.normal(size=N),
        "b": RANDOM.uniform(1, 5, N),
        "k": RANDOM.integers(8, 12, N),
        "g": RANDOM.choice(list("pqr"), N),
        "h": RANDOM.choice(["no", "yes"], N),
        "t": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 900 * 24, N), "h"),
        "w": RANDOM.integers(1, 4, N),
    }
)
ROWS["y"] = RANDOM.poisson(np.exp(0.3 * ROWS.a + 0.2 * ROWS.b + 0.3 * (ROWS.g == "q") * ROWS.a))
BANDS = "C(np.digitize(b, [2, 3.5]))"
FORMULAS = [
    ("y ~ a + log(b) + g", "y ~ a + np.log(b) + g"),
    ("y ~ g * h + a", "y ~ g * h + a"),
    ("y ~ g * a * h", "y ~ g * a * h"),
    ("y ~ g + g:a", "y ~ g + g:a"),
    ("y ~ g / h", "y ~ g / h"),
    ("y ~ (a + b + g)^2 - a:g", "y ~ (a + b + g)**2 - a:g"),
    ("y ~ 0 + g + a", "y ~ 0 + g + a"),
    ("y ~ C(k) + poly(a, 3)", "y ~ C(k) + a + I(a**2) + I(a**3)"),
    ("y ~ g * cut(b, [2, 3.5])", f"y ~ g * {BANDS}"),
    (
        "min(y, 3) ~ I(a / b) + I(b > 3) + sqrt(b) + abs(a)",
        "np.minimum(y, 3) ~ I(a / b) + I(b > 3) + np.sqrt(b) + abs(a)",
    ),
    ("y ~ I(-a^2 + 2^(b - 1)) + max(a, 0) + I(g == 'q')", "y ~ I(-a**2 + 2**(b - 1)) + np.maximum(a, 0) + I(g == 'q')"),
    (
        "y ~ year(t) + C(weekday(t)) + hour(t) + month(t)",
        "y ~ t.dt.year + C(t.dt.day_of_week) + t.dt.hour + t.dt.month",
    ),
    ("y ~ . - t - w - k + a:b", "y ~ a * b + g + h"),
]


def as_source(frame, form, tmp_path):
    if form != "frame":
        getattr(frame, f"to_{form}")(tmp_path / "data", index=False)
    return frame if form == "frame" else tmp_path / "data"


def assert_same_table(model, reference):
    """Names and orders differ, so both tables are sorted by coefficient."""
    ours = model.summary()[["coef", "std_err"]].sort_values("coef").to_numpy()
    theirs = np.column_stack([reference.params, reference.bse])
    assert ours == pytest.approx(theirs[theirs[:, 0].argsort()], rel=2e-5, abs=1e-7)


@pytest.mark.parametrize(("formula", "patsy"), FORMULAS, ids=[formula for formula, _ in FORMULAS])
@pytest.mark.parametrize(("family", "form"), [("gaussian", "csv"), ("poisson", "parquet"), ("weighted", "frame")])
def test_formulas_agree_with_statsmodels(tmp_path, formula, patsy, family, form):
    data, weight = as_source(ROWS, form, tmp_path), "w" if family == "weighted" else None
    rows = lf.read(data, formula=formula.replace(" - w", "") if weight else formula, weight=weight)
    if family == "poisson":
        model, reference = (
            lf.GLM("poisson").fit(rows),
            smf.glm(patsy, ROWS, family=sm.families.Poisson()).fit(tol=1e-12),
        )
    else:
        model, reference = lf.LinearRegression().fit(rows), smf.wls(patsy, ROWS, weights=ROWS.w if weight else 1).fit()
    assert_same_table(model, reference)
    model.save(tmp_path / "model")
    raw = ROWS.drop(columns=["y", "w"])
    assert lf.load(tmp_path / "model").predict(raw) == pytest.approx(reference.fittedvalues, rel=1e-5, abs=1e-9)
    assert model.predict(raw) == pytest.approx(reference.fittedvalues, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("terms", ["g:h", "g:h + h:C(k)", "a + a:g:h", "(a + b):(g + h)", "0 + g:h", "1"])
def test_terms_without_their_margins_are_coded_as_in_statsmodels(terms):
    model, reference = lf.LinearRegression().fit(lf.read(ROWS, formula=f"y ~ {terms}")), smf.ols(f"y ~ {terms}", ROWS)
    assert_same_table(model, reference.fit())


def test_the_null_model_is_the_mean_rate(tmp_path):
    lf.GLM("poisson").fit(lf.read(ROWS, formula="y ~ 1", exposure="b")).save(tmp_path / "model")
    assert lf.load(tmp_path / "model").predict(ROWS) == pytest.approx(ROWS.b * ROWS.y.sum() / ROWS.b.sum())
    with pytest.raises(lf.InputError, match="needs a term"):
        lf.LinearDiscriminantAnalysis().fit(lf.read(ROWS, formula="g ~ 1"))


def test_an_offset_and_a_condition_as_the_target():
    model = lf.GLM("poisson").fit(lf.read(ROWS, formula="y ~ a + offset(log(b))"))
    reference = smf.glm("y ~ a", ROWS, family=sm.families.Poisson(), offset=np.log(ROWS.b)).fit()
    assert_same_table(model, reference)
    assert model.predict(ROWS) == pytest.approx(reference.fittedvalues, rel=1e-5)
    for left in ("I(y > 1)", "I(h == 'yes')"):
        model = lf.LogisticRegression(penalty=None).fit(lf.read(ROWS, formula=f"{left} ~ a * g"))
        assert_same_table(model, smf.logit(f"I(1 * {left}) ~ a * g", ROWS).fit(disp=0))
        assert model.classes_.tolist() == [False, True]


def test_a_base_level_is_chosen_or_first_in_the_columns_own_order(tmp_path):
    reference = smf.ols("y ~ C(g, Treatment('r')) * a", ROWS).fit()
    assert_same_table(lf.LinearRegression().fit(lf.read(ROWS, formula="y ~ g * a", base={"g": "r"})), reference)
    ordered = ROWS.assign(g=pd.Categorical(ROWS.g, list("rpq")))
    for form in ("frame", "parquet"):
        model = lf.LinearRegression().fit(lf.read(as_source(ordered, form, tmp_path), formula="y ~ g * a"))
        assert_same_table(model, reference)
    with pytest.raises(lf.InputError, match="no level 'z'"):
        lf.LinearRegression().fit(lf.read(ROWS, formula="y ~ g", base={"g": "z"}))


def test_an_unseen_level_gets_the_mean_effect_in_its_interactions_too():
    model, row = lf.LinearRegression().fit(lf.read(ROWS, formula="y ~ g * a + g * h")), ROWS[:1].assign(h="yes")
    by_level = [model.predict(row.assign(g=level))[0] for level in "pqr"]
    with pytest.warns(UserWarning, match="unseen"):
        assert model.predict(row.assign(g="new")) == pytest.approx(ROWS.g.value_counts(True).sort_index() @ by_level)


def test_an_unseen_level_gets_the_same_effect_from_weights_as_from_repeated_rows():
    rows, new = ROWS.assign(w=ROWS.w + 5 * (ROWS.g == "q")), ROWS[:9].assign(g="new")
    weighted = lf.LinearRegression().fit(lf.read(rows, formula="y ~ g * a", weight="w"))
    repeated = lf.LinearRegression().fit(lf.read(rows.loc[rows.index.repeat(rows.w)], formula="y ~ g * a"))
    with pytest.warns(UserWarning, match="unseen"):
        assert weighted.predict(new) == pytest.approx(repeated.predict(new))


def test_missing_values_get_one_indicator_for_each_column():
    frame = ROWS.assign(b=ROWS.b.mask(ROWS.k == 8))
    model = lf.LinearRegression().fit(lf.read(frame, formula="y ~ a + b + log(b)"))
    filled = frame.assign(b=frame.b.fillna(frame.b.mean()), c=np.log(frame.b).fillna(np.log(frame.b).mean()))
    reference = smf.ols("y ~ a + b + c + I(k == 8)", filled).fit()
    assert_same_table(model, reference)
    assert model.predict(frame) == pytest.approx(reference.fittedvalues)
    dropped = lf.LinearRegression().fit(lf.read(frame, formula="y ~ g * log(b)", missing="drop"))
    assert_same_table(dropped, smf.ols("y ~ g * np.log(b)", frame).fit())


def test_odd_names_and_many_classes():
    frame = ROWS.rename(columns={"a": "a (m)", "b": "b.1", "k": "class"})
    model = lf.LinearDiscriminantAnalysis().fit(lf.read(frame, formula="g ~ exp(`a (m)`) * h + log(b.1) + I(class^2)"))
    yes, grown = ROWS.h == "yes", np.exp(ROWS.a)
    design = np.column_stack([grown, yes, grown * yes, np.log(ROWS.b), ROWS.k**2])
    assert model.predict_proba(frame) == pytest.approx(
        LinearDiscriminantAnalysis().fit(design, ROWS.g).predict_proba(design)
    )


def test_batches_with_new_levels_give_one_fit():
    formula, model = "y ~ g * log(b) + C(k)", lf.LinearRegression()
    for batch in (ROWS[ROWS.g != "r"], ROWS[ROWS.g == "r"].assign()):
        model.partial_fit(lf.read(pd.concat([batch, ROWS[ROWS.g == "p"][:5]]), formula=formula))
    whole = pd.concat([ROWS, *[ROWS[ROWS.g == "p"][:5]] * 2])
    assert model.predict(ROWS) == pytest.approx(
        lf.LinearRegression().fit(lf.read(whole, formula=formula)).predict(ROWS)
    )


def test_an_undefined_value_is_refused_with_its_row(tmp_path):
    frame = ROWS.assign(b=ROWS.b.mask(ROWS.index == 700, -2))
    with pytest.raises(lf.InputError, match=r"data, row 701: log\(b\) has no finite value for '-2'"):
        lf.LinearRegression().fit(lf.read(as_source(frame, "csv", tmp_path), formula="y ~ sqrt(log(b))"))
    with pytest.raises(lf.InputError, match="row 701"):
        lf.LinearRegression().fit(lf.read(ROWS, formula="y ~ log(b)")).predict(frame)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a b", ">>>a b<<<"),
        ("y ~ a + log(b", r">>>log\(b"),
        ("y ~ a + lgo(b)", r">>>lgo\(b\)<<<.*Did you mean log"),
        ("y ~ a + log(b,,)", ">>>"),
        ("y ~ aa", "no column 'aa'"),
        ("y ~ . - aa", "no column 'aa'"),
        ("y ~ . - (t + aa) + log(b)", "no column 'aa'"),
        ("y ~ a + s(a, increasing=True)", "need not be monotone"),
        ("y ~ s(a, increasing=True) + s(a, b)", "need not be monotone"),
        ("y ~ log(g)", "holds text"),
        ("y ~ month(a)", "dates or times"),
        ("y ~ cut(a, [2, 1])", "rising numbers"),
        ("y ~ log(s(a))", "stand as a term"),
        ("y ~ a + y", "both the target and a feature"),
        ("y ~ 2:a", "constant"),
        ("a + b", "with a ~"),
        ("y ~ I(open('ran', 'w'))", "calls open"),
        ("y ~ {__import__('os').mkdir('ran')}", "not a column|calls|syntax"),
        ("y ~ I(a.__class__)", "no column"),
        ("y ~ " + "*".join(f"x{index}" for index in range(30)), "the limit"),
        ("y ~ I(" + "-" * 5000 + "a)", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_formula_is_refused_and_never_run(tmp_path, monkeypatch, formula, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lf.InputError, match=message):
        lf.LinearRegression().fit(lf.read(ROWS, formula=formula))
    assert not list(tmp_path.iterdir())


def test_the_motor_example_is_the_published_glm(shared):
    path = shared / "real" / "freMTPL2freq.csv.gz"
    job = lf.Job.from_file(Path(__file__).parents[2] / "examples" / "motor.toml", data=str(path))
    raw = pd.read_csv(path)[::8]
    fitted = lf.GLM(job.family).fit(lf.read(raw, formula=job.formula, base=job.base))
    reference = smf.poisson(
        "np.minimum(ClaimNb, 4) ~ C(np.digitize(DrivAge, [21, 26, 31, 41, 51, 71]))"
        " + VehBrand * C(np.digitize(VehAge, [1, 11])) + C(np.minimum(VehPower, 9)) + np.minimum(BonusMalus, 150)"
        " + np.log(Density) + Area + VehGas + Region",
        raw,
        exposure=raw.Exposure.clip(upper=1),
    ).fit(disp=False)
    assert fitted.predict(raw) == pytest.approx(reference.predict(), rel=1e-5)
