"""--refit publishes the model of a job without a hold-out, at the chosen penalty and threshold."""

import numpy as np
import pandas as pd
import pytest

import linfold
from linfold.flows.registry.row_hashes import ROW_HASHES_FILE

EFFECTS = {"a": 0, "b": 1, "c": 2, "big": 50, "small": 10}


@pytest.fixture
def stores(tmp_path):
    """Two stores open late, and only late rows lack `z`. The early rows and the late ones are also files."""
    rng, rows = np.random.default_rng(0), 600
    store = np.r_[rng.choice(["a", "b", "c"], 500), rng.choice(["a", "big", "small"], 100)]
    frame = pd.DataFrame({"t": np.arange(rows), "x": rng.normal(size=rows), "z": rng.normal(size=rows), "store": store})
    frame["y"] = frame.x + frame.store.map(EFFECTS) + 0.1 * rng.normal(size=rows)
    frame["sold"] = frame.x + (frame.store == "big") + rng.logistic(size=rows) > 2
    frame["z"] = frame.z.mask((frame.t > 520) & (frame.t % 5 == 0))
    for name, own in {"all": frame, "early": frame[:500], "late": frame[500:]}.items():
        own.to_parquet(tmp_path / f"{name}.parquet", index=False)
    return frame


@pytest.fixture
def published(train, tmp_path):
    def run(names, **options):
        paths = [tmp_path / f"{name}.parquet" for name in names]
        result = train(paths, features="x,z,store", save=tmp_path / "model", **options)
        return result, linfold.load(tmp_path / "model")

    return run


def test_levels_and_gaps_of_test_rows_get_terms_of_their_own(stores, published):
    result, model = published(["all"], target="y", time="t", refit=True)
    design = pd.get_dummies(stores[["x", "z", "store"]]).assign(gap=stores.z.isna()).fillna(0).to_numpy(float)
    expected = design @ np.linalg.lstsq(design, stores.y)[0]
    assert model.predict(stores) == pytest.approx(expected, abs=1e-9)
    assert result.metrics["test_rmse"] > 20  # the scores are from before the refit


@pytest.mark.parametrize(
    "options",
    [
        {"target": "y", "min_level_count": 30, "incremental": True},
        {"target": "sold", "resample": "smote", "threshold": "f1", "alpha": "0.1,0.001"},
        {"target": "sold", "model": "lda", "resample": "under"},
    ],
)
def test_separate_test_files_train_too(stores, published, tmp_path, mlflow, artifact, experiment, options):
    options = options | {"register": experiment}
    result, model = published(["early"], test=tmp_path / "late.parquet", refit=True, **options)
    threshold = mlflow.get_run(result.run_id).data.metrics.get("threshold")
    chosen = {"alpha": result.alpha, "threshold": threshold} if "alpha" in options else {}
    plain, expected = published(["early", "late"], test_size=0, **options | chosen | {"incremental": False})
    new = pd.concat([stores, stores[:3].assign(store="unknown", x=np.nan)])
    pd.testing.assert_frame_equal(model.predict_frame(new), expected.predict_frame(new), rtol=1e-5)
    assert model.model.predictor.feature_variance == pytest.approx(expected.model.predictor.feature_variance)
    if "incremental" not in options:  # whose fills differ in the last digit
        hashes = [np.load(artifact(own.run_id, ROW_HASHES_FILE))["hashes"] for own in (result, plain)]
        assert np.array_equal(*hashes)


def test_sparse_columns_of_test_files_are_kept(train, tmp_path):
    (tmp_path / "early.svm").write_text("".join(f"{2 * i} 1:{i}\n" for i in range(9)))
    (tmp_path / "late.svm").write_text("".join(f"{2 + 5 * i} 1:1 2:{i}\n" for i in range(9)))
    result = train(tmp_path / "early.svm", test=tmp_path / "late.svm", model="linear", refit=True)
    assert list(result.coefficients.values()) == pytest.approx([2, 5])
