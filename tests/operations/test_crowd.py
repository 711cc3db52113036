"""The embedded servers under strain."""

import sqlite3
from contextlib import closing

import pytest

import linfold


def column(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return sorted(value for (value,) in connection.execute(query))


@pytest.mark.slow
def test_four_runs_at_once_on_a_fresh_home_are_all_recorded(machine, tmp_path):
    data = linfold.write_synthetic(tmp_path / "rows.csv", 100, 2)
    options = ("--target", "y", "--register", "crowd", "--json")
    runs = [machine.start("linfold", "train", data, *options, "--seed", count // 2) for count in range(4)]
    results = [run.json for run in runs]

    mlflow, prefect = tmp_path / "home" / "mlflow.db", tmp_path / "home" / "prefect" / "prefect.db"
    assert column(mlflow, "SELECT run_uuid FROM runs WHERE status = 'FINISHED'") == sorted(r["run_id"] for r in results)
    assert column(prefect, "SELECT id FROM flow_run WHERE state_type = 'COMPLETED'") == sorted(
        result["flow_run_id"] for result in results
    )
    assert sorted(result["registration"]["version"] for result in results) == [1, 2, 3, 4]
