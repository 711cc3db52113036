import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from linfold.core import engine
from linfold.core.prediction import codes
from linfold.core.prediction.decoding import Decoder
from linfold.core.recipe import Penalty, Recipe
from linfold.core.training import train
from linfold.errors import InputError
from tests.core.building import UNIT_RIDGE, classification, counted, error, reference_theta, rows_of, theta, whole

BASES = {
    "logistic": (Recipe("logistic", UNIT_RIDGE), LogisticRegression(solver="newton-cholesky", tol=1e-13), 1e-6, 9),
    "lda": (Recipe("lda"), LinearDiscriminantAnalysis(), 1e-10, 1),
    "linear": (Recipe("linear", UNIT_RIDGE), RidgeClassifier(), 1e-10, 1),
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(
    ("multiclass", "code"),
    [("ovo", None), ("ovr", None), ("ecoc", "sparse"), ("ecoc", "dense"), ("ecoc", "exhaustive")],
)
def test_shared_passes_equal_separate_fits(base, multiclass, code):
    recipe, separate, tolerance, most_passes = BASES[base]
    x, y = classification(classes=5)
    x, y = x[np.argsort(y)], np.sort(y)
    fit, passes = counted(rows_of(x, y, 100, classes=True), replace(recipe, multiclass=multiclass, code=code))
    expected = [reference_theta(separate.fit(x[word[y] != 0], word[y][word[y] != 0])) for word in fit.predictor.code.T]
    assert error(theta(fit), expected) < tolerance
    assert passes <= most_passes


@pytest.mark.parametrize("base", ["logistic", "lda"])
def test_problems_go_in_groups_when_memory_is_short(base):
    rows, recipe = (
        rows_of(*classification(columns=12, classes=5), classes=True),
        replace(BASES[base][0], multiclass="ovo"),
    )
    roomy, few = counted(rows, recipe)
    with engine.limits("80kB"):
        tight, many = counted(rows, recipe)
    assert many > few
    assert error(theta(tight), theta(roomy)) < 1e-9


@pytest.mark.parametrize("kind", ["binary", "ternary"])
def test_published_decodings(shared, kind):
    case = json.loads((shared / "expected.json").read_text())["ecoc"][kind]
    decoder, margins = Decoder(np.array(case["matrix"])), 50.0 * np.array([case["test"]])
    assert decoder.distances(margins, "hamming")[0].tolist() == case["hamming"]
    assert decoder.distances(margins, "euclidean")[0] == pytest.approx(case["euclidean_squared"])
    for decoding in ("hamming", "euclidean", "loss"):
        assert f"C{decoder.scores(margins, decoding).argmax() + 1}" == case["predicted"]


def test_distances_follow_their_definitions_where_words_differ_in_length():
    code = np.array([[1, 1, 1, -1], [-1, 0, 0, 1], [0, -1, 0, 0], [1, 0, -1, 1]])
    margins = np.random.default_rng(0).normal(scale=3, size=(40, 1, 4))
    definitions = {
        "hamming": np.sum(1 - np.sign(margins) * code, axis=2) / 2,
        "euclidean": np.sum(np.where(code, np.tanh(margins / 2) - code, 1) ** 2, axis=2),
        "loss": np.mean(np.logaddexp(0, -margins * code), axis=2, where=code != 0),
    }
    for decoding, wanted in definitions.items():
        np.testing.assert_allclose(Decoder(code).distances(margins[:, 0], decoding), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("code", "tolerance"), [(codes.one_vs_one(5), 1e-12), (codes.one_vs_rest(5), 1e-12), (codes.exhaustive(5), 0.02)]
)
def test_coupling_recovers_consistent_probabilities(code, tolerance):
    truth = np.random.default_rng(0).dirichlet(np.ones(5), 50)
    margins = np.log((truth @ (code > 0)) / (truth @ (code < 0)))
    np.testing.assert_allclose(Decoder(code).probabilities(margins), truth, atol=tolerance)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(("classes", "length"), [(3, 100), (4, 1), (4, 2), (4, 3), (4, None), (7, 3), (26, 39)])
def test_random_codes_are_codes_for_any_seed(classes, length, dense):
    for seed in range(20):
        code = codes.checked(codes.random_code(classes, length, dense, seed), classes)
        opposed = (code[:, None] * code < 0).any(axis=2)
        assert (opposed | np.eye(classes, dtype=bool)).all()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, -1], [-1, 1]], "one row for each of the 3 classes"),
        ([[1, 2], [-1, 1], [1, -1]], "not 2"),
        ([[1, 1], [-1, 1], [1, 0]], "Column 2 .* both"),
        ([[1, 1], [-1, -1], [1, 1]], "Row 3 .* repeats row 1"),
        ([[1, -1, 1], [-1, 1, 1], [1, -1, -1]], "Column 2 .* mirrors column 1"),
    ],
)
def test_a_users_matrix_is_checked(matrix, message):
    with pytest.raises(InputError, match=message):
        codes.checked(np.array(matrix), 3)


@pytest.mark.parametrize("shrinkage", [None, 0.3, "auto"])
@pytest.mark.parametrize("classes", [2, 4])
def test_lda_matches_scikit_learn(shrinkage, classes):
    x, y = classification(90, 8, classes)
    x *= np.arange(1, 9)
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(x, y).predict_proba(x)
    rows = rows_of(x, y, 16, classes=True)
    found = train(rows, Recipe("lda", shrinkage=shrinkage)).predictor.predict(whole(rows)).probabilities
    np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("shape", [(200, 5), (20, 30)])
def test_lda_with_singular_scatter_and_priors_matches_scikit_learn(shape):
    x, y = classification(*shape, classes=3)
    x = np.column_stack([x, 3 * x[:, 0], np.ones(len(x))])
    expected, rows = LinearDiscriminantAnalysis(priors=[0.5, 0.3, 0.2]).fit(x, y), rows_of(x, y, classes=True)
    fit = train(rows, Recipe("lda", priors=(0.5, 0.3, 0.2)))
    assert error(theta(fit), reference_theta(expected)) < 1e-9
    assert error(np.abs(fit.predictor.project(whole(rows))), np.abs(expected.transform(x))) < 1e-9
    assert "rank" in fit.notes[0]


@pytest.mark.parametrize("as_levels", [False, True])
def test_lda_regularises_a_perfect_direction(as_levels):
    x, y = np.array([[0.0], [1], [1]]), [0, 1, 1]
    rows = rows_of(x[:, :0], y, classes=True, levels=pd.DataFrame(x)) if as_levels else rows_of(x, y, classes=True)
    fit = train(rows, Recipe("lda"))
    assert fit.predictor.predict(whole(rows)).value.tolist() == y
    assert "no" in fit.notes[0]
    assert "added to the within-class covariance" in fit.notes[0]


def test_lda_of_many_labels_takes_one_pass():
    x, y = classification(classes=4)
    labels = np.column_stack([y > 0, y % 2])
    fit, passes = counted(rows_of(x, labels), Recipe("lda"))
    assert error(theta(fit), [reference_theta(LinearDiscriminantAnalysis().fit(x, own)) for own in labels.T]) < 1e-10
    assert passes == 1


def test_too_wide_a_scatter_names_its_widest_column():
    x, y = classification()
    with engine.limits("8MB"), pytest.raises(InputError, match="600 come from column 'id'"):
        train(rows_of(x, y, classes=True, levels=pd.DataFrame({"id": range(600)})), Recipe("lda", Penalty()))


def test_anomalies_are_far_from_the_normal_rows():
    x, y = classification(1000, shares=[0.9, 0.1])
    x[y == 1] += 4
    rows, normal = rows_of(x, y, 64, classes=True), x[y == 0]
    prediction = train(rows, Recipe("anomaly", normal=0, contamination=0.05)).predictor.predict(whole(rows))
    centred = x - normal.mean(0)
    assert error(prediction.score, np.sum(centred @ np.linalg.inv(np.cov(normal.T, ddof=0)) * centred, 1)) < 1e-10
    assert prediction.value[y == 0].sum() == int(0.05 * len(normal))
    assert prediction.value[y == 1].mean() > 0.9
