"""The commands read an export as it was meant, and say what they left out."""

import numpy as np
import pandas as pd
import pytest


def test_an_export_is_trained_on_scored_and_evaluated(command, experiment, tmp_path):
    random = np.random.default_rng(0)
    km, patient = random.integers(1000, 90_000, 200), np.arange(200) % 20
    rows = pd.DataFrame(
        {
            "id": np.arange(200) + 5000,
            "patient": [f"p{number}" for number in patient],
            "seen": [f"{minute // 60}:{minute % 60:02}" for minute in random.integers(0, 1440, 200)],
            "km": [f"{value:,}".replace(",", ".") for value in km],
            "cost": [f"{value:.2f} €".replace(".", ",") for value in km / 10 + patient],
        }
    )
    (tmp_path / "rows.csv").write_text("".join(rows[at : at + 100].to_csv(sep=";", index=False) for at in (0, 100)))
    (tmp_path / "new.csv").write_text("km;patient;cost\n12.500;p3;1.253 €\n48.000;p0;4.800 €\n")
    model, tracked = tmp_path / "model", ("--experiment", experiment, "--json")

    trained = command("train", tmp_path / "rows.csv", "--target", "cost", "--save", model, *tracked).json
    assert trained["rows"]["read"] == 200
    assert trained["coefficients"]["km"] == pytest.approx(0.1)
    for said in ("Left out 'id'", "Left out 'seen'", "1 repeat of the header", "'patient' 20", "--group patient"):
        assert said in " ".join(trained["notes"])

    command("predict", model, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx([1253, 4800])
    assert command("evaluate", model, tmp_path / "new.csv", *tracked).json["metrics"]["test_rmse"] < 1e-6
