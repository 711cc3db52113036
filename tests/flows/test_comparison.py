import pandas as pd
import pytest

import linfold
from linfold.errors import InputError
from linfold.flows.compare import leaderboard


def test_every_candidate_is_a_child_run_and_a_task(train, loans, mlflow, prefect, experiment, artifact):
    result = train(loans, target="default", model="logistic,lda", resample="none,under", metric="f1")

    names = {"logistic", "logistic under", "lda", "lda under"}
    assert {one.name for one in result.candidates} == names
    validated = [one.metrics["cv_f1"] for one in result.candidates]
    assert validated == sorted(validated, reverse=True)
    assert (result.model, result.metrics) == (result.candidates[0].name, result.candidates[0].metrics)
    children = mlflow.search_runs(
        [mlflow.get_run(result.run_id).info.experiment_id], f"tags.mlflow.parentRunId = '{result.run_id}'"
    )
    assert set(children["tags.mlflow.runName"]) == names
    assert set(children["params.model"]) == {"logistic", "lda"}
    states = prefect.task_states(result.flow_run_id, 10)
    assert {name for name in states if name.startswith("candidate")} == {f"candidate {name}" for name in names}

    child = next(one for one in result.candidates if one.name == "logistic under")
    alone = linfold.train(linfold.Job.from_file(artifact(child.run_id, "job.toml")))
    assert alone.metrics["test_log_loss"] == pytest.approx(child.metrics["test_log_loss"], rel=1e-5)


def test_test_rows_have_no_say_in_the_winner(train, prices, tmp_path):
    mirrored = pd.read_parquet(prices).assign(price=lambda frame: 6 - frame["price"])
    mirrored.to_parquet(tmp_path / "mirrored.parquet")
    result = train(prices, target="price", test=tmp_path / "mirrored.parquet", alpha="0,1000", metric="rmse")
    winner, loser = result.candidates
    assert winner.name == "linear alpha=0"
    assert winner.metrics["test_rmse"] > loser.metrics["test_rmse"]


def test_a_failed_candidate_is_reported_and_the_rest_go_on(train, mlflow, prefect):
    result = train("sample:iris", target="species", model="logistic,lda", alpha=0)  # setosa is separable
    winner, failed = result.candidates
    assert (winner.name, failed.name) == ("lda", "logistic")
    assert "--alpha" in failed.error
    assert [mlflow.get_run(run_id).info.status for run_id in (result.run_id, failed.run_id)] == ["FINISHED", "FAILED"]
    assert prefect.task_states(result.flow_run_id, 8)["candidate logistic"] == "FAILED"


def test_one_pass_fits_cost_no_more_passes_in_company(train):
    alone = train("sample:iris", target="species", model="lda", cv=3)
    together = train("sample:iris", target="species", model="lda", multiclass="native,ovo,ovr", cv=3)
    assert together.passes == alone.passes


def test_drift_is_measured_from_the_training_rows_not_the_resampled_ones(train, loans, experiment):
    result = train(loans, target="default", model="lda", resample="under,smote", test_size=0)
    for uri in (result.model_uri, result.candidates[1].model_uri):
        drift = linfold.evaluate(uri, linfold.Job(data=[loans], experiment=experiment)).drift
        assert [one.shift for one in drift] == pytest.approx([0, 0, 0], abs=1e-12)
        assert [one.spread for one in drift if one.spread] == pytest.approx([1, 1])


def test_past_runs_are_ranked_with_what_differs(train, prices, experiment, command):
    heavy, light = (train(prices, target="price", alpha=alpha) for alpha in (10, 0.01))
    reseeded = train(prices, target="price", alpha=1000, seed=1)

    board = leaderboard(experiment, "rmse")
    assert [run.run_id for run in board.runs] == [light.run_id, heavy.run_id, reseeded.run_id]
    assert board.runs[0].params == {"alpha": "0.01", "seed": "0"}
    assert [run.same_rows for run in board.runs] == [True, True, False]
    assert leaderboard(experiment, "test_r2").runs[0].run_id == light.run_id
    with pytest.raises(InputError, match=r"'f1'.*rmse"):
        leaderboard(experiment, "f1")
    shown = command("compare", "--experiment", experiment).stdout
    assert "test_deviance" in shown and "different rows" in shown and "target" not in shown
