"""A level's odds or rate ratio is against a base level that the table shows, with or without a penalty."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import linfold
from tests.flows.test_report import cards_in, cells


@pytest.mark.parametrize(
    ("options", "title"),
    [({"target": "y"}, "odds_ratio"), ({"target": "n", "family": "poisson", "alpha": 0.01}, "rate_ratio")],
)
def test_ratios_are_those_of_the_predictions(train, artifact, tmp_path, options, title):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"housing": rng.choice(["no", "yes"], 3000), "town": rng.integers(10, 50, 3000).astype(str)})
    signal = 0.3 * (frame.town.astype(int) % 3 - 1) * (frame.town != "10") - 0.5 * (frame.housing == "yes")
    frame.assign(y=signal > rng.logistic(size=3000), n=rng.poisson(np.exp(signal))).to_parquet(
        tmp_path / "rows.parquet"
    )
    result = train(tmp_path / "rows.parquet", features="housing,town", categorical="town", **options)
    model = linfold.load(result.model_uri)

    def size(**levels):
        row = pd.DataFrame([{"housing": "no", "town": "10"} | levels])
        return model.predict(row)[0] if title == "rate_ratio" else np.divide(*model.predict_proba(row)[0, ::-1])

    stored = pd.read_csv(artifact(result.run_id, "coefficients.csv"), index_col="term")[title]
    assert stored.pop("intercept") == pytest.approx(size())
    expected = {term: size(**dict([term.split("=")])) / size() for term in stored.index}
    assert stored.to_dict() == pytest.approx(expected)
    *shown, _ = cells(cards_in(artifact(result.run_id, "report.html"))["Coefficients"])
    shown = {row[0]: float(row[-1]) for row in shown}
    assert shown == pytest.approx({term: expected[term] for term in shown}, rel=1e-4)
    assert shown["housing=no"] == shown["town=10"] == 1 and len(shown) < len(stored)


def test_a_housing_loan_on_the_bank_data(train, artifact, shared):
    path = shared / "real/bank-full.csv.gz"
    stored = pd.read_csv(artifact(train(path, target="y", test_size=0).run_id, "coefficients.csv"), index_col="term")
    frame = pd.read_csv(path, sep=";")
    design = sm.add_constant(pd.get_dummies(frame.drop(columns="y"), drop_first=True, dtype=float))
    outside = np.exp(sm.Logit(frame.y == "yes", design).fit(disp=0).params.housing_yes)
    assert stored.odds_ratio[["housing=no", "housing=yes"]].tolist() == pytest.approx([1, outside], rel=2e-3)
