"""The incremental state, kept model and training-row hashes that the first release stored still serve."""

import shutil

import pandas as pd
import pytest

import linfold
from linfold.flows.registry.delivery import publish_kept
from tests.stored.archive import HERE

DATA = "stored://1/days"
COEFFICIENTS = {"a": 0.93812829717, "b": -2.01024289959, "a=(missing)": -0.76983209260, "city=Paris": 1.14528262042}


def test_incremental_state_spares_every_file(home, train):
    shutil.copytree(HERE / "1" / "state", home / "state", dirs_exist_ok=True)
    result = train(DATA, target="y", incremental=True)
    assert (result.passes, result.rows["read"], result.rows["train"]) == (0, 0, 128)
    assert result.coefficients == pytest.approx(COEFFICIENTS, rel=1e-9)


def test_a_kept_model_is_published_and_its_row_hashes_judge_later_promotions(home, train, mlflow, artifact, tmp_path):
    weak = train(DATA, target="y", features="city", register="stored", promote=True)
    client = mlflow.MlflowClient()
    run_id = client.create_run(mlflow.get_run(weak.run_id).info.experiment_id).info.run_id
    kept = shutil.copytree(HERE / "1" / "unpublished", home / "unpublished" / run_id)
    client.log_artifact(run_id, kept / "seen_rows.npz")  # which its run had done before the outage

    [published] = publish_kept([run_id])
    assert (published.registration.promotion.promoted, published.registration.promotion.rows) == (True, 32)
    run = mlflow.get_run(run_id)
    assert (run.info.status, run.data.metrics["passes"]) == ("FINISHED", 5)
    assert artifact(run_id, "report.html").read_bytes() == (HERE / "1/unpublished/artifacts/report.html").read_bytes()
    assert linfold.load("models:/stored@champion").model.predictor.coef[:2, 0] == pytest.approx([0.938128, -2.010243])

    pd.concat(map(pd.read_csv, (HERE / "1" / "days").iterdir())).to_csv(tmp_path / "test.csv", index=False)
    pd.read_csv(tmp_path / "test.csv").eval("b = b + 0.0001").to_csv(tmp_path / "new.csv", index=False)
    later = train(tmp_path / "new.csv", target="y", test=tmp_path / "test.csv", register="stored", promote=True)
    assert (later.registration.promotion.champion, later.registration.promotion.rows) == (2, 32)
