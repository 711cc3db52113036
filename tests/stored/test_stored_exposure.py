"""In model format 1, the logarithm of the exposure is an offset, whatever the link."""

from pathlib import Path

import pandas as pd
import pytest

import linfold

FOLDER = Path(__file__).parent / "1" / "exposure"


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_released_model_with_an_exposure_predicts_the_same(link, tmp_path):
    rows, model = pd.read_csv(FOLDER / "rows.csv"), linfold.load(FOLDER / f"{link}.npz")
    assert model.predict(rows) == pytest.approx(rows[link], rel=1e-12)
    model.model.save(tmp_path / "again")
    assert linfold.load(tmp_path / "again").predict(rows) == pytest.approx(rows[link], rel=1e-12)
