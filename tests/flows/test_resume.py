"""A run that was killed takes up its work again, but only for the same job on the same data."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from linfold.core.storage.records import read_record

OPTIONS = {"target": "default", "resample": "smote", "solver": "gd", "degree": 4}


def has_checkpoint(home):
    return any("coef" in read_record(path) for path in home.glob("state/*/unfinished/*/[!.]*.npz"))


def resumed(result):
    return [note for note in result.notes if note.startswith("Resumed")]


def test_a_killed_run_resumes(home, train, experiment, make_loans, tmp_path):
    shutil.rmtree(home / "state", ignore_errors=True)  # of other tests' killed runs
    data = tmp_path / "loans.csv"
    make_loans(3000).to_csv(data, index=False)
    words = [f"--{name}={value}" for name, value in OPTIONS.items()] + [f"--experiment={experiment}"]
    with subprocess.Popen([sys.executable, "-m", "linfold", "train", data, *words]) as driver:
        while not has_checkpoint(home):
            assert driver.poll() is None
            time.sleep(0.01)
        driver.kill()
    left = shutil.copytree(home / "state", tmp_path / "left")

    assert not resumed(train(data, **OPTIONS | {"solver": "newton"}))
    result = train(data, **OPTIONS)
    assert resumed(result) == ["Resumed a run that did not end, with its profile, neighbours, coefficients."]
    assert not has_checkpoint(home)

    shutil.copytree(left, home / "state", dirs_exist_ok=True)
    os.utime(data)
    afresh = train(data, **OPTIONS)
    assert not resumed(afresh)
    largest = np.abs([afresh.intercept, *afresh.coefficients.values()]).max()
    assert result.coefficients == pytest.approx(afresh.coefficients, abs=2e-6 * largest)


def test_a_finished_fit_is_not_repeated(train, prices, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("linfold.core.prediction.model.Model.save", full_disk)
        train(prices, target="price")
    result, afresh = train(prices, target="price"), train(prices, target="price")
    assert (result.passes, afresh.passes) == (1, 3)
    assert result.coefficients == afresh.coefficients
