"""Everything that defines one model to fit, apart from the rows."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["linear", "log-linear", "glm", "logistic", "lda", "anomaly"]
FamilyName = Literal[
    "gaussian", "binomial", "poisson", "quasipoisson", "gamma", "inverse-gaussian", "tweedie", "negative-binomial"
]
LinkName = Literal["identity", "log", "logit", "probit", "cloglog", "inverse"]
SolverName = Literal["auto", "newton", "lbfgs", "gd"]
Multiclass = Literal["native", "ovo", "ovr", "ecoc"]
CodeName = Literal["dense", "sparse", "exhaustive"]
Decoding = Literal["hamming", "euclidean", "loss"]
NeighborSearch = Literal["exact", "approximate"]
Resample = Literal["none", "under", "over", "smote", "borderline-smote", "easy-ensemble", "weights"]
TermChoice = Literal["linear", "smooth", "pairs"]
Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Penalty:
    """The objective is weighted mean loss + alpha (l1_ratio ‖w‖₁ + (1 − l1_ratio) ‖w‖²/2)."""

    alphas: tuple[float, ...] | Literal["auto"] = (0.0,)
    """Several, or "auto" for a path that the data suggests, are chosen among on validation rows."""
    l1_ratio: float = 0.0
    per_weight: bool = False
    """Divide alpha by each fit's total weight, as scikit-learn's `Ridge` and `C` do."""
    standardize: bool = False
    """Penalise the coefficients of unit-variance numeric columns, not raw ones."""
    path_length: int | None = None
    path_depth: float | None = None
    """The smallest alpha of an automatic path over its largest."""


@dataclass(frozen=True)
class Rebalance:
    method: Resample = "none"
    ratio: float = 1.0
    """Each smaller class over the largest, afterwards."""
    counts: tuple[float, ...] | None = None
    """The rows, or the weight, of each class afterwards, in place of `ratio`."""
    neighbors: int = 5
    neighbor_search: NeighborSearch = "exact"
    members: int = 10
    standardize: bool = True
    """Measure SMOTE's distances on standardised columns."""
    restore_priors: bool = True
    """Rescale probabilities to the class shares before rebalancing; decisions stay as they are."""


@dataclass(frozen=True)
class Recipe:
    """Classes, wherever they appear, are in the order of the design's."""

    model: Kind = "linear"
    """With a class target, "linear" is least squares on class indicators."""
    penalty: Penalty = Penalty()
    intercept: bool = True
    terms: TermChoice | None = None
    """Those to add to the rows' own. By default, what the rows ask for."""
    ignored: tuple[str, ...] = ()
    """Of "offset" and "exposure", those that the rows carry only for other candidates."""

    family: FamilyName = "gaussian"
    link: LinkName | None = None
    power: float | None = None
    """Tweedie's variance power (1.5), or the negative binomial's dispersion (1)."""
    solver: SolverName = "auto"
    tolerance: float = 1e-6
    """A bound on the largest coefficient error over the largest coefficient, for iterative fits."""
    max_passes: int | None = None

    shrinkage: float | Literal["auto"] | None = None
    """LDA and anomaly detection: a fixed intensity, or "auto" for Ledoit and Wolf's."""
    priors: tuple[float, ...] | None = None
    """The class shares that probabilities should reflect, in place of the training rows'."""
    normal: int | None = None
    """The class that anomaly detection learns from."""
    contamination: float = 0.01

    multiclass: Multiclass = "native"
    code: CodeName | Matrix | None = None
    code_size: float | None = None
    """Columns per class of a random code."""
    decode: Decoding | None = None

    rebalance: Rebalance = Rebalance()
    class_weight: tuple[float, ...] | Matrix | None = None
    """For each class, or for each code column and class."""
    threshold: float | str | None = None
    """A probability, "prior", or the name of a metric to maximise on validation rows."""
    costs: Matrix | None = None
    """`costs[true][predicted]`; decisions minimise the expected cost."""
    seed: int = 0

    @property
    def tunes_threshold(self) -> bool:
        return isinstance(self.threshold, str) and self.threshold != "prior"
