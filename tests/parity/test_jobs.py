"""One model, however it is asked for, run, stored or served."""

from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client

import linfold as lf
from tests.parity.cases import add_terms, answers, assert_same, generate

pytestmark = pytest.mark.filterwarnings("ignore:.* has levels unseen in training")

SAMPLERS = ("weights", "under", "over", "easy-ensemble", "smote", "borderline-smote")


@pytest.fixture
def run(train, tmp_path, request):
    """Trains a case's job, one time in four on two worker processes, and gives the result and the saved model."""

    def run(case, data, **options):
        if case.chance(0.25):
            options["scheduler"] = request.getfixturevalue("dask_cluster").scheduler_address
        print(case, options)
        result = train(data, save=tmp_path / "job.model", **case.roles | case.model | options)
        return result, lf.load(tmp_path / "job.model")

    return run


def write_split(case, folder):
    """The data, and the options that hold some of it out."""
    form, files = case.pick("csv", "parquet"), case.pick(1, 3)
    split = case.pick({"test_size": 0.3}, {"cv": 3}, {"time": "t"}, {"group": "entity"}, "files")
    if split != "files":
        return case.write(case.rows, folder / "data", files, form), split
    early = int(0.8 * len(case.rows))
    test = case.write(case.rows[early:], folder / "test", 1, form)
    return case.write(case.rows[:early], folder / "data", files, form), {"test": test}


def add_what_only_jobs_have(case, samplers):
    if "standardize" in case.model:
        case.model["standardize"] = case.chance(0.7)
    if case.classifies:
        case.model["resample"] = case.pick(*samplers)
        case.model["ratio"] = None if case.model["resample"] is None else case.pick(None, 0.7)
        case.model["threshold"] = case.pick(None, "prior")


def test_job_equals_estimator_equals_saved_file_equals_served_model(case_seed, run, mlflow, tmp_path, request):
    case = add_terms(generate(case_seed))
    data, split = write_split(case, tmp_path)
    refit = not split.keys() & {"time", "test"} or case.chance(0.5)
    result, saved = run(case, data, refit=refit, **split)
    expected = saved.predict_frame(case.new)
    assert_same(mlflow.pyfunc.load_model(result.model_uri).predict(case.new), expected, 1e-12)

    trained = case.rows if refit else case.rows[: result.rows["train"]]
    with Client(request.getfixturevalue("dask_cluster")) if case.chance(0.25) else nullcontext():
        case.estimator.fit(lf.read(trained, **case.roles))
        own = answers(case.estimator, case.new)
    assert_same(own, expected)
    case.estimator.save(tmp_path / "estimator.model")
    assert_same(lf.load(tmp_path / "estimator.model").predict_frame(case.new), own, 1e-12)


def test_errors_and_intervals_are_the_same_in_a_job_and_an_estimator(case_seed, run, tmp_path):
    case = add_terms(generate(case_seed, ("glm", "log-linear")), smooth=False)
    if case.model.pop("alpha", None):
        del case.model["l1_ratio"], case.model["standardize"]
        case.estimator.set_params(alpha=0)
    case.rows["period"] = case.rows.t // 20
    case.roles["cluster"] = case.pick("entity", ["entity", "period"])
    if "g" in case.rows and case.chance(0.5):
        case.roles["hash"] = {"g": 3}
    data, split = write_split(case, tmp_path)
    refit = not split.keys() & {"time", "test"} or case.chance(0.5)
    result, saved = run(case, data, refit=refit, **split)
    case.estimator.fit(lf.read(case.rows if refit else case.rows[: result.rows["train"]], **case.roles))
    pd.testing.assert_frame_equal(saved.summary(), case.estimator.summary(), rtol=1e-4, atol=1e-5)
    found = saved.predict_frame(case.rows[:40], interval=0.9)[["lower", "upper"]]
    assert_same(found, pd.DataFrame(case.estimator.predict_interval(case.rows[:40], 0.9)))


def test_a_refit_equals_no_hold_out(case_seed, run, mlflow, tmp_path):
    case = generate(case_seed, ("logistic", "linear", "lda", "glm", "logistic", "anomaly", "log-linear"))
    add_what_only_jobs_have(add_terms(case), (None, *SAMPLERS))
    data, split = write_split(case, tmp_path)
    if "g" in case.rows and case.chance(0.3):
        case.roles["max_levels"] = 3
    choices = {"alpha": "0.1,0.01,0.001"} if "standardize" in case.model and case.chance(0.5) else {}
    if case.classifies and case.rows.y.nunique() == 2 and case.chance(0.5):
        choices["threshold"] = case.pick("f1", "balanced_accuracy")
    result, refitted = run(case, data, refit=True, incremental=case.chance(0.3), **split | choices)
    chosen = {"alpha": result.alpha, "threshold": mlflow.get_run(result.run_id).data.metrics.get("threshold")}
    _, whole = run(
        case, case.write(case.rows, tmp_path / "all"), test_size=0, **{name: chosen[name] for name in choices}
    )
    assert refitted.model.encoder.terms == whole.model.encoder.terms
    assert refitted.model.encoder.fills == pytest.approx(whole.model.encoder.fills, rel=1e-12)
    assert_same(refitted.predict_frame(case.new), whole.predict_frame(case.new))


def test_weights_equal_repeated_rows(case_seed, run, tmp_path):
    case = generate(case_seed, ("logistic", "lda", "glm", "logistic", "linear", "log-linear", "anomaly"), counts=True)
    add_what_only_jobs_have(add_terms(case, smooth=False), SAMPLERS)
    early, refit = case.pick(len(case.rows), 300), case.chance(0.5)

    def trained(rows, name, **options):
        """Test files are the one split that deals the same rows, however often each is written."""
        test = rows[rows.t >= early]
        split = {"test": case.write(test, tmp_path / f"{name}-test"), "refit": refit} if len(test) else {"test_size": 0}
        return run(case, case.write(rows[rows.t < early], tmp_path / name, case.pick(1, 3)), **split | options)

    result, weighted = trained(case.rows, "counts")
    expected, model = trained(case.rows.loc[case.rows.index.repeat(case.rows.weight)], "each", weight=None)
    assert_same(weighted.predict_frame(case.new), model.predict_frame(case.new))
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-4)


@pytest.mark.parametrize("name", ["anomaly", "poisson"])
def test_a_released_job_file_trains_the_model_that_it_did(home, name):
    path = Path(__file__).parents[1] / "stored" / "1" / f"{name}.toml"
    found = lf.load(lf.train(lf.Job.from_file(path)).model_uri).predict_frame(pd.read_csv(path.with_name("rows.csv")))
    assert_same(found, pd.read_csv(path.with_suffix(".csv")))
