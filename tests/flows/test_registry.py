import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss

import linfold
from linfold.core.block import Block
from linfold.core.design.design_info import number_terms
from linfold.core.design.encoder import Encoder
from linfold.errors import InputError
from linfold.flows.registry import row_hashes


@pytest.fixture
def promote(train, experiment):
    def run(data, **options):
        options = {"target": "default", "metric": "log_loss", "register": experiment, "promote": True} | options
        return train(data, **options)

    return run


def test_the_alias_moves_only_to_a_better_model(promote, loans, mlflow, experiment):
    weak = promote(loans, features="income")
    strong, equal, weaker = promote(loans), promote(loans), promote(loans, features="debt")

    verdicts = [result.registration.promotion.promoted for result in (weak, strong, equal, weaker)]
    assert verdicts == [True, True, False, False]
    champion = mlflow.MlflowClient().get_model_version_by_alias(experiment, "champion")
    assert (int(champion.version), champion.run_id) == (2, strong.run_id)
    assert float(champion.tags["promotion.score"]) == pytest.approx(strong.metrics["test_log_loss"])
    assert float(champion.tags["promotion.champion_score"]) == pytest.approx(weak.metrics["test_log_loss"])


def test_rows_that_either_model_trained_on_never_judge(promote, make_loans, tmp_path):
    old, fresh = make_loans(500, seed=1), make_loans(100, seed=2)
    old.to_csv(tmp_path / "old.csv", index=False)
    make_loans(500, seed=3).to_csv(tmp_path / "new.csv", index=False)
    champion = promote(tmp_path / "old.csv", drop="city", refit=True)

    old.sample(frac=1, random_state=0).to_parquet(tmp_path / "disguised.parquet", index=False)
    refused = promote(tmp_path / "disguised.parquet").registration.promotion
    assert not refused.promoted and "Only 0 test rows" in refused.reason

    pd.concat([old[:50], fresh, make_loans(500, seed=3)[:50]]).to_csv(tmp_path / "test.csv", index=False)
    challenger = promote(tmp_path / "new.csv", test=tmp_path / "test.csv")
    promotion = challenger.registration.promotion
    expected = [
        log_loss(fresh["default"], linfold.load(r.model_uri).predict_proba(fresh)) for r in (challenger, champion)
    ]
    assert promotion.rows == 100
    assert [promotion.score, promotion.champion_score] == pytest.approx(expected)


def test_past_its_size_the_memory_of_rows_still_calls_no_seen_row_new(monkeypatch):
    monkeypatch.setattr(row_hashes, "KEPT", 100)
    encoder = Encoder(terms=number_terms("ab"))
    values = np.arange(4000.0).reshape(-1, 2)
    old, new = Block(values[:1000]), Block(values[1000:])
    first, rest = (
        row_hashes._hashes_in(row_hashes.RowHasher(encoder), 1, 2**64 - 1, rows) for rows in (old[:300], old[300:])
    )
    memory = row_hashes.RowHashes.from_bytes((first + rest).to_bytes())
    assert len(memory.hashes) == 100
    assert not memory.finder(encoder)(old).any()
    assert 50 < memory.finder(encoder)(new).sum() < 200


@contextmanager
def served(uri, home):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager=local", f"--port={port}"],
        env=os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{home / 'mlflow.db'}", "PATH": path},
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def test_every_way_to_predict_takes_raw_rows_and_agrees(
    promote, loans, make_loans, mlflow, command, experiment, home, tmp_path
):
    promote(loans, save=tmp_path / "loans.model")
    uri = f"models:/{experiment}@champion"
    rows = make_loans(60, seed=5)[["default", "city", "debt", "income"]]
    rows.loc[0, "city"], rows.loc[1, "debt"] = "Lima", np.nan
    rows.to_csv(tmp_path / "rows.csv", index=False)

    command("predict", uri, tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert list(written) == ["prediction", "probability_no", "probability_yes"]
    with served(uri, home) as url:
        body = f'{{"dataframe_records": {rows.to_json(orient="records")}}}'
        answer = httpx.post(url, content=body, headers={"Content-Type": "application/json"}, timeout=120)
    for frame in (
        pd.DataFrame(answer.json()["predictions"]),
        mlflow.pyfunc.load_model(uri).predict(rows.astype({"city": "category"})),
        linfold.load(uri).predict_frame(rows),
        linfold.load(tmp_path / "loans.model").predict_frame(rows),
    ):
        assert list(frame["prediction"]) == list(written["prediction"])
        assert list(frame["probability_yes"]) == pytest.approx(list(written["probability_yes"]))
    scored = command("evaluate", uri, tmp_path / "rows.csv", "--experiment", experiment, "--json").json
    expected = balanced_accuracy_score(rows["default"], written["prediction"])
    assert scored["metrics"]["test_balanced_accuracy"] == pytest.approx(expected)
    assert mlflow.get_run(scored["run_id"]).data.metrics["test_balanced_accuracy"] == pytest.approx(expected)


def test_a_served_model_reads_its_requests_as_predict_does(train, mlflow, home, tmp_path):
    effects = {"007": 100, "7": 40, "None": 50, "": 20}
    rows = pd.DataFrame([(code, n) for code in [*effects, "A12", "B5", "C9"] for n in range(4)], columns=["code", "n"])
    rows["y"] = rows.code.map(effects).fillna(0) + 1.5 * rows.n
    rows.to_csv(tmp_path / "rows.csv", index=False)
    uri = train(tmp_path / "rows.csv", target="y", test_size=0).model_uri

    loaded = mlflow.pyfunc.load_model(uri)
    signature = loaded.metadata.signature
    described = [[(spec.name, spec.type.name) for spec in side] for side in (signature.inputs, signature.outputs)]
    assert described == [[("n", "double"), ("code", "string")], [("prediction", "double")]]
    assert loaded.predict({"code": ["007", "7"], "n": [1, 2]}).prediction.tolist() == pytest.approx([101.5, 43])
    with served(uri, home) as url:

        def ask(**request):
            headers = {} if "json" in request else {"Content-Type": "text/csv"}
            return httpx.post(url, headers=headers, timeout=120, **request).json()

        for answer in (
            ask(content="code,n\n007,1\nNone,1\n,1\n"),
            ask(content="N;code\r\n1,0;007\r\n1;None\r\n1;\r\n"),
            ask(json={"dataframe_split": {"columns": ["code", "n"], "data": [["007", 1], ["None", 1], [None, 1]]}}),
            ask(json={"inputs": {"code": ["007", "None", None], "n": [1, 1, 1]}}),
        ):
            assert [row["prediction"] for row in answer["predictions"]] == pytest.approx([101.5, 51.5, 21.5])
        for answer in (ask(content="code,n\n007,few\n"), ask(json={"dataframe_records": [{"code": "7", "n": "few"}]})):
            assert "column 'n': 'few' is not a number" in answer["message"]


def test_evaluate_measures_how_far_each_feature_has_drifted(train, loans, experiment, tmp_path):
    result = train(loans, target="default", test_size=0)
    before = pd.read_csv(loans)
    after = before.assign(debt=3 * before["debt"] + 2, city="Paris")
    after.to_csv(tmp_path / "after.csv", index=False)

    evaluation = linfold.evaluate(result.model_uri, linfold.Job(data=tmp_path / "after.csv", experiment=experiment))
    debt, city, income = evaluation.drift
    shift = (after["debt"].mean() - before["debt"].mean()) / before["debt"].std(ddof=0)
    assert (debt.feature, debt.shift, debt.spread) == ("debt", pytest.approx(shift), pytest.approx(3))
    assert (city.feature, city.shift) == ("city", pytest.approx((before["city"] != "Paris").mean()))
    assert income.shift == pytest.approx(0, abs=1e-12)
    assert evaluation.passes == 2


def test_evaluate_refuses_rows_without_weight(train, loans, experiment, tmp_path):
    for name, weight in (("before", 1), ("after", 0)):
        pd.read_csv(loans).assign(w=weight).to_csv(tmp_path / f"{name}.csv", index=False)
    model = train(tmp_path / "before.csv", target="default", weight="w").model_uri
    with pytest.raises(InputError, match="No row has a weight above zero"):
        linfold.evaluate(model, linfold.Job(data=tmp_path / "after.csv", experiment=experiment))


def test_a_model_that_does_not_exist_is_an_input_error(home):
    with pytest.raises(InputError, match="models:/nothing@champion"):
        linfold.load("models:/nothing@champion")
