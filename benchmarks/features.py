"""Every other feature, beside its fastest peer."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn import covariance, discriminant_analysis, linear_model, metrics, multiclass

import linfold
from benchmarks import peers
from benchmarks.data import REAL, columns_theta, ordered_levels, real, synthetic, theta
from benchmarks.harness import Benchmark, Peer
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.data.split import Split
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.core.sampling.rebalance import rebalance
from linfold.core.training import fit_all

SHAPE = (500_000, 50)


def namesakes(name: str, ours, theirs, x, y, answer=theta, tolerances=(), **options) -> Benchmark:
    def outside(**settings):
        return answer(theirs.set_params(**settings).fit(x, y))

    runs = peers.ladder(lambda tol: outside(tol=tol), *tolerances) or [outside]
    library = "imbalanced-learn" if type(theirs).__module__.startswith("imblearn") else "scikit-learn"
    return Benchmark(name, lambda: answer(ours.fit(x, y)), [Peer(library, runs)], **options)


def regression() -> Iterator[Benchmark]:
    x, y = synthetic(*SHAPE)
    alphas = np.geomspace(1, 1e5, 10)
    ridge = linfold.RidgeCV(alphas, cv=5), linear_model.RidgeCV(alphas, cv=5)
    yield namesakes("Ridge, 5 folds × 10 penalties, 500k × 50", *ridge, x, y)
    net = linfold.ElasticNet(0.01), linear_model.ElasticNet(0.01, precompute=True)
    yield namesakes("Elastic net", *net, x, y, tolerances=(1e-8, 1e-12))
    several = np.column_stack([y, x[:, :9] * y[:, None]])
    yield namesakes("Ten targets", linfold.Ridge(), linear_model.Ridge(solver="cholesky"), x, several)

    def errors():
        import statsmodels.api as sm

        return sm.OLS(y, sm.add_constant(x)).fit(method="qr", cov_type="HC0").bse

    yield Benchmark(
        "Least squares with robust errors",
        lambda: linfold.LinearRegression().fit(x, y).summary(robust=True)["std_err"].to_numpy(),
        [Peer("statsmodels", [errors])],
    )
    positive = np.exp(y / 3)
    for name, power in (("Gamma", 2), ("Tweedie", 1.5)):
        outside = linear_model.TweedieRegressor(power=power, alpha=0, link="log", solver="newton-cholesky")
        glm = linfold.GLM("tweedie", power=power)
        benchmark = namesakes(f"{name} GLM", glm, outside, x, positive, tolerances=(1e-6, 1e-9))
        yield benchmark.against(peers.glum(x, positive, family=f"tweedie({power})", link="log", alpha=0))


def penalised_logistic() -> Iterator[Benchmark]:
    x, y = synthetic(*SHAPE, "classes")
    yield Benchmark(
        "L1 logistic, 500k × 50",
        lambda: theta(linfold.LogisticRegression(C=1e-3, l1_ratio=1).fit(x, y)),
        [peers.glum(x, y, family="binomial", alpha=1e3 / len(y), l1_ratio=1)],
    )
    path = {"Cs": np.geomspace(1e-6, 1e-2, 8), "cv": 5, "scoring": "neg_log_loss"}
    outside = linear_model.LogisticRegressionCV(**path, solver="newton-cholesky")
    name = "Logistic, 5 folds × 8 penalties"
    yield namesakes(name, linfold.LogisticRegressionCV(**path), outside, x, y, tolerances=(1e-7, 1e-10))


def wide() -> Iterator[Benchmark]:
    rows, columns, entries = 1_000_000, 100_000, 20
    random = np.random.default_rng(0)
    slots = (columns * random.random((rows, entries)) ** 3).astype(np.int32)  # a few common words, many rare
    x = csr_array((np.ones(slots.size), slots.ravel(), np.arange(rows + 1, dtype=np.int32) * entries), (rows, columns))
    x.sum_duplicates()
    y = random.random(rows) < expit(x @ random.normal(scale=0.4, size=columns))
    yield Benchmark(
        "Sparse logistic, 1M × 100,000",
        lambda: theta(linfold.LogisticRegression().fit(x, y)),
        peers.logistic_peers(lambda model: theta(model.fit(x, y)), solvers=["newton-cg"]),
    )
    if REAL.is_dir():
        flights = real("flights.csv.gz").dropna()
        levels = ordered_levels(flights[["carrier", "origin", "dest", "tailnum"]])
        frame, late = flights[["distance", "hour"]].astype(float).join(levels), flights.arr_delay.to_numpy() > 15
        yield Benchmark(
            "Logistic, flights with 4,000 tail numbers",
            lambda: theta(linfold.LogisticRegression().fit(frame, late)),
            [peers.glum(frame, late, family="binomial", alpha=1 / len(late), l1_ratio=0)],
        )


def scatter() -> Iterator[Benchmark]:
    x, y = synthetic(*SHAPE, "classes", 10)
    shrunk = {"solver": "lsqr", "shrinkage": "auto"}
    ours, theirs = linfold.LinearDiscriminantAnalysis, discriminant_analysis.LinearDiscriminantAnalysis
    yield namesakes("Ledoit-Wolf LDA, 500k × 50, 10 classes", ours(**shrunk), theirs(**shrunk), x, y)
    yield namesakes("LDA projection", ours(), theirs(solver="eigen"), x, y, lambda m: m.transform(x).var(axis=0))
    detectors = linfold.GaussianAnomalyDetector(), covariance.EmpiricalCovariance()
    yield namesakes("Mahalanobis distances", *detectors, x, None, lambda model: model.mahalanobis(x))
    rest = linfold.OneVsRestClassifier(linfold.LogisticRegression())
    outside = multiclass.OneVsRestClassifier(peers.logistic("newton-cholesky", 1e-8))
    yield namesakes("OvR logistic", rest, outside, x, y, columns_theta)
    labels = (x[:, :10] + np.random.default_rng(0).logistic(size=(len(x), 10)) > 0).astype(np.int8)
    yield namesakes("Ten labels", rest, outside, x, labels, columns_theta)


def samplers() -> Iterator[Benchmark]:
    """Random streams differ, so the answers that must agree are the class sizes."""
    from imblearn import ensemble, over_sampling, under_sampling

    x, y = synthetic(500_000, 30, "classes", 2, 19)
    few, coded = slice(60_000), np.column_stack([x[:, :-3], np.abs(2 * x[:, -3:]).round()])
    for module, name, options, features, labels in (
        (under_sampling, "RandomUnderSampler", {}, x, y),
        (over_sampling, "RandomOverSampler", {}, x, y),
        (over_sampling, "SMOTE", {}, x, y),
        (over_sampling, "SMOTENC", {"categorical_features": [27, 28, 29]}, coded[few], y[few]),
        (over_sampling, "BorderlineSMOTE", {}, x[:200_000], y[:200_000]),
    ):

        def sizes(library, name=name, options=options, features=features, labels=labels):
            return np.bincount(getattr(library, name)(**options, random_state=0).fit_resample(features, labels)[1])

        peer = Peer("imbalanced-learn", [lambda module=module: sizes(module)])
        yield Benchmark(f"`{name}`, {len(labels) // 1000}k × 30, 5% rare", lambda: sizes(linfold), [peer], 0)
    outside = ensemble.EasyEnsembleClassifier(estimator=peers.logistic("newton-cholesky", 1e-8), random_state=0)

    def recall(model):
        return model.predict(x[y == 1]).mean()

    name = "EasyEnsemble (recall within 1%)"
    yield namesakes(name, linfold.EasyEnsembleClassifier(random_state=0), outside, x, y, recall, tolerance=0.01)


def comparison() -> Iterator[Benchmark]:
    """What `--model logistic,lda --multiclass native,ovo,ecoc --resample none,under,smote` fits and scores."""
    from imblearn.over_sampling import SMOTE
    from imblearn.under_sampling import RandomUnderSampler

    x, y = synthetic(1_000_000, 9, "classes", 4, 100)
    split, grid = Split(holdout=True), list(product(("logistic", "lda"), ("native", "ovo", "ecoc")))
    part = np.arange(len(y), dtype=np.int32) % split.folds
    design = DesignInfo(number_terms(map(str, range(x.shape[1]))), classes=(0, 1, 2, 3))
    trains = part < split.folds - 1

    def ours():
        rows, candidates = Rows.of(Block(x, labels=y.astype(np.int32), part=part), design, split), []
        for method in ("none", "under", "smote"):
            shared = {"rebalance": Rebalance(method, standardize=False), "code": "exhaustive"}
            rebalanced = rebalance(rows, Recipe("lda", **shared))
            for model, scheme in grid:
                penalty = Penalty((1.0,), per_weight=True) if model == "logistic" else Penalty()
                candidates.append((rebalanced, Recipe(model, penalty, multiclass=scheme, **shared)))
        fits = fit_all(candidates)
        checked = Block(x[~trains])
        found = (fit.validators[split.folds - 1].predict(checked, probabilities=False).value for fit in fits)
        return max(metrics.balanced_accuracy_score(y[~trains], labels) for labels in found)

    def theirs():
        scores = []
        for sampler, chosen in product((None, RandomUnderSampler(), SMOTE()), (trains, slice(None))):
            rows = sampler.fit_resample(x[chosen], y[chosen]) if sampler else (x[chosen], y[chosen])
            for model, scheme in grid:
                base = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
                base = peers.logistic("newton-cholesky", 1e-7) if model == "logistic" else base
                fan_out = {"ovo": multiclass.OneVsOneClassifier(base), "native": base}
                fitted = fan_out.get(scheme, multiclass.OutputCodeClassifier(base, code_size=7 / 4)).fit(*rows)
                if chosen is trains:
                    scores.append(metrics.balanced_accuracy_score(y[~trains], fitted.predict(x[~trains])))
        return max(scores)

    peer = Peer("scikit-learn, imbalanced-learn", [theirs])
    yield Benchmark("18 candidates, 1M × 9, 4 classes (best score within 1%)", ours, [peer], 0.01)


WORKLOADS = [regression, penalised_logistic, wide, scatter, samplers, comparison]
