"""scikit-learn's own checks of what an estimator must do."""

import subprocess
import sys
from unittest import SkipTest

import pytest
from sklearn.base import BaseEstimator
from sklearn.utils.estimator_checks import estimator_checks_generator

import linfold as lf

ESTIMATORS = [
    lf.LinearRegression(),
    lf.Ridge(),
    lf.Lasso(),
    lf.ElasticNet(),
    lf.RidgeCV(),
    lf.LassoCV(alphas=5, cv=3),
    lf.ElasticNetCV(alphas=5, cv=3),
    lf.LogLinearRegression(),
    lf.GLM("poisson", alpha=0.01),
    lf.PoissonRegressor(),
    lf.GammaRegressor(),
    lf.TweedieRegressor(power=1.5),
    lf.RidgeClassifier(),
    lf.LogisticRegression(),
    lf.LogisticRegressionCV(Cs=[0.1, 1], cv=2),
    lf.LinearDiscriminantAnalysis(),
    lf.GaussianAnomalyDetector(),
    lf.OneVsOneClassifier(lf.LogisticRegression()),
    lf.OneVsRestClassifier(lf.LogisticRegression()),
    lf.OutputCodeClassifier(lf.LogisticRegression()),
    lf.EasyEnsembleClassifier(2),
    lf.RandomUnderSampler(),
    lf.RandomOverSampler(),
    lf.SMOTE(),
    lf.BorderlineSMOTE(),
    lf.SMOTENC([-1]),
]
DRAWN_BY_ROW = "under-sampling draws by position, and these checks shuffle the weighted rows but not the repeated ones"
EXPECTED_FAILURES = {
    lf.EasyEnsembleClassifier: {
        "check_sample_weight_equivalence_on_dense_data": DRAWN_BY_ROW,
        "check_sample_weight_equivalence_on_sparse_data": DRAWN_BY_ROW,
    }
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_passes_scikit_learns_checks(estimator):
    expected, failed = EXPECTED_FAILURES.get(type(estimator), {}), {}
    for instance, check in estimator_checks_generator(estimator):
        try:
            check(instance)
        except SkipTest:
            continue
        except Exception as error:
            failed[check.func.__name__] = repr(error)[:400]
    assert failed.keys() == expected.keys(), failed


def test_every_exported_estimator_is_checked():
    exported = [getattr(lf, name) for name in lf.__all__ if name[0].isupper()]
    assert {kind for kind in exported if issubclass(kind, BaseEstimator)} == set(map(type, ESTIMATORS))


def test_estimators_load_neither_prefect_nor_mlflow_nor_imblearn():
    program = (
        "import sys, linfold as lf, linfold.estimators.tables; lf.SMOTE, lf.OneVsOneClassifier, lf.GLM;"
        "print(*{'prefect', 'mlflow', 'imblearn'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
