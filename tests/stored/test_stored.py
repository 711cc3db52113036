"""What each released format stored still opens, and predicts what it did then. The folders are never rewritten."""

from pathlib import Path

import pandas as pd
import pytest

import linfold

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.npz")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_model_predicts_the_same(path):
    found = linfold.load(path).predict_frame(pd.read_csv(path.with_name("rows.csv")))
    pd.testing.assert_frame_equal(found, pd.read_csv(path.with_suffix(".csv")), check_dtype=False, rtol=1e-9)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_job_file_opens(path):
    assert linfold.Job.from_file(path).data == (str(path.with_name("rows.csv")),)
