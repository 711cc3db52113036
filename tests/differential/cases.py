"""A seeded generator of small fits, which crosses models, penalties and solvers with awkward data."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

MODELS = {"linear": 4, "glm": 7, "logistic": 3, "softmax": 2, "lda": 1}
LINKS = {
    "gaussian": {"identity": 3, "log": 2, "inverse": 1},
    "binomial": {"logit": 2, "probit": 2, "cloglog": 2, "log": 2, "identity": 1},
    "poisson": {"log": 4, "identity": 2},
    "gamma": {"log": 2, "inverse": 2, "identity": 1},
    "inverse-gaussian": {"log": 2, "inverse": 1},
    "tweedie": {"log": 1},
    "negative-binomial": {"log": 3, "identity": 1},
}
STORAGES = {"dense": 4, "column-major": 1, "float32": 2, "sparse": 3, "frame": 3, "dask": 1, "missing": 1, "folds": 2}
HAZARDS = {
    "scales": 0.3,
    "huge mean": 0.2,
    "heavy tails": 0.15,
    "correlated": 0.25,
    "duplicate": 0.1,
    "near duplicate": 0.1,
    "constant": 0.07,
    "code in one column": 0.08,
    "code in two columns": 0.07,
    "levels": 0.4,
    "rare level": 0.5,
    "strong signal": 0.15,
    "weights": 0.3,
    "zero weights": 0.15,
    "offset": 0.25,
    "sorted rows": 0.2,
    "no intercept": 0.12,
}


@dataclass
class Case:
    """The objective is the weighted mean of half the deviance + alpha (l1_ratio ‖β‖₁ + (1 − l1_ratio) ‖β‖² / 2)."""

    seed: int
    model: str
    storage: str
    hazards: list[str]
    family: str = "gaussian"
    link: str = "identity"
    power: float | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    solver: str = "auto"
    x: np.ndarray = field(default=None, repr=False)
    levels: np.ndarray | None = field(default=None, repr=False)
    y: np.ndarray = field(default=None, repr=False)
    weight: np.ndarray | None = field(default=None, repr=False)
    offset: np.ndarray | None = field(default=None, repr=False)

    @property
    def intercept(self):
        return "no intercept" not in self.hazards or self.model == "lda"

    @property
    def has_classes(self):
        return self.model in ("logistic", "softmax", "lda")


def generate(seed):
    random = np.random.default_rng(seed)

    def pick(odds):
        return str(random.choice(list(odds), p=np.array(list(odds.values())) / sum(odds.values())))

    case = Case(seed, pick(MODELS), pick(STORAGES), [name for name, p in HAZARDS.items() if random.random() < p])
    if case.model == "glm":
        case.family = str(random.choice(list(LINKS), p=[0.1, 0.25, 0.25, 0.15, 0.08, 0.08, 0.09]))
        case.link = pick(LINKS[case.family])
        case.power = {"tweedie": 1.4, "negative-binomial": 0.5}.get(case.family)
    elif case.has_classes:
        case.family, case.link = "binomial", "logit"
    if case.model != "lda" and random.random() < (0.8 if case.model == "linear" else 0.55):
        case.alpha, case.l1_ratio = float(10 ** random.uniform(-6, -0.5)), float(random.choice([0, 0, 0.5, 1, 1]))
    if case.model not in ("linear", "lda"):
        case.solver = pick({"auto": 6, "newton": 1, "lbfgs": 1.5, "gd": 1})
    if case.model == "lda" and case.storage == "folds":
        case.storage = "dense"

    rows, columns = int(random.choice([30, 100, 400, 2000], p=[0.15, 0.35, 0.35, 0.15])), int(random.integers(2, 9))
    if case.alpha and random.random() < 0.1:
        rows, columns = 30, 45
    elif case.solver == "auto" and case.storage != "folds" and random.random() < 0.03:
        rows = 12_000  # enough to start from a sample
    signal = _features(case, random, rows, columns)
    _target(case, random, signal)
    _roles(case, random)
    return case


def _features(case, random, rows, columns):
    """Returns the ordinary columns that the target depends on."""
    has = case.hazards.__contains__
    signal = random.normal(size=(rows, columns))
    if has("correlated"):
        signal = signal.cumsum(axis=1).cumsum(axis=1)
        signal /= signal.std(axis=0)
    x = signal.copy()
    if has("heavy tails"):
        x[:, 0] = np.exp(2.5 * x[:, 0])
    if case.storage == "sparse":
        x[:, 1:] *= random.random((rows, columns - 1)) < 0.5
    if has("scales"):
        x *= 10.0 ** random.integers(-4, 7, columns)
    if has("huge mean"):
        x[:, 0] = 20240100 + np.round(np.clip(5 * signal[:, 0] + 15, 1, 31))
    if has("near duplicate"):
        x = np.column_stack([x, x[:, 1] + x[:, 1].std() * 10 ** random.uniform(-7, -3) * random.normal(size=rows)])
    coded = random.random(rows) < 0.03
    if has("code in two columns"):
        x[coded, :2] = random.choice([9999999, 999999999])
    elif has("code in one column"):
        x[coded, 1] = random.choice([9999999, -999999999, 1e20])
    if has("duplicate"):
        x = np.column_stack([x, 2 * x[:, 0]])
    if has("constant"):
        x = np.column_stack([x, np.full(rows, 0.3)])
    if case.storage == "float32":
        x = x.astype(np.float32).astype(np.float64)
    if case.storage == "missing":
        x[random.random(rows) < 0.1, -1 - has("constant")] = np.nan
    case.x = x
    if has("levels"):
        case.levels = random.choice(list("bcde"), rows)
        if has("rare level"):
            case.levels[random.choice(rows, random.integers(1, 5), replace=False)] = random.choice(["a", "z"])
        signal = np.column_stack([signal, case.levels == "c"])
    return signal


def _target(case, random, signal):
    rows, columns = signal.shape
    classes = int(random.integers(3, 6)) if case.model == "softmax" else int(random.integers(2, 5))
    strength = (6 if case.family == "binomial" else 1.5) if "strong signal" in case.hazards else 0.6
    scores = signal @ random.normal(size=(columns, classes)) * strength / np.sqrt(columns)
    eta = np.clip(scores[:, 0], -25, 25) if case.family == "binomial" else np.clip(scores[:, 0], -4, 4)
    mean = np.exp(eta + random.choice([-1.5, 0, 3]))
    if case.model in ("softmax", "lda"):
        y = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    elif case.family == "binomial":
        trials = 5 if case.model == "glm" and random.random() < 0.3 else 1
        y = random.binomial(trials, expit(eta - random.choice([0, 2]))) / trials
    elif case.family == "gaussian" and case.link == "identity":
        y = (eta + random.normal(size=rows) * random.choice([1, 1e-3])) * 10.0 ** random.integers(-2, 5)
    elif case.family in ("gaussian", "gamma", "inverse-gaussian"):
        y = random.gamma(8, np.sqrt(mean) / 8)
    else:
        y = random.poisson(mean) * (random.gamma(4, 0.25, rows) if case.family == "tweedie" else 1)
    if case.has_classes:
        y[:2] = 0, 1
        y = np.unique(y, return_inverse=True)[1]
    case.y = y if case.has_classes else y.astype(float)


def _roles(case, random):
    rows, has = len(case.y), case.hazards.__contains__
    if has("weights"):
        case.weight = np.exp(random.normal(size=rows)) * random.choice([1e-3, 1, 1e4])
    if has("zero weights"):
        case.weight = (1.0 if case.weight is None else case.weight) * (random.random(rows) < 0.7)
    if has("offset") and case.model == "glm":
        is_on_mean_scale = case.link in ("identity", "inverse")
        case.offset = random.uniform(-0.2, 0.2, rows) if is_on_mean_scale else np.log(random.uniform(0.1, 1, rows))
    if has("sorted rows"):
        order = np.argsort(case.y if random.random() < 0.5 else -np.abs(case.x[:, 1]), kind="stable")
        for name in ("x", "levels", "y", "weight", "offset"):
            if (values := getattr(case, name)) is not None:
                setattr(case, name, values[order])
