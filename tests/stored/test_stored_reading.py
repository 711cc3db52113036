"""A model of version 1 reads text as it did then: its ids, units and times of day are what it was fitted on."""

from pathlib import Path

import pandas as pd
import pytest

from linfold.core.prediction.model import Model
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame

HERE = Path(__file__).parent / "1" / "reading"


@pytest.mark.filterwarnings("ignore:.*unseen in training")
@pytest.mark.parametrize("name", ["text", "categories"])
def test_a_released_model_reads_text_the_same(name):
    model = Model.load(HERE / f"{name}.npz")
    found = predict_frame(model, open_for(model.encoder, HERE / "rows.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv(HERE / f"{name}.csv"), rtol=1e-12)
