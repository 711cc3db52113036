"""What a report, `train` and `show` say of a model's terms, against its predictions and outside answers."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.metrics import auc

import linfold
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.inference.ridge import ridge_variances
from linfold.core.inference.smooth_terms import Posterior
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Regression
from linfold.core.selection.breakdown import Column
from linfold.core.selection.scoring import score
from linfold.datasets.prepare import labelled_rows
from linfold.flows.report import runs
from linfold.flows.report.effects import Effects, merged
from linfold.flows.show import show
from tests.flows.test_report import cards_in, cells, shares

TOWNS = ["<b>a</b>", "b", "c"]


@pytest.fixture(scope="module")
def claims():
    rng, size = np.random.default_rng(0), 3000
    frame = pd.DataFrame({"age": rng.integers(18, 80, size), "size": rng.lognormal(size=size)})
    frame = frame.assign(
        town=rng.choice(TOWNS, size), fuel=rng.choice(["d", "p"], size), years=rng.uniform(0.2, 2, size)
    )
    signal = ((frame.age - 50) / 30) ** 2 + np.log(frame["size"]) * (0.2 + 0.4 * (frame.town == "b"))
    rates = np.exp(signal - 0.4 * (frame.fuel == "p")) * rng.gamma(2, 0.5, size)
    return frame.assign(n=rng.poisson(rates * frame.years), w=rng.integers(0, 3, size))


def effects_of(model, frame):
    """By title, with the breakdown of these rows."""
    rows = labelled_rows(linfold.read(frame, target="n").table, model).rows
    breakdown = score(rows, [model.predictor])[1].breakdowns[model.predictor]["test"]
    effects = Effects(model.encoder, model.predictor, None, breakdown)
    return {effect.title: effect for effect in (*effects.of_columns(), *effects.of_interactions()[0])}, breakdown


@pytest.mark.parametrize(
    ("terms", "titles"),
    [
        ("poly(age, 3) + size + town", {"age": "age", "town": "town"}),
        ("s(age, increasing=True) + s(size) + s(town)", {"s(age)": "age", "s(size)": "size", "s(town)": "town"}),
        ("s(size, town) + s(age, size)", {"s(age)": "age", "s(size)": "size", "s(town)": "town"}),
    ],
)
def test_an_effect_is_the_partial_dependence_of_the_predictions(claims, terms, titles):
    model = linfold.GLM("poisson").fit(linfold.read(claims, formula=f"n ~ {terms}"))
    effects, _ = effects_of(model.model_, claims)
    for title, column in titles.items():
        [margin], [values] = effects[title].margins, effects[title].values
        places = np.linspace(0, len(values) - 1, 3).astype(int)
        settings = [(margin.labels or margin.values)[place] for place in places]
        means = [np.log(model.predict(claims.assign(**{column: value}))).mean() for value in settings]
        assert np.diff(values[places]) == pytest.approx(np.diff(means), abs=1e-9)


def test_a_heat_map_is_what_the_two_columns_do_only_together(claims):
    model = linfold.GLM("poisson").fit(linfold.read(claims, formula="n ~ s(size, town) + town * fuel + age:fuel"))
    effects, _ = effects_of(model.model_, claims)
    for title in ("s(size, town)", "town:fuel"):
        across, up = effects[title].margins
        grid = pd.MultiIndex.from_product([m.labels or m.values for m in (across, up)], names=[across.name, up.name])
        rows = grid.to_frame(index=False).assign(**claims.iloc[0].drop([*grid.names]).to_dict() | {"age": 0})
        both = [effects[title].values[0], np.log(model.predict(rows))]
        drawn, predicted = np.diff(np.diff(np.reshape(both, (2, len(across.values), -1)), axis=1), axis=2)
        assert np.abs(predicted).max() > 0.01 and drawn == pytest.approx(predicted, abs=1e-9)


def test_totals_by_column_are_those_of_the_rows(claims):
    frame = claims.assign(age=claims.age.mask(claims.index % 7 == 0))
    model = linfold.GLM("poisson").fit(linfold.read(frame, target="n", exposure="years", weight="w"))
    _, breakdown = effects_of(model.model_, frame)
    frame = frame.assign(expected=model.predict(frame), rows=1 / frame.w).query("w > 0")
    totals = frame[["rows", "years", "n", "expected"]].mul(frame.w, axis=0)
    for column in (Column("town", True), Column("age", False)):
        found = breakdown.by_column[column]
        assert found[found[:, 0] > 0][:, [0, 1, 3, 4]] == pytest.approx(totals.groupby(frame[column.name]).sum().values)


def test_partitions_change_no_breakdown_of_a_sample(monkeypatch):
    monkeypatch.setattr("linfold.core.selection.scoring.BREAKDOWN_ROWS", 500)
    x, design = np.random.default_rng(0).normal(size=(2000, 2)), DesignInfo(number_terms("ab"))
    predictor = Predictor(design, np.ones((2, 1)), np.zeros(1), Regression(), np.ones(2, bool), x.mean(0), x.var(0))
    whole, cut = (
        score(Rows.of(Block(x, target=x[:, :1] ** 2), design, partition_rows=size), [predictor])[1].breakdowns[
            predictor
        ]
        for size in (2000, 170)
    )
    assert 400 < whole["train"].rows == cut["train"].rows < 600
    assert cut["train"].by_column["a", False] == pytest.approx(whole["train"].by_column["a", False])


def test_no_group_is_small_enough_to_show_a_row():
    rows = np.array([1, 200, 1, 1, 2, 3, 1, 50, 2.0])
    for groups in (None, 4):
        found = merged(np.c_[rows, rows], groups)
        assert found[:, 0].min() >= 5 and found[:, 0].sum() == rows.sum()
    assert not len(merged(np.ones((4, 2))))


def test_a_smooths_interval_holds_the_truth_and_it_has_one_row_in_the_summary():
    class Kept(linfold.LinearRegression):
        def _describe(self, data, fit):
            self.posterior = Posterior.of(fit)

    covered = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({"x": rng.uniform(-3, 3, 1000), "z": rng.normal(size=1000) + 5})
        frame["y"] = np.sin(frame.x) + frame.z + rng.normal(size=1000)
        model = Kept().fit(linfold.read(frame, formula="y ~ s(x) + z"))
        effects = Effects(model.model_.encoder, model.model_.predictor, model.posterior.variances, None).of_columns()
        [curve] = (effect for effect in effects if effect.title == "s(x)")
        truth = np.sin(curve.margins[0].values) - np.sin(frame.x).mean()
        covered.append(np.mean(np.abs(curve.values - truth) < curve.half_widths))
    assert np.mean(covered) > 0.93 and curve.half_widths.max() < 0.45
    table, outside = model.summary(), smf.ols("y ~ np.sin(x) + z", frame).fit()
    assert list(table.index) == ["intercept", "z", "s(x)"] and 5 < table.edf["s(x)"] < 30
    assert table.std_err["z"] == pytest.approx(outside.bse["z"], rel=0.03)


def test_quasipoisson_scales_a_smooth_fits_errors_by_pearsons_statistic(claims):
    rows = linfold.read(claims, formula="n ~ s(age) + fuel", exposure="years")
    plain, quasi = (linfold.GLM(family).fit(rows) for family in ("poisson", "quasipoisson"))
    mean, table, before = quasi.predict(claims), quasi.summary(), plain.summary()
    dispersion = np.sum((claims.n - mean) ** 2 / mean) / (len(claims) - 2 - table.edf["s(age)"])
    assert quasi.coef_ == pytest.approx(plain.coef_) and table.attrs["dispersion"] == pytest.approx(dispersion)
    assert (table.std_err / before.std_err)["fuel=p"] ** 2 == pytest.approx(dispersion / before.attrs["dispersion"])


def test_under_a_weak_ridge_a_smooth_fits_levels_are_measured_against_their_base(claims):
    rows = linfold.read(claims.assign(n=claims.n > 1), formula="n ~ s(age) + fuel")
    ridged, plain = (linfold.LogisticRegression(C=C).fit(rows).summary() for C in (1, np.inf))
    assert ridged.loc["fuel=p", :"ci_high"].to_numpy() == pytest.approx(plain.loc["fuel=p", :"ci_high"], 5e-3, 1e-6)
    assert ridged.coef["fuel=d"] == 0 and np.isnan(ridged.std_err["fuel=d"])


def test_a_weak_ridges_effects_have_the_intervals_of_statsmodels(claims):
    class Kept(linfold.LogisticRegression):
        def _describe(self, data, fit):
            self.variances = ridge_variances(fit, score(data.rows, [fit.predictor])[1].training_sample)

    frame = claims.assign(n=(claims.n > 1).astype(int), w=1 + np.arange(len(claims)) % 3)
    model = Kept(C=100).fit(linfold.read(frame, formula="n ~ age + fuel", weight="w"))
    outside = smf.glm("n ~ age + fuel", frame, family=sm.families.Binomial(), freq_weights=frame.w).fit()
    effects = Effects(model.model_.encoder, model.model_.predictor, model.variances, None).of_columns()
    age, fuel = sorted(effects, key=lambda effect: effect.title)
    at = fuel.margins[0].labels.index("p")
    assert fuel.half_widths[0, at] == pytest.approx(1.96 * outside.bse["fuel[T.p]"], rel=1e-3)
    assert age.half_widths / age.values == pytest.approx(
        np.sign(age.values) * 1.96 / abs(outside.tvalues.age), rel=1e-3
    )


def test_a_report_stays_small_with_very_many_levels_and_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(6000, 60))).add_prefix("x")
    frame = frame.assign(g=(np.arange(6000) % 2000).astype(str), y=rng.normal(size=6000))
    page = runs.of_model(linfold.Ridge().fit(frame.drop(columns="y"), frame.y).model_, {}).html()
    assert len(page) < 100_000 and "18 of 61 columns" in page and "24 of 2,000 levels" in page


@pytest.fixture(scope="module")
def trained(claims, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    claims.to_parquet(folder / "rows.parquet")
    options = ["--formula", "n ~ poly(age, 2) + log(size) * town + fuel", "--exposure", "years", "--base", "town=b"]
    files = ["--save", folder / "model", "--report", folder / "report.html"]
    done = command("train", folder / "rows.parquet", *options, "--test-size", 0, *files)
    formula = "n ~ age + I(age**2) + np.log(size) * C(town, Treatment('b')) + fuel"
    return folder, done, smf.glm(formula, claims, family=sm.families.Poisson(), exposure=claims.years).fit()


def test_train_prints_the_model(trained):
    folder, done, outside = trained
    [printed] = re.findall(r"^fuel=p (.*)", done.stdout, re.MULTILINE)
    coef, error, _, ratio = map(float, printed.split())
    wanted = outside.params["fuel[T.p]"], outside.bse["fuel[T.p]"]
    assert (coef, error, np.log(ratio)) == pytest.approx((*wanted, coef), rel=1e-4)
    assert all(text in done.stdout for text in ("town=b, fuel=d", str(folder / "report.html")))
    assert f"dispersion {outside.pearson_chi2 / outside.df_resid:.4g}" in done.stdout
    assert "--family quasipoisson" in done.stderr


def test_a_poisson_report_leads_with_deviance_and_gini(trained, claims):
    folder, _, outside = trained
    ranked = claims.assign(rate=outside.mu / claims.years).sort_values("rate")[["years", "n"]]
    gini = 1 - 2 * auc(*np.r_[[[0, 0]], ranked.cumsum() / ranked.sum()].T)
    page, cards = (folder / "report.html").read_text(), cards_in(folder / "report.html")
    headlines = re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page)[:2]
    assert headlines == [("train poisson deviance", f"{outside.deviance / 3000:.3f}"), ("train gini", f"{gini:.4f}")]
    assert show(str(folder / "model")).metrics["train_gini"] == pytest.approx(gini, abs=1e-6)
    assert 1 + 2 * np.trapezoid(*shares(cards["Lorenz curve"].find(".//path[@class='line']")).T[::-1]) == pytest.approx(
        gini, abs=3e-3
    )
    assert "Actual against predicted" not in cards and "<b>" not in page

    figures = {one.findtext(".//strong/span"): one for one in cards["Effects"].iter("figure")}
    assert figures.keys() == {"age", "log(size)", "town", "fuel"}
    (base, level), (low, high) = (
        shares(figures["fuel"].find(f".//path[@class='{k}']"))[:, 1] for k in ("points", "interval")
    )
    interval = (np.array([low, high]) - base) / (level - base) * outside.params["fuel[T.p]"]
    assert interval == pytest.approx(outside.conf_int().loc["fuel[T.p]"].to_numpy(), abs=2e-3)


def test_a_polynomials_interval_is_that_of_its_covariance(trained):
    folder, _, outside = trained
    model, names = linfold.load(folder / "model").model, ["age", "I(age ** 2)"]
    [curve] = (
        e
        for e in Effects(model.encoder, model.predictor, runs._variances(model), None).of_columns()
        if e.title == "age"
    )
    powers = curve.margins[0].values[:, None] ** [1, 2]
    powers -= curve.margins[0].weights @ powers
    variances = np.sum(powers @ outside.cov_params().loc[names, names].to_numpy() * powers, axis=1)
    assert curve.half_widths[0] == pytest.approx(1.959964 * np.sqrt(variances), rel=1e-4)


def test_show_takes_a_file_a_run_or_a_uri(trained, command, tmp_path):
    folder, done, outside = trained
    run_id, uri = (re.search(rf"^{fact} +(\S+)", done.stdout, re.MULTILINE)[1] for fact in ("run", "model URI"))
    for source in (str(folder / "model"), run_id, run_id[:8], uri):
        shown = show(source, str(tmp_path / "copy.html"))
        assert (tmp_path / "copy.html").read_text() == (folder / "report.html").read_text()
        assert (shown.run_id, shown.base_levels) == (run_id, {"town": "b", "fuel": "d"})
        assert shown.coefficients["age"] == pytest.approx(outside.params["age"], rel=1e-5)
        assert shown.metrics["train_deviance"] == pytest.approx(outside.deviance / 3000)
        (tmp_path / "copy.html").unlink()
    assert "Lorenz" in Path(show(run_id).report).read_text()
    assert all(text in command("show", folder / "model").stdout for text in (f"town={TOWNS[0]}", "glm poisson", "gini"))
    for source, report, words in (("0" * 12, None, "has no run"), (str(folder / "model"),) * 2 + ("would overwrite",)):
        with pytest.raises(linfold.InputError, match=words):
            show(source, report)


def test_show_draws_a_model_that_has_no_run(claims, tmp_path):
    rows = linfold.read(claims.assign(n=claims.n > 1), formula="n ~ s(age) + fuel")
    linfold.LogisticRegression().fit(rows).save(tmp_path / "model")
    shown = show(str(tmp_path / "model"), str(tmp_path / "report.html"))
    assert (shown.threshold, shown.positive, shown.run_id) == (0.5, "True", None) and "model alone" in shown.notes[0]
    assert list(shown.main_coefficients) == ["(intercept)", "fuel=d", "fuel=p"]
    assert cells(cards_in(tmp_path / "report.html")["Smooth terms"])[0][::2] == [
        "s(age)",
        f"{shown.smooth_terms['s(age)']:.1f}",
    ]


@pytest.mark.parametrize("multiclass", ["native", "ovr"])
def test_many_classes_get_a_curve_each_and_one_row_for_a_smooth(train, artifact, claims, tmp_path, multiclass):
    claims.assign(n=claims.n.clip(upper=2))[:1000].to_parquet(tmp_path / "rows.parquet")
    result = train(tmp_path / "rows.parquet", formula="n ~ s(age) + fuel", model="logistic", multiclass=multiclass)
    assert list(pd.read_csv(artifact(result.run_id, "coefficients.csv")).term) == [
        "intercept",
        "fuel=d",
        "fuel=p",
        "s(age)",
    ]
    marks = [mark.get("class") for mark in cards_in(Path(result.report))["Effects"].iter("path")]
    assert (marks.count("line"), marks.count("band")) == (3, 3 * (multiclass == "ovr"))


def test_fixed_effects_are_drawn_but_not_listed(claims, tmp_path):
    model = linfold.GLM("poisson").fit(linfold.read(claims, formula="n ~ age + fuel | town"))
    model.save(tmp_path / "model")
    shown = show(str(tmp_path / "model"), str(tmp_path / "report.html"))
    cards, outside = cards_in(tmp_path / "report.html"), smf.poisson("n ~ age + fuel + town", claims).fit(disp=0)
    assert list(shown.main_coefficients) == ["age", "fuel=p"] and shown.base_levels == {"fuel": "d"}
    assert shown.main_coefficients["age"]["std error"] == pytest.approx(outside.bse["age"], rel=1e-4)
    assert {row[0] for row in cells(cards["Coefficients"])} == {"age", "fuel=d", "fuel=p"}
    intervals = {
        one.findtext(".//strong/span"): one.find(".//path[@class='interval']")
        for one in cards["Effects"].iter("figure")
    }
    assert intervals["town"] is None and intervals["fuel"] is not None
