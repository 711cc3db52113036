"""The report: what it holds for each kind of model, and what a browser makes of it."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from markdown_it import MarkdownIt
from matplotlib.path import Path
from playwright.sync_api import sync_playwright
from sklearn.metrics import confusion_matrix, roc_auc_score

import linfold
from linfold.flows.report.chart import BOTTOM, LEFT, RIGHT, TOP, Axis, contours
from linfold.flows.report.page import Report

COLUMN, OTHER = "<b>x</b> | *y* [z](w)", "=1+1 `好瓜` &amp;"
YES, NO = "<img src=x>", '"no" _a_'
CLASS_CARDS = {"Class balance", "Confusion matrix", "ROC curve", "Precision and recall", "Lift"}
TERM_CARDS = {"Effects", "Actual against expected", "Coefficients"}
REGRESSION_CARDS = TERM_CARDS | {"Residuals", "Actual against predicted", "Lift"}


def cards_in(path):
    """By title. The body is well-formed XML, or this fails."""
    body = ElementTree.fromstring(re.search("<body>.*</body>", path.read_text(), re.DOTALL)[0])
    return {card.findtext("h2"): card for card in body.iter("section")}


def cells(card):
    return [["".join(cell.itertext()) for cell in row] for row in card.iterfind(".//tbody/tr")]


def numbers(texts):
    return [float(word.replace("−", "-")) for text in texts for word in text.split(" to ")]


def shares(path):
    """The points of a mark, from 0 to 1 along each axis."""
    pixels = np.array(re.findall(r"([\d.]+),([\d.]+)", path.get("d")), float)
    return (pixels - [LEFT, BOTTOM]) / [RIGHT - LEFT, TOP - BOTTOM]


@pytest.fixture(scope="module")
def odd(home, tmp_path_factory):
    """An unpenalised logistic fit of two features, whose names and labels look like markup."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("odd") / "rows.parquet"
    frame = pd.DataFrame(rng.normal(size=(600, 2)), columns=[COLUMN, OTHER])
    frame["y"] = np.where(2 * frame[COLUMN] - frame[OTHER] + rng.logistic(size=600) > 1, YES, NO)
    frame.to_parquet(path)
    job = linfold.Job(data=[path], target="y", alpha=0, test_size=0, experiment="odd")
    return frame, path, linfold.train(job)


def test_numbers_and_curves_are_those_of_the_model(odd, artifact):
    frame, _, result = odd
    cards, truth = cards_in(artifact(result.run_id, "report.html")), frame["y"] == YES
    expected = sm.Logit(truth, sm.add_constant(frame[[COLUMN, OTHER]])).fit(disp=0)

    for row, term in zip(cells(cards["Coefficients"]), [COLUMN, OTHER, "const"], strict=True):
        coef, (low, high) = expected.params[term], expected.conf_int().loc[term]
        wanted = [coef, low, high, *np.exp([coef, low, high])]
        assert numbers([*row[2:4], *row[5:]]) == pytest.approx(wanted, rel=1e-3)
    confusion = [numbers(row[1:]) for row in cells(cards["Confusion matrix"])]
    assert confusion == confusion_matrix(truth, expected.predict() > 0.5).tolist()
    x, y = shares(cards["ROC curve"].find(".//path[@class='line']")).T
    assert np.trapezoid(y, x) == pytest.approx(roc_auc_score(truth, expected.predict()), abs=2e-3)
    stated, seen = shares(cards["Calibration"].find(".//path[@class='line']")).T
    assert np.ptp(stated) > 0.8 and np.abs(stated - seen).mean() < 0.1


def test_prefects_summary_keeps_names_as_text(odd, prefect):
    query = {"flow_runs": {"id": {"any_": [odd[2].flow_run_id]}}, "artifacts": {"key": {"any_": ["report"]}}}
    [summary] = prefect.request("POST", "/artifacts/filter", json=query)
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(summary['data'])}</p>")
    assert f"positive class: {YES}" in [item.text for item in page.iter("li")]
    assert ["roc_auc", f"{odd[2].metrics['train_roc_auc']:.4f}"] in cells(page)
    [link] = page.iter("a")
    assert link.get("href").partition("?")[0].endswith(f"{odd[2].run_id}/artifacts/report.html")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser(odd, artifact):
    _, _, result = odd
    address, requests = artifact(result.run_id, "report.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert requests == [address]
        assert all(text in page.inner_text("main") for text in (COLUMN, OTHER, YES, NO))
        assert page.locator("b, img, a, script").count() == 0

        # As drawn, the core of each class's density lies in that class's region.
        inside = page.locator("section", has_text="Decision boundary").evaluate(
            """card => [...card.querySelectorAll(".density:not(.inner)")].map(outer => {
                const colour = outer.getAttribute("fill"), region = card.querySelector(`.region[fill="${colour}"]`);
                const core = [...card.querySelectorAll(`.inner[fill="${colour}"]`)].pop(), box = core.getBBox();
                const there = region.getScreenCTM().inverse().multiply(core.getScreenCTM());
                const centre = new DOMPoint(box.x + box.width / 2, box.y + box.height / 2);
                return region.isPointInFill(centre.matrixTransform(there));
            })"""
        )
        assert inside == [True, True]

        for width in (360, 1240):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert all(chart.bounding_box()["height"] > 150 for chart in page.locator(".chart").all())


@pytest.mark.parametrize(
    ("data", "options", "titles"),
    [
        (
            "sample:diabetes",
            {"features": "bmi", "degree": 3, "alpha": "0,0.1,10"},
            REGRESSION_CARDS | {"Fitted curve", "Validation curve", "Penalty path", "Joint tests"},
        ),
        ("sample:diabetes", {"family": "gamma"}, TERM_CARDS | {"Lift", "Lorenz curve", "Loss per pass"}),
        ("sample:diabetes", {"target": "bmi,bp", "alpha": 1e9, "l1_ratio": 1}, REGRESSION_CARDS - {"Lift"}),
        ("sample:wine", {"model": "lda"}, CLASS_CARDS | TERM_CARDS | {"Calibration", "LDA projection"}),
        ("sample:cancer", {"model": "anomaly", "normal": "benign"}, CLASS_CARDS | {"Distances"}),
    ],
)
def test_each_model_gets_the_plots_that_apply(train, artifact, data, options, titles):
    path = artifact(train(data, **options).run_id, "report.html")
    assert cards_in(path).keys() - {"Notes"} == titles | {"Scores", "Data and run"}
    assert not re.search(r"\b(nan|inf)\b", path.read_text())


def test_a_comparison_has_a_leaderboard_and_each_candidate_a_report(train, artifact):
    result = train("sample:wine", model="lda", multiclass="native,ovo", resample="under")
    ranked = cells(cards_in(artifact(result.run_id, "report.html"))["Leaderboard"])
    assert [row[0] for row in ranked] == [one.name for one in result.candidates]

    ovo = next(one for one in result.candidates if "ovo" in one.name)
    cards = cards_in(artifact(ovo.run_id, "report.html"))
    assert [row[2:] for row in cells(cards["Class balance"])] == [["47", "38"], ["57", "38"], ["38", "38"]]
    assert [len(row.findall(".//path[@d]")) for row in cards["Code matrix"].iterfind(".//tbody/tr")][:3] == [1, 2, 1]


def test_an_evaluation_shows_drift(odd, artifact, tmp_path):
    frame, _, trained = odd
    frame.assign(**{OTHER: frame[OTHER] + 2 * frame[OTHER].std(ddof=0)}).to_parquet(tmp_path / "moved.parquet")
    result = linfold.evaluate(trained.model_uri, linfold.Job(data=[tmp_path / "moved.parquet"], experiment="odd"))
    cards = cards_in(artifact(result.run_id, "report.html"))
    assert cards.keys() >= {"Confusion matrix", "Calibration", "Decision boundary"}
    feature, _, *drift, psi = cells(cards["Drift"])[1]
    assert (feature, numbers(drift)) == (OTHER, [2, 1]) and float(psi) > 1


def test_a_large_run_draws_a_bounded_sample_that_shows_rare_classes(train, artifact, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100_000, 2)), columns=["a", "b"]).assign(y=np.arange(100_000) < 40)
    frame.to_parquet(tmp_path / "rows.parquet")
    run_id = train(tmp_path / "rows.parquet", target="y", model="lda").run_id
    card = cards_in(artifact(run_id, "report.html"))["Decision boundary"]
    assert [mark.findtext("title") for mark in card.iterfind(".//path[@class='density']")] == ["False", "True"]
    assert 1000 < int(re.search(r"Density of ([\d,]+) rows", card.findtext("p"))[1].replace(",", "")) < 2000
    assert artifact(run_id, "passes.txt").read_text().split()[-2:] == ["moments", "scores"]


def test_a_density_holds_its_share_of_the_rows_and_shows_no_lone_one():
    x, noise = np.random.default_rng(0).normal(size=(2, 1500)) * 0.06
    points = np.column_stack([np.r_[0.5 + x, 0.1, 0.9, 0.9], np.r_[0.5 + x + noise / 2, 0.9, 0.1, 0.1]])
    levels = [[Path(ring) for ring in rings] for rings in contours(*points.T)]
    inside = np.array([np.any([ring.contains_points(points) for ring in rings], axis=0) for rings in levels])
    assert inside.mean(axis=1) == pytest.approx([0.95, 0.8, 0.55, 0.25], abs=0.12)  # smoothing widens them
    assert not inside[:, -3:].any()
    assert not contours(*points[:4].T)


@pytest.mark.parametrize("options", [{"features": "bmi"}, {"target": "sex", "features": "bmi,bp", "model": "lda"}])
def test_no_plot_draws_a_row(train, artifact, options):
    cards = cards_in(artifact(train("sample:diabetes", **options).run_id, "report.html"))
    assert sum(card.find(".//path[@class='density']") is not None for card in cards.values()) in (1, 3)
    dots = [len(shares(mark)) for card in cards.values() for mark in card.iterfind(".//path[@class='points']")]
    assert max(dots) <= 12  # the means of groups


def test_a_run_that_scored_no_rows_has_a_report():
    report = Report("linear", "y in rows.csv", {"rows": "10 train"}, {}, [], [])
    assert "10 train" in report.html() and "Scores" not in report.html() and "|" not in report.markdown()


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("values", [[0, 0], [7, 7], [4e9, 4e9 + 3], [1e-300, 1e-290], [0.3, 20], [np.nan, np.inf]])
def test_any_values_get_distinct_ticks(values, is_log):
    ticks = Axis.around("", values, is_log).ticks()
    assert 2 <= len(set(ticks.values())) == len(ticks) <= 7
