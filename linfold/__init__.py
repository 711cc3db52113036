"""Exact linear models on data of any size."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `linfold --help` is quick and estimators never import Prefect or MLflow.
_EXPORTS = {
    "linfold.datasets.reading": ["read"],
    "linfold.datasets.synthetic": ["write_synthetic"],
    "linfold.errors": ["InputError"],
    "linfold.estimators.fan_out": [
        "EasyEnsembleClassifier",
        "OneVsOneClassifier",
        "OneVsRestClassifier",
        "OutputCodeClassifier",
    ],
    "linfold.estimators.least_squares": [
        "ElasticNet",
        "ElasticNetCV",
        "Lasso",
        "LassoCV",
        "LinearRegression",
        "LogLinearRegression",
        "Ridge",
        "RidgeCV",
    ],
    "linfold.estimators.likelihood": ["GLM", "LogisticRegression", "LogisticRegressionCV"],
    "linfold.estimators.samplers": ["BorderlineSMOTE", "RandomOverSampler", "RandomUnderSampler", "SMOTE", "SMOTENC"],
    "linfold.estimators.scatter": ["GaussianAnomalyDetector", "LinearDiscriminantAnalysis"],
    "linfold.flows.launch": ["evaluate", "train"],
    "linfold.flows.models": ["load"],
    "linfold.job": ["Job"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'linfold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
