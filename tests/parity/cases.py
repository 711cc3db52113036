"""Seeded tables and models, each spelled both as a job and as an estimator."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import linfold as lf

KINDS = ("linear", "logistic", "glm", "lda", "log-linear", "anomaly")
FAMILIES = [
    ("poisson", "log"),
    ("tweedie", "log"),
    ("gamma", "log"),
    ("negative-binomial", "log"),
    ("gaussian", "identity"),
    ("gaussian", "log"),
    ("binomial", "probit"),
]
LEVELS = [list("abcd"), ["b", "=c", "好", "a b"], [30, 4, -1, 100], [True, False]]


@dataclass
class Case:
    random: np.random.Generator
    """For the further choices of a test."""
    rows: pd.DataFrame
    new: pd.DataFrame
    """Rows to predict, with gaps and unseen levels where the model can take them."""
    roles: dict
    """Options that a job and `linfold.read` share."""
    model: dict
    """The job's other options."""
    estimator: object

    def __repr__(self):
        return f"Case({len(self.rows)} rows, {self.roles}, {self.model}, {self.estimator})"

    @property
    def classifies(self):
        return self.model["model"] in ("logistic", "lda") and isinstance(self.roles["target"], str)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def write(self, rows, folder, files=1, suffix="parquet"):
        folder.mkdir()
        for number, own in enumerate(np.array_split(np.arange(len(rows)), files)):
            getattr(rows.iloc[own], f"to_{suffix}")(folder / f"{number}.{suffix}", index=False)
        return folder


def generate(seed, kinds=KINDS, counts=False, gaps=True):
    """Kinds of model take turns, so that a few seeds reach them all. `counts` asks for whole weights."""
    random, kind = np.random.default_rng([seed, len(kinds), counts, gaps]), kinds[seed % len(kinds)]
    case = Case(random, None, None, {"features": ["a", "b", "c"]}, {"model": kind}, None)
    size = int(random.integers(400, 900))
    x = random.normal(size=(size, 3)) @ (np.eye(3) + 0.4) * (random.random((size, 3)) < [1, 1, 0.4])
    case.rows = pd.DataFrame(x * [1, case.pick(1, 30), 0.2] + [case.pick(0, 500), 0, 0], columns=list("abc"))
    case.rows["t"], case.rows["entity"] = np.arange(size), random.integers(0, 60, size)
    signal = x @ [0.4, -0.3, 0.2]
    if case.chance(0.7):
        signal += _add_levels(case)
    if counts or case.chance(0.5):
        whole = counts or case.chance(0.5)
        _add_role(case, "weight", random.poisson(2, size) if whole else random.uniform(0.1, 3, size))
    if kind not in ("lda", "anomaly") and case.chance(0.4):
        _add_role(case, "offset", random.normal(size=size) / 4)
        signal += case.rows.offset.to_numpy()
    if kind in ("glm", "log-linear") and case.chance(0.6):
        _add_role(case, "exposure", random.integers(2, 20, size))
    _MODELS[kind](case, signal)
    case.new = case.rows[:40].copy()
    if gaps:
        _add_gaps(case)
    return case


def add_terms(case, smooth=True):
    """Half the cases get a formula or, where the model has a likelihood and no L1 penalty, smooth terms."""
    levels = "g" if "g" in case.rows else "cut(t, [150, 300])"
    formulas = [f"~ a + abs(b) + c * {levels}", f"~ a + poly(c, 2) + I(b > 0):c + {levels}"]
    choices = [{"formula": formula} for formula in formulas]
    if smooth and case.model["model"] in ("linear", "glm", "logistic") and not case.model.get("l1_ratio"):
        choices += [{"terms": "smooth"}, {"terms": "pairs"}, {"formula": f"~ s(a, b) + c + s({levels})"}]
    if case.chance(0.5):
        case.roles |= case.pick(*choices)
        if "formula" in case.roles:
            del case.roles["features"]
    return case


def _add_role(case, role, values):
    case.rows[role], case.roles[role] = values, role


def _add_levels(case):
    names = case.pick(*LEVELS)
    codes = case.random.integers(len(names), size=len(case.rows))
    case.rows["g"] = pd.Series(names)[codes].to_numpy()
    case.roles |= {"features": [*case.roles["features"], "g"], "categorical": ["g"]}
    return (codes - codes.mean()) / 4


def _add_gaps(case):
    """In all the training rows, in the latest only, or in none. New rows have them regardless."""
    rows, first = case.rows, case.pick(0, len(case.rows) * 0.85, np.inf)
    rows["b"] = rows.b.mask((rows.t >= first) & (case.random.random(len(rows)) < 0.3))
    case.new.loc[:4, "b"] = case.new.loc[3:8, "a"] = np.nan
    if "g" in rows and pd.api.types.is_string_dtype(rows.g):
        rows["g"] = rows.g.mask((rows.t >= first) & (rows.t % 3 == 0))
        rows.loc[(rows.t > 0.85 * len(rows)) & (rows.t % 3 == 1), "g"] = "late"
        case.new.loc[10:12, "g"] = ["late", "never", None]


def _penalty(case):
    settings = case.pick({}, *({"alpha": 0.01, "l1_ratio": ratio} for ratio in (0, 0.5, 1)))
    case.model |= settings | ({"standardize": False} if settings else {})
    return settings


def _intercept(case):
    """A column far from 0 would stand in for the missing intercept, and leave the fit badly conditioned."""
    case.model["intercept"] = bool(case.rows.a.mean() > 100) or case.chance(0.8)
    return {"fit_intercept": case.model["intercept"]}


def _linear(case, signal):
    case.rows["y"], case.rows["y2"] = signal + case.random.normal(size=(2, len(signal))) + [[3], [-1]]
    case.roles["target"] = case.pick("y", "y", ["y", "y2"])
    penalty = _penalty(case)
    case.estimator = (lf.ElasticNet if penalty else lf.LinearRegression)(**penalty, **_intercept(case))


def _log_linear(case, signal):
    case.rows["y"] = np.exp(signal + case.random.normal(size=len(signal)) / 3) * case.rows.get("exposure", 1)
    case.roles["target"], case.estimator = "y", lf.LogLinearRegression(**_intercept(case))


def _glm(case, signal):
    (family, link), exposure = case.pick(*FAMILIES), case.rows.get("exposure")
    family = "quasipoisson" if family == "poisson" and len(signal) % 2 else family
    if family == "binomial":
        ranked = 10 if exposure is None else exposure
        case.rows["y"] = case.random.binomial(ranked, 1 / (1 + np.exp(-signal))) / (10 if exposure is None else 1)
    else:
        mean = np.exp(signal) * (1 if exposure is None else exposure)
        case.rows["y"] = case.random.gamma(5, mean / 5) if family == "gamma" else case.random.poisson(mean) * 1.0
    case.roles["target"], case.model = "y", case.model | {"family": family, "link": link}
    case.estimator = lf.GLM(family, link, **_penalty(case), **_intercept(case))


def _classes(case, signal, base, is_logistic):
    """Two classes or three, under any code; or two labels."""
    noisy = signal + case.random.logistic(size=(2, len(signal))) / 2
    shape = case.pick("two", "two", "native", "ovo", "ovr", "ecoc", "labels")
    if shape == "labels":
        case.rows["y"], case.rows["y2"] = (noisy > [[0], [0.5]]) * 1
        case.roles["target"], case.estimator = ["y", "y2"], lf.OneVsRestClassifier(base)
        return
    names = case.pick(["cat", "dog", "ant"], [7, -1, 20])
    case.rows["y"] = np.array(names)[np.searchsorted([0.7] if shape == "two" else [0, 0.9], noisy[0])]
    case.roles["target"], case.estimator = "y", base
    if shape == "two" and "offset" in case.roles:  # which favours a job's positive class, and an estimator's second
        case.model["positive"] = str(max(names[:2]))
    if shape in ("ovo", "ovr", "ecoc"):
        case.model |= {"multiclass": shape} | ({"decode": "hamming"} if shape == "ovo" else {})
        wrappers = {"ovo": lf.OneVsOneClassifier, "ovr": lf.OneVsRestClassifier, "ecoc": lf.OutputCodeClassifier}
        case.estimator = wrappers[shape](base, **({"random_state": 0} if shape == "ecoc" else {}))
    elif is_logistic and case.chance(0.5):
        case.model["class_weight"], base.class_weight = {str(names[1]): 4.0}, {names[1]: 4.0}


def _logistic(case, signal):
    case.model["standardize"] = False
    _classes(case, signal, lf.LogisticRegression(**_intercept(case)), True)


def _shrinkage(case):
    case.model["shrinkage"] = case.pick(None, None, 0.2)
    return case.model["shrinkage"]


def _lda(case, signal):
    _classes(case, signal, lf.LinearDiscriminantAnalysis(shrinkage=_shrinkage(case)), False)


def _anomaly(case, signal):
    case.model["contamination"] = 0.1
    case.estimator = lf.GaussianAnomalyDetector(contamination=0.1, shrinkage=_shrinkage(case))


_MODELS = dict(zip(KINDS, (_linear, _logistic, _glm, _lda, _log_linear, _anomaly), strict=True))


def answers(estimator, X, **offset):
    """The columns of `predict_frame`, from an estimator's own methods."""
    if isinstance(estimator, lf.GaussianAnomalyDetector):
        columns = [np.asarray(estimator.predict(X)) < 0, estimator.mahalanobis(X)]
    else:
        columns = [
            estimator.predict(X, **offset),
            *([estimator.predict_proba(X)] if hasattr(estimator, "classes_") else []),
        ]
    return pd.concat([pd.DataFrame(np.asarray(own)) for own in columns], axis=1)


def assert_same(found, expected, tolerance=2e-5):
    """Column by column, whatever their names. Iterative fits each stop within 1e-6 of the optimum."""
    assert found.shape == expected.shape
    for (_, ours), (_, theirs) in zip(found.items(), expected.items(), strict=True):
        if theirs.dtype.kind == "f":
            assert np.abs(ours.to_numpy() - theirs.to_numpy()).max() <= tolerance * np.abs(theirs).max()
        else:
            assert ours.tolist() == theirs.tolist()
