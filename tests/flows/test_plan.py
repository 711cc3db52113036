"""From a job and its target to candidates and recipes. No server is needed."""

import pytest

from linfold import Job
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import TargetColumn
from linfold.core.recipe import Penalty, Rebalance
from linfold.errors import InputError
from linfold.flows.planning.candidates import candidates_of
from linfold.flows.planning.matrices import read_code, read_costs
from linfold.flows.planning.recipes import metric_of, recipe_of, split_of

TEXT = TargetColumn(name="y", kind="text", labels=("a", "b", "c"))
BINARY = TargetColumn(name="y", kind="integer", labels=(-1, 1))
GRADES = TargetColumn(name="y", kind="integer", labels=(1, 2, 3))
COUNTS = TargetColumn(name="y", kind="integer", labels=tuple(range(31)))
REAL = TargetColumn(name="y", kind="float")


def plan(target, **options):
    job = Job(data="rows.csv", target="y", **options)
    return job, candidates_of(job, [target])


@pytest.mark.parametrize(
    ("target", "options", "name", "on_classes"),
    [
        (TEXT, {}, "logistic", True),
        (BINARY, {}, "logistic", True),
        (REAL, {}, "linear", False),
        (COUNTS, {}, "linear", False),
        (REAL, {"resample": "none"}, "linear", False),
        (GRADES, {"resample": "smote"}, "logistic smote", True),
        (GRADES, {"categorical": "y"}, "logistic", True),
        (GRADES, {"model": "linear"}, "linear", False),
        (GRADES, {"model": "linear", "multiclass": "ovo"}, "linear ovo", True),
        (BINARY, {"exposure": "years"}, "glm poisson", False),
        (BINARY, {"link": "probit"}, "glm binomial", True),
        (REAL, {"family": "gamma"}, "glm gamma", False),
        (TEXT, {"normal": "a"}, "anomaly", True),
    ],
)
def test_choosing_the_model(target, options, name, on_classes):
    [candidate] = plan(target, **options)[1]
    assert (candidate.name, candidate.on_classes) == (name, on_classes)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (GRADES, {}, "--model logistic or --model linear"),
        (TEXT, {"family": "gamma"}, "needs numbers"),
        (TargetColumn(name="y", labels=tuple(n / 7 for n in range(99))), {"resample": "smote"}, "not classes"),
        (TEXT, {"neighbors": 5}, "--neighbors .* --resample smote"),
        (TEXT, {"model": "lda", "alpha": 1}, "--alpha does not apply to lda"),
        (TEXT, {"code": "dense", "multiclass": "ovo"}, "--multiclass ecoc"),
        (TEXT, {"robust": True}, "--alpha 0"),
        (TEXT, {"model": "anomaly,lda"}, "cannot be compared"),
        (REAL, {"l1_ratio": 1}, "--l1-ratio .* penalty"),
        (REAL, {"standardize": False}, "--no-standardize"),
        (REAL, {"family": "poisson", "power": 1.2}, "tweedie"),
        (REAL, {"family": "gamma", "resample": "smote"}, "--resample .* classifier"),
        (REAL, {"model": "linear", "solver": "gd"}, "--solver"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(target, options, message):
    with pytest.raises(InputError, match=message):
        plan(target, **options)


def test_each_candidate_gets_only_the_options_meant_for_it():
    job, candidates = plan(
        TEXT, model="logistic,lda", resample="none,smote", neighbors=3, shrinkage=0.5, priors="c=2,a=1,b=1"
    )
    plain, _, _, lda = (recipe_of(job, candidate, DesignInfo(classes=TEXT.labels)) for candidate in candidates)
    assert (plain.penalty, plain.rebalance, plain.shrinkage) == (
        Penalty((1.0,), per_weight=True, standardize=True),
        Rebalance(),
        None,
    )
    assert (lda.penalty, lda.rebalance, lda.shrinkage) == (Penalty(), Rebalance("smote", neighbors=3), 0.5)
    assert lda.priors == (0.25, 0.25, 0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.2, 0, False)),
        ({"alpha": "auto", "test": "other.csv"}, (0, 5, False)),
        ({"alpha": "0.1,1", "cv": 3}, (0.2, 3, False)),
        ({"threshold": "f1"}, (0.2, 0, True)),
        ({"threshold": "prior", "test_size": 0}, (0, 0, False)),
        ({"model": "lda,logistic"}, (0.2, 0, True)),
    ],
)
def test_whatever_must_be_chosen_gets_validation_rows(options, expected):
    split = split_of(*plan(BINARY, **options))
    assert (split.test_size, split.cv, split.holdout) == expected


def test_deviances_of_different_families_are_not_compared():
    assert metric_of(*plan(REAL, model="linear,glm", family="gamma")) == "rmse"
    with pytest.raises(InputError, match="scale"):
        metric_of(*plan(REAL, model="linear,glm", family="gamma", metric="deviance"))


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n5,0\n",
        "0 1\n5  0",
        "\ufeff0;1\r\n\r\n5;0\r\n;\r\n",
        "yes,no\n0,5\n1,0\n",
        "yes\t5\t0\nno\t0\t1\n",
        ",yes,no\nno,1,0\nyes,0,5\n",
        "\tyes\tno\nno\t1\t0\nyes\t0\t5\n",
    ],
)
def test_a_cost_matrix_reads_the_same_however_it_is_laid_out(tmp_path, text):
    (tmp_path / "costs").write_text(text, newline="")
    assert read_costs(str(tmp_path / "costs"), ("no", "yes")) == ((0, 1), (5, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [("1,-1\n", "1 rows"), ("1,-1\n-1\n", "differ in length"), ("1,x\n-1,1\n", "'x'"), ("no,1\nno,-1\n", "twice")],
)
def test_a_malformed_matrix_is_refused(tmp_path, text, message):
    (tmp_path / "code").write_text(text)
    with pytest.raises(InputError, match=message):
        read_code(str(tmp_path / "code"), ("no", "yes"))
