"""--incremental gives the model of a full refit, whatever has become of the files."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pandas as pd
import pytest

import linfold

ROWS = 300


def day(seed, cities=("Oslo", "Paris"), kinds="abc", with_missing=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(3, 2, ROWS), "b": rng.normal(size=ROWS), "city": rng.choice(cities, ROWS)})
    signal = frame.a - 2 * frame.b + frame.city.str.len() + rng.normal(size=ROWS)
    frame["y"], frame["w"] = signal, rng.uniform(0.5, 2, ROWS)
    frame["kind"] = pd.qcut(signal + rng.normal(size=ROWS), len(kinds), list(kinds)).astype(str)
    return frame.assign(a=frame.a.mask(rng.random(ROWS) < with_missing)).round(6)


def put(folder, number, frame, suffix="csv"):
    getattr(frame, f"to_{suffix}")(folder / f"day{number}.{suffix}", index=False)


@pytest.fixture
def both(train, tmp_path):
    """Trains incrementally, checks the model against a full fit, and returns the result."""

    def run(data, tolerance=1e-10, **options):
        results, models = [], []
        for incremental in (True, False):
            results.append(train(data, incremental=incremental, save=tmp_path / ".model", **options))
            models.append(linfold.load(tmp_path / ".model").model)
        found, expected = (np.vstack([m.predictor.intercept, m.predictor.coef]) for m in models)
        assert models[0].encoder.terms == models[1].encoder.terms
        assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()
        assert results[0].rows | {"read": 0} == results[1].rows | {"read": 0}
        return results[0]

    return run


NUMBERS = {"target": "y", "drop": "kind", "weight": "w"}
CLASSES = {"target": "kind", "drop": "y,w"}


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("csv", NUMBERS),
        ("parquet", NUMBERS | {"alpha": "auto", "l1_ratio": 1}),
        ("csv", CLASSES | {"model": "lda", "multiclass": "ovo", "resample": "weights"}),
        ("parquet", CLASSES | {"model": "lda", "refit": True}),
    ],
)
def test_only_the_new_file_is_read(both, train, tmp_path, suffix, options):
    for number in range(3):
        put(tmp_path, number, day(number, with_missing=0.1 * number), suffix)
    assert train(tmp_path, incremental=True, **options).rows["read"] == 3 * ROWS
    put(tmp_path, 3, day(3, cities=("Athens", "Paris"), kinds="0ab", with_missing=0.3), suffix)
    result = both(tmp_path, **options)
    assert result.rows["read"] == ROWS and result.metrics
    assert any(note.startswith("Read 1 of 4 files") for note in result.notes)


def test_changed_and_removed_files_count_once(both, train, tmp_path):
    def files():
        return sorted(tmp_path.glob("*.csv"))  # as a shell lists them

    for number in range(3):
        put(tmp_path, number, day(number, cities=("Oslo", f"town {number}"), with_missing=0.2 * (number == 0)))
    first = train(files(), incremental=True, **NUMBERS)
    again = train(files(), incremental=True, **NUMBERS)
    assert (again.rows["read"], again.passes) == (0, 0)
    assert again.coefficients == pytest.approx(first.coefficients, rel=1e-12)
    put(tmp_path, 1, day(10))
    (tmp_path / "day0.csv").unlink()
    assert both(files(), **NUMBERS).rows["read"] == ROWS


def test_files_are_read_again_where_their_summaries_cannot_follow(both, train, tmp_path):
    options = NUMBERS | {"min_level_count": 150, "degree": 2}
    put(tmp_path, 0, day(0, cities=("Oslo",)))
    put(tmp_path, 1, day(1, cities=("Oslo", "Rome", "Bern")))
    put(tmp_path, 2, day(2, cities=("Oslo",), with_missing=0.2))
    train(tmp_path, incremental=True, **options)
    put(tmp_path, 3, day(3, cities=("Rome",)))  # Rome leaves the pool, and the mean that fills a and a² moves
    assert both(tmp_path, **options).rows["read"] == 3 * ROWS


def test_a_likelihood_starts_from_the_last_model(both, train, tmp_path):
    options = CLASSES | {"solver": "newton"}
    for number in range(8):
        put(tmp_path, number, day(number))
    first = train(tmp_path, incremental=True, **options)
    put(tmp_path, 8, day(8)[:30])
    result = both(tmp_path, 1e-6, **options)
    assert result.passes <= first.passes - 3 and result.rows["read"] == 8 * ROWS + 30


def test_a_label_that_becomes_the_rarer_is_not_added_to_its_opposite(both, train, tmp_path):
    def labelled(frame, share):
        return frame.assign(u=np.where(frame.y < frame.y.quantile(share), "cat", "dog"), v=frame.b > frame.w - 1)

    options = {"target": "u,v", "features": "a,b", "model": "lda"}
    put(tmp_path, 0, labelled(day(0), 0.4))
    train(tmp_path, incremental=True, **options)
    put(tmp_path, 1, labelled(day(1), 0.9))
    both(tmp_path, **options)


def test_a_hole_in_test_rows_matters_only_to_a_refit(both, train, tmp_path):
    (folder := tmp_path / "days").mkdir()
    put(folder, 0, day(0))
    put(tmp_path, "test", day(9, with_missing=0.1))
    options = NUMBERS | {"test": tmp_path / "daytest.csv"}
    for refit in (False, True):
        train(folder, incremental=True, refit=refit, **options)
    put(folder, 1, day(1))
    assert both(folder, **options).rows["read"] == 2 * ROWS  # the new file and the test file
    put(folder, 2, day(2, with_missing=1))
    both(folder, refit=True, **options)


def test_a_url_without_a_version_is_always_read(both, train):
    class Export(BaseHTTPRequestHandler):
        rows = day(0)

        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.rows.to_csv(index=False).encode())

    with HTTPServer(("127.0.0.1", 0), Export) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/export.csv"
        train(url, incremental=True, **NUMBERS)
        Export.rows = day(1)
        assert both(url, **NUMBERS).rows["read"] == ROWS
        server.shutdown()
