import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

import linfold
from linfold.errors import InputError

STAGES = ["load", "split", "resample", "fit", "evaluate", "publish"]
EXAMPLES = sorted(path for path in Path(__file__).parents[2].glob("examples/*.toml") if "\ndata =" in path.read_text())


def test_a_run_is_recorded_in_both_and_linked_both_ways(train, loans, mlflow, prefect, artifact):
    result = train(loans, target="default", resample="smote")

    run = mlflow.get_run(result.run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params.items() >= {"model": "logistic", "resample": "smote", "test_size": "0.2"}.items()
    assert run.data.metrics.items() >= (result.metrics | {"passes": result.passes, "rows_read": 1000}).items()
    assert all(run.data.metrics[f"seconds_{stage}"] > 0 for stage in STAGES)
    assert run.data.tags["linfold.data_fingerprint"]
    assert len(mlflow.MlflowClient().get_metric_history(result.run_id, "loss")) > 1
    assert json.loads(artifact(result.run_id, "versions.json").read_text())["numpy"] == np.__version__
    classes = pd.read_csv(artifact(result.run_id, "classes.csv"))
    assert classes["training_rows"].sum() == result.rows["train"]
    assert set(classes["after_resampling"]) == {classes["training_rows"].max()}

    assert run.data.tags["prefect.flow_run_url"].endswith(result.flow_run_id)
    flow_run = prefect.flow_run(result.flow_run_id)
    assert (flow_run["state_type"], flow_run["tags"]) == ("COMPLETED", [f"mlflow:{result.run_id}"])
    states = prefect.task_states(result.flow_run_id, len(STAGES))
    assert list(states.items()) == [(stage, "COMPLETED") for stage in STAGES]


@pytest.mark.parametrize(("robust", "cov_type"), [(False, "nonrobust"), (True, "HC0")])
def test_the_coefficient_table_agrees_with_statsmodels(train, prices, artifact, robust, cov_type):
    result = train(prices, target="price", test_size=0, robust=robust)
    frame = pd.read_parquet(prices)
    expected = sm.OLS(frame.pop("price"), sm.add_constant(frame)).fit(cov_type=cov_type)

    assert [result.intercept, *result.coefficients.values()] == pytest.approx(list(expected.params), rel=1e-10)
    table = pd.read_csv(artifact(result.run_id, "coefficients.csv"))
    assert list(table["std_err"]) == pytest.approx(list(expected.bse), rel=1e-8)
    assert list(table["term"][1:]) == ["a", "b", "'=c"]


def test_the_default_logistic_penalty_is_scikit_learns_on_standardised_columns(train, loans):
    result = train(loans, target="default", drop="city", test_size=0)
    frame = pd.read_csv(loans)
    scaler = StandardScaler().fit(frame[["income", "debt"]])
    expected = LogisticRegression(tol=1e-12).fit(scaler.transform(frame[["income", "debt"]]), frame["default"])
    assert list(result.coefficients.values()) == pytest.approx(expected.coef_[0] / scaler.scale_, rel=1e-5)


def test_ridge_on_raw_columns_through_the_origin_on_two_workers(train, prices):
    result = train(prices, target="price", test_size=0, alpha=0.1, standardize=False, intercept=False, workers=2)
    frame = pd.read_parquet(prices)
    price = frame.pop("price")
    expected = Ridge(0.1 * len(frame), fit_intercept=False).fit(frame, price)
    assert list(result.coefficients.values()) == pytest.approx(expected.coef_, rel=1e-10)


def test_a_penalty_path_is_logged_and_its_best_alpha_chosen(train, prices, artifact):
    result = train(prices, target="price", alpha="auto", l1_ratio=1)
    path = pd.read_csv(artifact(result.run_id, "penalty_path.csv"))
    assert result.alpha == pytest.approx(path["alpha"][path["validation_loss"].idxmin()])
    assert "cv_rmse" in result.metrics


def test_refit_publishes_the_fit_on_all_rows_and_keeps_the_held_out_scores(train, prices):
    refitted, plain = train(prices, target="price", refit=True), train(prices, target="price")
    on_all_rows = train(prices, target="price", test_size=0)
    assert refitted.metrics == pytest.approx(plain.metrics)
    assert refitted.coefficients == pytest.approx(on_all_rows.coefficients, rel=1e-10)
    assert refitted.coefficients != pytest.approx(plain.coefficients, rel=1e-4)


def test_a_users_code_matrix_is_matched_by_label_and_logged_with_its_scores(train, tmp_path, artifact):
    (tmp_path / "code.csv").write_text("virginica,0,-1,-1\nsetosa,1,1,0\nversicolor,-1,0,1\n")
    result = train("sample:iris", target="species", model="lda", multiclass="ecoc", code=tmp_path / "code.csv")
    code = pd.read_csv(artifact(result.run_id, "code.csv"), index_col="class")
    assert code.loc["setosa"].tolist() == [1, 1, 0]
    columns = pd.read_csv(artifact(result.run_id, "code_columns.csv"))
    assert columns["train_accuracy"].tolist()[:2] == [1, 1]  # setosa lies apart from both others


def test_the_stored_job_file_trains_the_same_model(train, loans, artifact, monkeypatch, tmp_path):
    monkeypatch.chdir(loans.parent)
    first = train(loans.name, target="default", resample="under", seed=7, save=tmp_path / "kept.model")
    monkeypatch.chdir(tmp_path)
    stored = artifact(first.run_id, "job.toml")
    assert "save" not in tomllib.loads(stored.read_text())
    assert linfold.train(linfold.Job.from_file(stored)).coefficients == first.coefficients


def test_a_failed_run_is_marked_in_both(train, loans, mlflow, prefect, experiment, home):
    before = set(home.glob("prefect/storage/*"))
    with pytest.raises(InputError, match="defualt"):
        train(loans, target="defualt")
    [run] = mlflow.search_runs(experiment_names=[experiment], output_format="list")
    assert (run.info.status, run.data.params["target"]) == ("FAILED", "defualt")
    assert "defualt" in run.data.tags["linfold.error"]
    state = prefect.flow_run(run.data.tags["prefect.flow_run_id"])["state"]
    assert (state["type"], state["message"]) == ("FAILED", run.data.tags["linfold.error"])
    assert set(home.glob("prefect/storage/*")) == before  # where Prefect would pickle the error


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_train_useful_models(home, example):
    metrics = linfold.train(linfold.Job.from_file(example)).metrics
    assert metrics["test_r2"] > 0.3 if "test_r2" in metrics else metrics["test_balanced_accuracy"] > 0.8


def test_a_model_is_never_saved_over_the_data(train, loans):
    before = loans.read_bytes()
    with pytest.raises(InputError, match="overwrite"):
        train(loans, target="default", save=loans)
    assert loans.read_bytes() == before


@pytest.mark.parametrize(
    ("file", "options", "metric", "floor"),
    [
        ("letter.csv", {"target": "letter", "resample": "smote", "multiclass": "ovo"}, "accuracy", 0.82),
        ("shuttle_train.csv.gz", {"target": "class", "model": "logistic"}, "accuracy", 0.95),
        ("glass.csv", {"target": "Type", "drop": "Id", "model": "logistic"}, "accuracy", 0.5),
        ("yeast_train.csv.gz", {"target": [f"Class{n}" for n in range(1, 15)]}, "micro_f1", 0.58),
    ],
)
def test_public_data_trains_at_default_settings(train, shared, file, options, metric, floor):
    assert train(shared / "real" / file, **options).metrics[f"test_{metric}"] > floor


def test_a_clustered_job_logs_its_covariance_and_predicts_intervals(train, command, make_loans, artifact, tmp_path):
    frame = make_loans().assign(branch=np.arange(1000) % 25)
    frame[:700].to_csv(first := tmp_path / "first.csv", index=False)
    frame[700:].to_csv(second := tmp_path / "second.csv", index=False)
    options = {"target": "default", "cluster": "branch", "test": second, "refit": True, "positive": "no"}
    result = train(first, alpha=0, save=tmp_path / "model", **options)
    outside = sm.Logit.from_formula("repaid ~ income + debt + city", frame.assign(repaid=(frame.default == "no") * 1))
    outside = outside.fit(cov_type="cluster", cov_kwds={"groups": frame.branch}, disp=0)

    assert "Standard errors are clustered by 'branch' (25)." in result.notes
    covariance = pd.read_csv(artifact(result.run_id, "covariance.csv"), index_col="term")
    assert covariance.loc["income", "debt"] == pytest.approx(outside.cov_params().loc["income", "debt"], rel=1e-5)
    joint = pd.read_csv(artifact(result.run_id, "term_tests.csv"), index_col="term")
    assert joint.chi2["city"] == pytest.approx(outside.wald_test_terms(scalar=True).table.statistic["city"], rel=1e-5)
    assert "Joint tests" in artifact(result.run_id, "report.html").read_text()
    command("predict", tmp_path / "model", second, "--out", tmp_path / "out.csv", "--interval", 0.9)
    expected = outside.get_prediction(frame[700:]).conf_int(alpha=0.1)
    assert pd.read_csv(tmp_path / "out.csv")[["lower", "upper"]].to_numpy() == pytest.approx(expected, abs=1e-5)

    with pytest.raises(InputError, match=r"--cluster.*--alpha 0"):
        train(first, **options)
    penalised = train(first, target="default", hash="branch=4")
    assert "There are no standard errors, since the fit has a penalty (--alpha 0 removes it)." in penalised.notes
    assert "branch=#3" in penalised.coefficients
