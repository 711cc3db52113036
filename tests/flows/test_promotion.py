"""The champion changes for a gain beyond noise, on data like that which it knew, and to a model that can be read."""

import shutil

import numpy as np
import pandas as pd
import pytest

import linfold
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.errors import InputError
from linfold.flows.registry.promotion import Jackknife, RowIds
from linfold.flows.tracking.recorder import _Recorder


def sales(seed, rows=300, slope=5.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(10, 3, rows), "b": rng.normal(size=rows), "c": rng.normal(size=rows)})
    return frame.assign(y=100 + slope * frame.a + 10 * frame.b + rng.normal(0, 16, rows)).round(3)


@pytest.fixture
def night(train, experiment, tmp_path):
    """Adds these days to the folder, trains on it and gives the verdict."""

    def run(*days, **options):
        for day in days:
            day.to_csv(tmp_path / f"day{len(list(tmp_path.glob('*.csv')))}.csv", index=False)
        run.result = train(tmp_path / "*.csv", **{"target": "y", "register": experiment, "promote": True} | options)
        return run.result.registration.promotion

    return run


@pytest.fixture
def champion(mlflow, experiment):
    return lambda: int(mlflow.MlflowClient().get_registered_model(experiment).aliases.get("champion", 0))


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("spoil", ["y = y * 60", "y = y - 1000", "b = b * 100", "a = a * 100"])
def test_one_corrupt_day_does_not_take_the_champion(night, champion, prefect, spoil, incremental):
    night(pd.concat(map(sales, range(10))), incremental=incremental)
    verdict = night(sales(10).eval(spoil), incremental=incremental)
    assert (verdict.promoted, verdict.held, champion()) == (False, True, 1)
    assert "unlike that of version 1" in verdict.reason and "move the alias" in verdict.reason
    state = prefect.flow_run(night.result.flow_run_id)["state"]
    assert (state["type"], state["name"]) == ("COMPLETED", "Held") and verdict.reason in state["message"]


def test_a_quiet_night_is_not_held_but_each_one_with_a_corrupt_older_file_is(night, tmp_path):
    options = {"incremental": True, "require": "rmse<1e9"}
    night(pd.concat(map(sales, range(10))), **options)
    quiet = night(**options)
    assert not quiet.held and "no file is new" in quiet.reason
    night(sales(10).eval("y = y * 60"), **options)
    after = night(sales(11), **options)
    assert after.held and "Check the older files" in after.reason
    sales(10).to_csv(tmp_path / "day1.csv", index=False)
    assert not night(**options).held


@pytest.mark.parametrize("spoil", ["y = y / 100", "y = 0 * y"])
def test_a_target_that_has_become_trivial_is_held(night, tmp_path, spoil):
    night(sales(0, 2000))
    (tmp_path / "day0.csv").unlink()
    verdict = night(sales(1, 2000).eval(spoil), model="linear")
    assert verdict.held and "standard deviation of 'y'" in verdict.reason


def test_scrambled_labels_are_held(night, tmp_path):
    def labelled(seed):
        return sales(seed, 2000).eval("y = y > 150")

    night(labelled(0), metric="log_loss")
    verdict = night(*(labelled(seed).assign(y=labelled(9).y) for seed in (1, 2, 3)), metric="log_loss")
    assert verdict.held and verdict.score < verdict.champion_score and "far worse" in verdict.reason


def test_a_model_that_follows_a_changed_world_is_promoted(night, tmp_path):
    night(sales(0, 2000))
    (tmp_path / "day0.csv").unlink()
    verdict = night(sales(1, 2000, slope=8))
    assert verdict.promoted and verdict.champion_score > 4 * verdict.score


def test_a_gain_within_noise_does_not_promote(night, champion, prefect):
    night(*map(sales, range(5)))
    verdicts = [night(sales(seed)) for seed in range(5, 10)]
    gains = [verdict for verdict in verdicts if verdict.score < verdict.champion_score]
    assert gains and all("within the noise" in verdict.reason for verdict in gains)
    assert champion() == 1 and not any(verdict.held for verdict in verdicts)
    assert prefect.flow_run(night.result.flow_run_id)["state"]["name"] == "Completed"


def test_the_margin_is_that_of_a_paired_t_test(train, tmp_path):
    frame = sales(0, 20_000)
    frame.to_parquet(data := tmp_path / "rows.parquet")
    models = [linfold.load(train(data, target="y", alpha=alpha).model_uri) for alpha in (0, 0.3)]
    block = Block(frame[["a", "b", "c"]].to_numpy(), target=frame[["y"]].to_numpy(), records=np.arange(len(frame)))
    rows = Rows.of(block, models[0].model.encoder.design)
    everything = RowIds(None, 2**53)
    first, second = (Jackknife.of(rows, everything, model.model.predictor) for model in models)
    differences = np.subtract(*((frame.y - model.predict(frame)) ** 2 for model in models))
    assert first.metrics["deviance"] - second.metrics["deviance"] == pytest.approx(differences.mean())
    assert first.margin("deviance", second) == pytest.approx(1.96 * differences.sem(), rel=0.3)
    assert first.margin("deviance") > 2 * first.margin("deviance", second)


def test_require_must_hold_even_without_a_champion(night, champion, command, experiment, tmp_path, artifact):
    verdict = night(sales(0), require=["test_rmse<1", "rows_train>=100", "cv_r2>0"])
    assert (verdict.held, champion()) == (True, 0)
    assert f"test_rmse<1, and it is {night.result.metrics['test_rmse']:.6g}" in verdict.reason
    assert "no cv_r2" in verdict.reason and "rows_train" not in verdict.reason
    assert linfold.Job.from_file(artifact(night.result.run_id, "job.toml")).require is None

    options = ("--register", experiment, "--promote", "--require", "rmse < 2e1", "--require", "r2>.1,rows_test>=60")
    command("train", tmp_path / "day0.csv", "--target", "y", *options)
    assert champion() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "test_rmsx<1"}, "test_rmsx, which no run records"),
        ({"require": "test_rmse=1"}, "such as test_rmse<20"),
        ({"require": "test_rmse<1", "promote": False}, "--require needs --promote"),
        ({"metric": "f1"}, "--metric f1 does not apply"),
    ],
)
def test_wrong_conditions_are_refused_before_the_fit(home, prices, options, message):
    with pytest.raises(InputError, match=message):
        linfold.train(linfold.Job.of({"data": prices, "target": "price", "register": "m", "promote": True} | options))


def test_a_retired_column_is_a_warning_with_the_remedy(night, tmp_path, prefect, mlflow, experiment):
    night(sales(0))
    (tmp_path / "day0.csv").unlink()
    verdict = night(sales(1).drop(columns="c"))
    assert verdict.held and "no column 'c'" in verdict.reason
    assert f"move the alias champion of {experiment} to version 2" in verdict.reason
    assert mlflow.get_run(night.result.run_id).data.tags["promotion.held"] == "true"
    query = {"logs": {"flow_run_id": {"any_": [night.result.flow_run_id]}, "level": {"ge_": 30}}}
    assert [log["message"] for log in prefect.request("POST", "/logs/filter", json=query)] == [verdict.reason]


def test_no_alias_moves_to_a_model_that_cannot_be_read_back(night, champion, home, monkeypatch):
    call = _Recorder._call

    def losing(recorder, method, *arguments):
        if method == "register":
            shutil.rmtree(home / "artifacts" / "models" / arguments[1].removeprefix("models:/"))
        return call(recorder, method, *arguments)

    monkeypatch.setattr(_Recorder, "_call", losing)
    verdict = night(sales(0))
    assert verdict.held and "cannot be read back" in verdict.reason and champion() == 0


@pytest.mark.slow
def test_the_files_of_a_database_outlast_the_working_folder(command, prices, tmp_path, monkeypatch):
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/team.db"}
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")  # as a work pool's worker does
    command("train", prices, "--target", "price", "--register", "m", "--promote", **store)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "run")
    command("predict", "models:/m@champion", prices, "--out", "out.csv", **store)
    assert len(pd.read_csv("out.csv")) == 400


def test_an_experiment_that_keeps_its_files_in_a_workers_folder_is_refused(train, prices, mlflow, experiment, tmp_path):
    mlflow.create_experiment(experiment, str(tmp_path / "tmpa1b2_c3prefect" / "mlruns" / "1"))
    with pytest.raises(InputError, match="temporary folder of a Prefect worker"):
        train(prices, target="price")
