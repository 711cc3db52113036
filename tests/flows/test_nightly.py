"""A nightly job costs what its new files cost, and leaves nothing behind that no job can use."""

import os
import queue
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from traceback import walk_stack

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import linfold
from linfold.cli import display
from linfold.core.engine.meter import begin_pass
from linfold.datasets.io.databases.drivers import Sqlite
from linfold.datasets.schema.plan import plan_reading
from linfold.errors import InputError

ROWS = 400


def day(seed, cities=("Oslo", "Paris"), with_missing=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(3, 2, ROWS), "b": rng.normal(size=ROWS), "city": rng.choice(cities, ROWS)})
    frame["y"] = frame.a - 2 * frame.b + 3 * frame.city.str.len() + rng.normal(size=ROWS)
    return frame.assign(a=frame.a.mask(rng.random(ROWS) < with_missing)).round(3)


@pytest.fixture
def scanned(monkeypatch):
    """The Parquet files whose rows are read. The sample that tells the columns' kinds does not count."""
    names = set()

    def spying_on(original):
        def read(file, *arguments, **options):
            if not any(frame.f_code is plan_reading.__code__ for frame, _ in walk_stack(None)):
                names.add(file.schema_arrow.metadata[b"day"].decode())
            return original(file, *arguments, **options)

        return read

    for method in ("iter_batches", "read_row_groups"):
        monkeypatch.setattr(parquet.ParquetFile, method, spying_on(getattr(parquet.ParquetFile, method)))
    return names


def put(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata({"day": str(path)})
    parquet.write_table(table, path)
    return str(path)


@pytest.mark.parametrize("refit", [False, True])
def test_registering_and_promoting_read_only_the_new_file(train, experiment, scanned, tmp_path, refit):
    options = {"target": "y", "incremental": True, "register": experiment, "promote": True, "refit": refit}
    days = [day(number, with_missing=0.1 * number) for number in range(3)]
    paths = {put(tmp_path / f"day{number}.parquet", frame) for number, frame in enumerate(days)}
    train(tmp_path, **options)
    assert scanned == paths

    scanned.clear()
    new = put(tmp_path / "day3.parquet", day(3, cities=("Athens", "Paris"), with_missing=0.3))
    result = train(tmp_path, **options)
    promotion = result.registration.promotion
    assert scanned == {new} and (promotion.promoted, promotion.rows) == (True, ROWS // 5)
    assert promotion.score == pytest.approx(result.metrics["test_deviance"])
    assert result.coefficients == pytest.approx(train(tmp_path, target="y", refit=refit).coefficients, rel=1e-9)

    scanned.clear()
    again = train(tmp_path, **options).registration.promotion
    assert not scanned and not again.promoted and not again.held

    # The hashes that were kept before Athens and the new mean still know the rows of the first days.
    put(tmp_path / "day4.parquet", pd.concat(days))
    repeated = train(tmp_path, **options).registration.promotion
    assert not repeated.rows if refit else repeated.rows < 0.3 * (3 * ROWS // 5)


@pytest.mark.parametrize(("column", "cv"), [("total", None), ("region", None), ("size", None), ("total", 3)])
def test_collinear_columns_read_only_the_new_file(train, scanned, tmp_path, column, cv):
    def widened(frame):
        derived = {"total": frame.a + frame.b, "region": frame.city < "P", "size": frame.city.str.len() * 1.5}
        return frame.assign(**{column: derived[column].astype(str) + "!" if column == "region" else derived[column]})

    for number in range(3):
        put(tmp_path / f"day{number}.parquet", widened(day(number)))
    train(tmp_path, target="y", incremental=True, cv=cv)
    scanned.clear()
    new = put(tmp_path / "day3.parquet", widened(day(3, cities=("Athens", "Paris"))))
    result = train(tmp_path, target="y", incremental=True, cv=cv)
    assert scanned == {new}
    assert result.coefficients == pytest.approx(train(tmp_path, target="y", cv=cv).coefficients, rel=1e-9)


@pytest.mark.parametrize(
    ("change", "options", "why"),
    [
        ("c = a + b + 1e-8 * y * b", {}, "since nearly collinear columns"),
        ("y = y > 16", {}, "since a logistic model"),
        ("c = a * b", {"alpha": "0,1", "metric": "rmse"}, "since candidates are ranked"),
        ("c = a * b", {"robust": True}, "after the fit, since a step needs the rows"),
    ],
)
def test_a_job_that_must_read_every_file_says_why(train, tmp_path, change, options, why):
    for number in range(2):
        put(tmp_path / f"day{number}.parquet", day(number).eval(change))
        result = train(tmp_path, target="y", incremental=True, **options)
    assert any(note.startswith("Read every file") and why in note for note in result.notes), result.notes
    assert result.coefficients == pytest.approx(train(tmp_path, target="y", **options).coefficients, rel=1e-4)


@pytest.mark.parametrize("listing", ["{}", "{}/*.parquet", "{}/part.parquet"])
def test_a_window_that_slides_reads_one_file_and_keeps_one_state(train, home, experiment, scanned, tmp_path, listing):
    days = [tmp_path / name for name in ("01/29", "01/30", "01/31", "02/01", "02/02", "02/03")]
    paths = [put(folder / "part.parquet", day(number)) for number, folder in enumerate(days)]
    before = set(home.glob("state/*"))
    for last in range(2, len(days)):
        scanned.clear()
        window = [listing.format(folder) for folder in days[last - 2 : last + 1]]
        result = train(window, target="y", incremental=True, register=experiment, promote=True)
        assert scanned == set(paths[last if last > 2 else 0 : last + 1])
        assert last == 2 or result.registration.promotion.rows == ROWS // 5
    assert len(set(home.glob("state/*")) - before) == 1
    assert result.coefficients == pytest.approx(train(window, target="y").coefficients, rel=1e-9)


def test_state_that_no_job_can_use_is_removed(train, home, tmp_path):
    def state_of(name):
        before = set(home.glob("state/*"))
        train(Path(put(tmp_path / name / "day.parquet", day(0))).parent, target="y", incremental=True)
        [folder] = set(home.glob("state/*")) - before
        return folder

    gone, idle, live = map(state_of, ("gone", "idle", "live"))
    shutil.rmtree(tmp_path / "gone")
    os.utime(idle, (0, time.time() - 101 * 86400))
    (lock := home / "state" / "abc.lock").touch()
    before = set(home.glob("state/*"))
    train(tmp_path / "live", target="y")
    with pytest.raises(InputError):
        train(tmp_path / "live", target="absent")
    assert before - set(home.glob("state/*")) >= {gone, idle, lock} and set(home.glob("state/*")) <= before
    assert live.exists()


def test_more_files_than_prefect_takes_as_parameters(train, prefect, artifact, tmp_path):
    (folder := tmp_path.joinpath(*["warehouse" * 25] * 10)).mkdir(parents=True)
    for number in range(250):
        (folder / f"{number}.csv").write_text(f"x,y\n{number},{2.5 * number}\n")
    files = sorted(map(str, folder.iterdir()))
    assert sum(map(len, files)) > 512 * 1024
    result = train(files, target="y")
    assert result.coefficients == {"x": pytest.approx(2.5)}
    assert prefect.flow_run(result.flow_run_id)["parameters"]["job"]["data"][-1] == "and 230 more"
    assert linfold.Job.from_file(artifact(result.run_id, "job.toml")).data == tuple(files)


def test_a_run_that_fails_on_its_options_fits_and_replaces_nothing(train, loans, tmp_path, mlflow, experiment):
    (saved := tmp_path / "old.model").write_text("yesterday's")
    with pytest.raises(InputError, match="--robust needs standard errors"):
        train(loans, target="default", alpha=0, resample="under", robust=True, save=saved)
    assert saved.read_text() == "yesterday's"
    assert "metrics.seconds_fit" not in mlflow.search_runs(experiment_names=[experiment])


def test_a_log_gets_a_line_for_each_stage_and_accents_in_any_locale(command, tmp_path, experiment):
    day(0, cities=("Orléans", "好瓜")).rename(columns={"y": "coût"}).to_csv(data := tmp_path / "é.csv", index=False)
    words = "train", data, "--target", "coût", "--experiment", experiment
    done = command(*words, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    stages = [line.partition(":")[0] for line in done.stderr.splitlines() if ": done in" in line]
    assert stages == ["load", "split", "resample", "fit", "evaluate", "publish"] and "city=好瓜" in done.stdout
    assert "city=好瓜" in command(*words, "--json", PYTHONIOENCODING="ascii").json["coefficients"]
    assert "city=\\u597d" in command(*words, PYTHONIOENCODING="ascii").stdout


def test_a_log_hears_now_and_then_of_a_long_pass(monkeypatch):
    lines = queue.Queue()
    monkeypatch.setattr(display, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(display, "show_notes", int)
    monkeypatch.setattr(display, "tell", lines.put)
    with display.progress():
        begin_pass("moments", 8)(3)
        while not (line := lines.get(timeout=60)).endswith("3 of 8 partitions"):
            pass
    assert "s, pass 1: moments" in line


def test_a_home_without_room_costs_neither_the_saved_model_nor_the_records(train, prices, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("linfold.flows.registry.delivery.Delivery._write", full_disk)
    result = train(prices, target="price", save=tmp_path / "saved.model")
    assert linfold.load(tmp_path / "saved.model") and linfold.load(result.model_uri)
    assert any(note.startswith("Cannot keep the model") for note in result.notes)


def test_a_window_that_a_condition_slides_reads_only_the_new_day(
    train, experiment, scanned, tmp_path, monkeypatch, artifact
):
    days = [day(number) for number in range(5)]
    paths = [put(tmp_path / f"dt=2026-03-0{number + 1}" / "a.parquet", frame) for number, frame in enumerate(days)]
    options = {"target": "y", "incremental": True, "test_size": 0}
    for today in (4, 5):
        monkeypatch.setattr("linfold.datasets.io.where.condition._now", partial(datetime, 2026, 3, today, 2))
        scanned.clear()
        result = train(tmp_path, where="dt BETWEEN current_date - 2 AND current_date AND b < 1", **options)
    assert scanned == {paths[4]}
    assert any("BETWEEN CAST('2026-03-03' AS DATE)" in note for note in result.notes)
    assert "2026-03-05" in linfold.Job.from_file(artifact(result.run_id, "job.toml")).where
    expected = linfold.LinearRegression().fit(linfold.read(pd.concat(days[2:]).query("b < 1"), "y"))
    np.testing.assert_allclose(linfold.load(result.model_uri).predict(days[0]), expected.predict(days[0]), atol=1e-9)


def test_a_promotion_is_judged_on_the_snapshot_that_trained(train, experiment, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        day(0).to_sql("sales", connection)
    options = {"target": "y", "table": "sales", "where": "b < 1", "register": experiment, "promote": True}
    train(f"sqlite:///{tmp_path}/a.db", features="a", **options)
    statements, batches = [], Sqlite.batches
    monkeypatch.setattr(Sqlite, "batches", lambda *arguments: statements.append(1) or batches(*arguments))
    result = train(f"sqlite:///{tmp_path}/a.db", features="a,b,city", **options)
    assert result.registration.promotion.promoted and len(statements) == 1
    assert result.rows["read"] == (day(0).b < 1).sum()


def test_a_file_that_a_sliding_window_cuts_says_why_it_is_read_again(train, tmp_path):
    day(0).assign(dt=np.resize(["2026-03-01", "2026-03-02", "2026-03-03"], len(day(0)))).to_csv(tmp_path / "a.csv")
    runs = [train(tmp_path / "a.csv", target="y", incremental=True, where=f"dt > '2026-03-0{n}'") for n in (1, 2)]
    assert [any("1 unchanged file again" in note for note in run.notes) for run in runs] == [False, True]


def test_the_test_rows_may_be_a_query(train, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        day(0).to_sql("sales", connection)
        day(1).to_sql("later", connection)
    statements, batches, url = [], Sqlite.batches, f"sqlite:///{tmp_path}/a.db"
    monkeypatch.setattr(Sqlite, "batches", lambda *arguments: statements.append(1) or batches(*arguments))
    options = {"table": "sales", "formula": "y ~ a + city", "where": "b < 1", "test": url}
    result, later = train(url, test_query="SELECT a, b, city, y FROM later", **options), day(1).query("b < 1")
    errors = linfold.load(result.model_uri).predict(later) - later.y
    assert result.metrics["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2))) and len(statements) == 2
    linfold.evaluate(result.model_uri, linfold.Job(data=url, table="later", where="b < 1", by="city"))
    assert len(statements) == 3
