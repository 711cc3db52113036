"""Evaluation without labels and by group, against figures worked out with pandas and scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import linfold
from linfold.cli import display
from linfold.core.selection.stability import Monitor
from linfold.datasets.io.table import frame_table
from linfold.datasets.segments import segment_sizes


def psi(before, after, weights=(None, None)):
    if before.dtype == float:
        ordered = np.sort(before.dropna())
        tenths = np.arange(1, 10) * len(ordered) // 10
        edges = [-np.inf, *(ordered[tenths - 1] + ordered[tenths]) / 2, np.inf]
        before, after = (pd.cut(cells, edges, labels=False).fillna(-1) for cells in (before, after))
    totals = [
        pd.Series(w, cells.index).fillna(1).groupby(cells).sum()
        for cells, w in zip((before, after), weights, strict=True)
    ]
    old, new = (
        (pd.concat(totals, axis=1).fillna(0) / [total.sum() for total in totals]).clip(lower=1e-4).to_numpy(float).T
    )
    return pytest.approx((new - old) @ np.log(new / old))


@pytest.fixture(scope="module")
def trained(home, make_loans, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("monitoring"), make_loans()
    before.loc[:99, "income"], before["w"] = np.nan, np.where(before["city"] == "Paris", 3.0, 1.0)
    before.to_parquet(folder / "before.parquet")
    options = {"target": "default", "drop": "w", "alpha": 0, "refit": True, "save": folder / "m.npz"}
    linfold.train(linfold.Job(data=folder / "before.parquet", **options))
    after = make_loans(600, 1)
    after["debt"] += 0.5
    after.loc[:199, "income"], after.loc[500:, "city"] = np.nan, "Lima"
    after.loc[300:349, "debt"], after["month"] = np.nan, np.arange(600) % 3 + 9
    return before, after, folder / "m.npz"


@pytest.fixture
def evaluate(tmp_path, experiment):
    def run(model, frame, **options):
        frame.to_csv(tmp_path / "new.csv", index=False)
        return linfold.evaluate(model, linfold.Job(data=tmp_path / "new.csv", experiment=experiment, **options))

    return run


def probabilities(path, frame):
    return pd.Series(linfold.load(path).predict_proba(frame)[:, 1], frame.index)


def log_odds(path, frame):
    return np.log((shares := probabilities(path, frame)) / (1 - shares))


@pytest.mark.filterwarnings("ignore:Column 'city' has levels unseen")
@pytest.mark.parametrize("labels", ["absent", "blank", "some", "all"])
def test_the_stability_index_is_the_same_with_any_share_of_the_labels(labels, trained, evaluate, mlflow, artifact):
    before, after, path = trained
    known = after["default"].where(after.index < {"some": 250, "all": 600}.get(labels, 0))
    result = evaluate(path, after.drop(columns="default") if labels == "absent" else after.assign(default=known))
    found = {one.feature: one.psi for one in result.drift if one.psi is not None}
    assert found == {name: psi(before[name], after[name]) for name in ("income", "debt", "city")}
    assert result.score_psi == psi(log_odds(path, before), log_odds(path, after))
    assert bool(result.metrics) == (labels in ("some", "all")) != any("only drift" in note for note in result.notes)
    assert mlflow.get_run(result.run_id).data.metrics["largest_psi"] == found["city"]
    assert pd.read_csv(artifact(result.run_id, "drift.csv"))["psi"].iloc[-1] == pytest.approx(result.score_psi)


@pytest.mark.filterwarnings("ignore:Column 'city' has levels unseen")
def test_each_group_has_the_scores_of_its_own_rows(trained, evaluate, artifact, client):
    before, after, path = trained
    after = after.assign(default=after["default"].mask(after["month"] == 11), city=after["city"].shift())
    result = evaluate(path, after, by="month,city")
    expected = after.fillna({"city": "(missing)"}).groupby(["month", "city"])
    assert [group.values["month"] for group in result.groups] == sorted((str(m) for m, _ in expected.groups), key=int)
    for group in result.groups:
        rows = after.loc[expected.groups[int(group.values["month"]), group.values["city"]]]
        assert (group.rows, group.score_psi) == (len(rows), psi(log_odds(path, before), log_odds(path, rows)))
        if group.values["month"] == "11":
            assert not group.metrics
        elif len(rows) > 1:
            truth, shares = rows["default"] == "yes", probabilities(path, rows)
            found = group.metrics["test_log_loss"], group.metrics["test_roc_auc"]
            assert found == pytest.approx((log_loss(truth, shares), roc_auc_score(truth, shares)))
    assert pd.read_csv(artifact(result.run_id, "groups.csv"))["rows"].sum() == 600
    display.evaluation(result)


def test_weights_smooths_and_interactions_have_not_drifted_from_themselves(trained, train, evaluate, tmp_path):
    before, _, _ = trained
    frame = before.assign(years=0.5, claims=(before["default"] == "yes") * 2, size=np.arange(1000) % 7)
    frame.to_parquet(tmp_path / "rows.parquet")
    formula, saved = "claims ~ s(debt, increasing=True) + city + city:size + s(income)", tmp_path / "m.npz"
    train(tmp_path / "rows.parquet", formula=formula, weight="w", exposure="years", test_size=0, save=saved)
    for rows in (frame.drop(columns=["claims", "years"]), frame.drop(columns=["claims", "w"])):
        result = evaluate(saved, rows)
        found = {one.feature: one.psi for one in result.drift if one.psi is not None}
        assert found | {"score": result.score_psi} == pytest.approx(
            dict.fromkeys(["debt", "city", "city:size", "income", "score"], 0), abs=1e-12
        )
    reweighted = frame.assign(w=1 / frame["w"])
    [city] = (one for one in evaluate(saved, reweighted).drift if one.feature == "city")
    assert city.psi == psi(frame["city"], frame["city"], (frame["w"], reweighted["w"]))


def test_an_estimator_saves_the_distributions_of_the_rows_that_it_is_given(trained, evaluate, tmp_path):
    before, after, _ = trained
    before, after = (frame.assign(y=frame["debt"] ** 2).dropna() for frame in (before, after))
    reading = linfold.read(before, formula="y ~ debt | city", weight="w")
    linfold.LinearRegression().fit(reading).save(tmp_path / "m.npz", reading)
    found = {one.feature: one.psi for one in evaluate(tmp_path / "m.npz", after).drift}
    assert found["city"] == psi(before["city"], after["city"]) and found["debt"] > 0.1

    X = before[["income", "debt"]]
    for rows in (X, X.to_numpy()):
        linfold.RidgeClassifier().fit(rows, before["default"]).save(tmp_path / "m.npz", rows)
        score, _, debt = Monitor(linfold.load(tmp_path / "m.npz").model).bins
        assert np.histogram(X["debt"], [-np.inf, *debt.edges, np.inf])[0].tolist() == [90] * 10
        assert score.rows == pytest.approx([0.1] * 10 + [0])


def test_a_model_carries_bins_and_its_summary_but_no_rows(trained):
    before, _, path = trained
    loaded = linfold.load(path)
    edges = [edge for bins in Monitor(loaded.model).bins for edge in bins.edges]
    assert len(edges) == 27 and not before[["income", "debt"]].isin(edges).any(axis=None)
    fitted = linfold.LogisticRegression(C=np.inf).fit(linfold.read(before, "default", drop="w"))
    pd.testing.assert_frame_equal(loaded.summary(), fitted.summary(), rtol=1e-4, check_index_type=False)
    assert loaded.summary().attrs == pytest.approx(fitted.summary().attrs, nan_ok=True)


def test_a_model_of_the_first_release_says_why_it_has_no_index(home, evaluate):
    stored = Path(__file__).parents[1] / "stored" / "1"
    model = linfold.load(stored / "poisson.npz").model
    result = evaluate(stored / "poisson.npz", pd.read_csv(stored / "rows.csv")[list(model.encoder.inputs)])
    assert result.score_psi is None and all(one.psi is None and one.shift is not None for one in result.drift)
    assert result.drift and any("no training distributions" in note for note in result.notes)


def test_times_name_their_groups_as_they_do_levels():
    table = frame_table(pd.DataFrame({"day": pd.to_datetime(["2026-01-01", "2026-01-01", None])}))
    assert segment_sizes(table, ["day"]) == {("2026-01-01",): 2, ("(missing)",): 1}


def test_groups_that_cannot_be_made_are_refused():
    table = frame_table(pd.DataFrame({"id": range(1001), "lists": [[1]] * 1001}))
    for by, words in [("id", "over 1,000 groups"), ("lists", "cannot group"), ("absent", "'absent'")]:
        with pytest.raises(linfold.InputError, match=words):
            segment_sizes(table, [by])
