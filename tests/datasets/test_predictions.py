"""Raw rows in, the user's own labels out, in order, and a whole file or none."""

import csv
import gzip
import resource
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import linfold
from linfold import InputError
from linfold.core import engine
from linfold.core.recipe import Penalty
from linfold.datasets import predictions
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame, write_predictions
from linfold.errors import LinfoldError
from tests.datasets.support import load, people

PEOPLE = people()
PRICED = PEOPLE.assign(y=lambda f: 2 * f.age + f.city.map({"Paris": 10, "New York": 20, "Besançon": 60}))


@pytest.fixture(scope="module")
def model():
    return load(PRICED).model()


def predict(model, data, out, **settings):
    return write_predictions(model, open_for(model.encoder, data), out, **settings)


@pytest.mark.parametrize("labels", [[10, 50, 20], [0, 2], [-1, 1], [False, True], ["好瓜", "<b>", "a,b"], [0.5, 1.0]])
@pytest.mark.parametrize("out", ["out.csv", "out.parquet", "out.tsv.gz"])
def test_labels_come_back_in_their_own_type(write, tmp_path, cut_into, labels, out):
    cut_into(200)
    y = np.arange(60) % len(labels)
    frame = pd.DataFrame({"x": y + np.random.default_rng(0).normal(0, 0.4, 60), "y": np.array(labels)[y]})
    path = write(frame.to_csv(index=False))
    predict(load(path, classes=True).model(), path, tmp_path / out)
    sep = "\t" if "tsv" in out else ","
    result = pd.read_parquet(tmp_path / out) if "parquet" in out else pd.read_csv(tmp_path / out, sep=sep)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(frame[["x"]], y)
    assert result.prediction.tolist() == [labels[index] for index in reference.predict(frame[["x"]])]
    assert result.prediction.dtype == frame.y.dtype
    probabilities = result[[f"probability_{label}" for label in labels]].to_numpy()
    assert probabilities == pytest.approx(reference.predict_proba(frame[["x"]]), abs=0.02)


def test_columns_and_levels_match_by_name_and_value(model):
    rows = PRICED.iloc[::-1, ::-1].assign(extra="?").astype({"city": pd.CategoricalDtype(PRICED.city.unique())})
    result = predict_frame(model, rows.drop(columns="y"))
    assert result.index.equals(rows.index)
    assert result.prediction.tolist() == pytest.approx(rows.y.tolist())
    assert predict_frame(model, rows[:1]).prediction.tolist() == pytest.approx(rows.y[:1].tolist())
    assert predict_frame(model, rows[:0]).shape == (0, 1)
    with pytest.raises(InputError, match="has no column 'age'"):
        predict_frame(model, rows.drop(columns="age"))


def test_unseen_levels_and_new_gaps_get_training_means(model, write, tmp_path):
    written = predict(model, write("income,age,city\n1,30,Rome\n1,,Paris\n,,\n"), tmp_path / "out.csv")
    effect = (PRICED.y - 2 * PRICED.age).mean()
    expected = [60 + effect, 2 * PRICED.age.mean() + 10, PRICED.y.mean()]
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx(expected)
    assert (written.rows, written.unseen) == (3, {"city": 2})


def test_kept_columns_are_verbatim_and_formulas_stay_text(model, write, tmp_path):
    ids = ["007", "1.50", "-5", "-1e-5", "NA", " a ", 'say "hi",\nthen', "-", "A+", "=1+1", "@SUM(A1)", "-2+3"]
    path = write(PRICED[: len(ids)].assign(**{"=id": ids}).to_csv(index=False))
    written = predict(model, path, tmp_path / "out.csv", keep=["=id"])
    with open(tmp_path / "out.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["'=id", *ids[:-3], "'=1+1", "'@SUM(A1)", "'-2+3"]
    assert "3 cells" in written.notes[0]
    predict(model, path, tmp_path / "out.parquet", keep=["=id"])
    assert pd.read_parquet(tmp_path / "out.parquet")["=id"].tolist() == ids


def test_a_model_of_a_file_without_a_header_reads_such_files(write, tmp_path):
    model = load(write(PRICED.to_csv(index=False, header=False)), columns=list(PRICED)).model()
    features = PRICED.drop(columns="y")
    for frame, header in ((PRICED, False), (features, False), (features.iloc[:, ::-1], True)):
        predict(model, write(frame.to_csv(index=False, header=header), "new.csv"), tmp_path / "out.csv")
        assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx(PRICED.y.tolist())


def test_exposure_is_needed_again():
    frame = pd.DataFrame({"c": ["a", "a", "b", "b"], "years": [1, 3, 2, 2], "y": [1, 7, 1, 1]})
    model = load(frame, exposure="years").model("glm", family="poisson")
    assert predict_frame(model, frame).prediction.tolist() == pytest.approx([2, 6, 1, 1], rel=1e-5)
    with pytest.raises(InputError, match="has no column 'years'"):
        predict_frame(model, frame[["c"]])


def test_several_targets_projections_and_anomalies():
    frame = PEOPLE.assign(old=PEOPLE.age > 50, twice=2 * PEOPLE.age, half=PEOPLE.age / 2)
    outputs = predict_frame(load(frame, ["twice", "half"], features="age").model(), frame)
    assert outputs[["prediction_twice", "prediction_half"]].to_numpy() == pytest.approx(frame[["twice", "half"]])
    labels = predict_frame(load(frame, ["y", "old"], features="age").model("logistic", penalty=Penalty((0.01,))), frame)
    assert list(labels) == ["prediction_y", "prediction_old", "probability_y", "probability_old"]
    assert (labels.prediction_old == frame.old).mean() > 0.9
    assert set(labels.prediction_y) <= {"yes", "no"}

    projected = predict_frame(load(PEOPLE, features="age").model(), frame, keep=["age"], project=True)
    assert abs(projected.age.corr(projected.projection_1)) == pytest.approx(1)
    flagged = predict_frame(load(frame, None, features="age").model("anomaly"), pd.DataFrame({"age": [50, 500]}))
    assert flagged.prediction.tolist() == [False, True]
    assert flagged.score[1] == pytest.approx((500 - frame.age.mean()) ** 2 / frame.age.var(), rel=0.02)


def test_sparse_columns_that_training_never_saw_have_no_effect(write, tmp_path):
    model = load(write("1 1:1\n2 2:1\n0\n3 1:1 2:1\n", "train"), None).model()
    predict(model, write("0 2:2 9:5\n0 1:4\n", "new"), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx([4, 4])


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz"])
def test_workers_keep_the_order(model, tmp_path, cut_into, client, name):
    cut_into(200)
    PRICED.to_csv(tmp_path / name, index=False)
    predict(model, tmp_path / name, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx(PRICED.y.tolist())


def test_a_bad_row_leaves_the_old_output(model, write, tmp_path, cut_into):
    cut_into(200)
    out, path = write("old", "out.csv"), write(PRICED.to_csv(index=False) + "1,old,Paris,2\n")
    with pytest.raises(InputError, match="row 61, column 'age': 'old'"):
        predict(model, path, out)
    for where, message in ((path, "also the input"), (tmp_path / "no/out.csv", "folder"), ("out.xlsx", r"\.parquet")):
        with pytest.raises(InputError, match=message):
            predict(model, path, where)
    assert (out.read_text(), set(tmp_path.iterdir())) == ("old", {out, path})


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_disk_without_room_leaves_nothing(model, tmp_path, out):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    predict_frame(model, PRICED)  # so that no kernel is compiled, and cached, under the limit
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(LinfoldError, match=rf"Cannot write .*{out}: File too large"):
            predict(model, PRICED, tmp_path / out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz"])
@pytest.mark.parametrize("size", [30, 10**6])
def test_blank_rows_are_predicted_between_records_but_not_after_them(model, write, tmp_path, cut_into, name, size):
    cut_into(size)
    text = b"id,income,age,city\r\n1,1,30,Paris\r\n" + b",,,\r\n" * 20 + b"2,1,40,\r\n" + b",,,\r\n" * 50
    assert predict(model, write(gzip.compress(text) if "gz" in name else text, name), tmp_path / "out.csv").rows == 22


def test_columns_in_another_case_are_found(model, write, tmp_path):
    predict(model, write("City,AGE,Income\nParis,30,1\n"), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx([70])


def test_files_are_predicted_in_the_order_given_and_parts_by_number(model, write, tmp_path):
    names = ["z.csv", "parts/part.2.csv", "parts/part.10.csv", "a.csv"]
    paths = [write(f"income,age,city\n1,{age},Paris\n", name) for age, name in enumerate(names)]
    predict(model, [paths[0], tmp_path / "parts", paths[-1]], tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == pytest.approx([10, 12, 14, 16])


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_output_wider_than_its_input_is_never_held_whole(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"x": np.arange(3000) % 101, "y": [f"class {i % 20}" for i in range(3000)]})
    frame.to_csv(tmp_path / "data.csv", index=False)
    frame.to_parquet(tmp_path / "data.parquet")
    model, held, stream = load(frame).model(), [0], engine.stream

    def watched(partitions, purpose):
        held.extend(sum(item.rows for item in items) for items in engine.each(partitions, list, None))
        return stream(partitions, purpose)

    expected = predict_frame(model, frame)
    monkeypatch.setattr(predictions, "HELD_CELLS", 21 * 200)
    monkeypatch.setattr(engine, "stream", watched)
    predict(model, tmp_path / name, tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), expected)
    assert max(held) < 250


def test_a_loaded_model_predicts_from_files(tmp_path):
    rows = linfold.read(linfold.write_synthetic(tmp_path / "rows.parquet", 50, 3), "y")
    (fitted := linfold.LinearRegression().fit(rows)).save(tmp_path / "model")
    loaded, expected = linfold.load(tmp_path / "model"), fitted.predict(rows).compute()
    np.testing.assert_allclose(loaded.predict(rows), expected)
    np.testing.assert_allclose(loaded.predict_frame(rows).prediction, expected)


def test_many_small_files_are_read_once_for_a_fit_and_predicted_in_order(tmp_path):
    path = linfold.write_synthetic(tmp_path / "rows.parquet", 400, 3, files=40)
    frame, found = pd.read_parquet(path), load(path)
    written = write_predictions(found.model(), linfold.read(path).table, tmp_path / "out.parquet", ["y"])
    assert written.rows == 400 and pd.read_parquet(tmp_path / "out.parquet").y.equals(frame.y)
    shutil.rmtree(path)
    expected = linfold.LinearRegression().fit(frame.drop(columns="y"), frame.y).coef_
    np.testing.assert_allclose(found.model().predictor.coef[:, 0], expected)
