"""A caller in Python is told of keywords, never of command-line flags, and users' own text is left alone."""

import ast
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

import linfold as lf
from linfold.estimators.messages import keywords_for
from linfold.keywords import Keywords

X, Y = np.arange(8.0)[:, None], np.arange(8) > 3


@pytest.mark.parametrize(
    ("estimator", "spelling"),
    [
        (lf.LogisticRegression(C=np.inf), "C="),
        (lf.OneVsRestClassifier(lf.LogisticRegression(C=np.inf)), "C="),
        (lf.GLM("binomial"), "alpha="),
        (lf.LogisticRegression(max_iter=1), "max_iter="),
    ],
)
def test_a_warning_names_the_estimators_own_parameter(estimator, spelling):
    with pytest.warns(ConvergenceWarning, match=spelling) as caught:
        estimator.fit(X, Y)
    assert "--" not in str(caught[0].message)


def test_errors_and_notes_keep_file_names_columns_and_cells(tmp_path):
    (path := tmp_path / "it's --drop me.csv").write_text("a --alpha,y\n" + "1.5,2\n2.5,3\n" * 3000 + "1 --x,4\n")
    with pytest.raises(lf.InputError, match="na_values=") as caught:
        lf.Ridge().fit(lf.read(path, "y"))
    assert all(own in str(caught.value) for own in (path.name, "'a --alpha'", "'1 --x'"))
    assert str(caught.value).count("--") == 3

    rows = pd.DataFrame({"--id": [f"user{n}" for n in range(300)], "x": np.arange(300.0) % 7, "y": 1.5})
    (note, *_) = lf.Ridge().fit(lf.read(rows, "y")).notes_
    assert "'--id'" in note and "categorical=" in note and note.count("--") == 1


def test_every_way_in_is_covered():
    rows = pd.DataFrame({"x": [1.0, 2, 4], "g": list("aab"), "y": [1.0, 2, 3]})
    gaps = rows.assign(x=[1, None, 2])
    model = lf.Ridge().fit(reading := lf.read(rows, "y", missing="error"))
    calls = [
        lambda: lf.Ridge().fit(gaps[["x", "g"]], gaps.y),
        lambda: lf.Ridge().partial_fit(lf.read(gaps, "y", missing="error")),
        lambda: model.predict(gaps),
        lambda: model.predict(lf.read(gaps, "y")).compute(),
        lambda: model.score(lf.read(gaps, "y")),
        lambda: lf.Ridge().fit(lf.read(rows, "g")),
        lambda: lf.SMOTE().fit_resample(lf.read(gaps, "g", missing="error")),
    ]
    assert model.score(reading) > 0
    for call in calls:
        with pytest.raises(lf.InputError) as caught:
            call()
        assert "--" not in str(caught.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Drop such rows with --missing drop.", 'Drop such rows with missing="drop".'),
        ("Give --decimal . or --decimal , (--skip-rows 2)", 'Give decimal="." or decimal="," (skip_rows=2)'),
        ("The rows' column \"it's --a\" needs --new-option.", "The rows' column \"it's --a\" needs new_option=."),
        ("Raise --alpha, or use --alpha 0.", "Lower C=, or use C=np.inf."),
        ("a--b.csv has --- in it", "a--b.csv has --- in it"),
    ],
)
def test_spellings(message, expected):
    assert (
        Keywords(keywords_for(lf.LogisticRegression(), lf.read(pd.DataFrame({"x": [1]}))).phrases)(message) == expected
    )


def test_no_message_of_the_lower_layers_keeps_a_flag():
    package, respelled = Path(lf.__file__).parent, keywords_for(lf.LogisticRegression(), None)
    trees = (ast.parse(path.read_text()) for layer in ("core", "datasets") for path in (package / layer).rglob("*.py"))
    texts = [
        n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str)
    ]
    assert any("--na-values" in text for text in texts)
    assert not [text for text in texts if re.search("--[a-z]", respelled(text))]


@pytest.mark.parametrize("base", [lf.LogisticRegression(), lf.Ridge()])
def test_a_fan_out_names_once_the_columns_that_are_constant_in_all_its_rows(base):
    y = np.arange(120) % 4
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["varies", "in_0", "in_1"])
    X = X.assign(in_0=X.in_0 * (y == 0), in_1=X.in_1 * (y == 1), never=7.0)
    notes = lf.OneVsOneClassifier(base).fit(X, y).notes_
    assert notes == ["Constant in the training rows, so given a coefficient of 0: 'never'."]
