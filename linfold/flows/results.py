"""What the flows return. `--json` prints these."""

from dataclasses import astuple, dataclass, field

Metrics = dict[str, float]
"""By part and name, as in `test_rmse`."""


def by_part(metrics: Metrics) -> tuple[tuple[str, ...], list[tuple[str | float | None, ...]]]:
    """The header and rows of a table with a column for each part."""
    pairs = [key.split("_", 1) for key in metrics]
    parts, names = dict.fromkeys(part for part, _ in pairs), dict.fromkeys(name for _, name in pairs)
    return ("metric", *parts), [(name, *(metrics.get(f"{part}_{name}") for part in parts)) for name in names]


@dataclass(frozen=True)
class CandidateResult:
    """One candidate of a comparison."""

    name: str
    run_id: str
    metrics: Metrics = field(default_factory=dict)
    model_uri: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Promotion:
    promoted: bool
    reason: str
    champion: int | None = None
    """The version that held the alias before."""
    metric: str | None = None
    rows: int | None = None
    score: float | None = None
    champion_score: float | None = None
    margin: float | None = None
    """The gain that chance could have given."""
    held: bool = False
    """It was withheld for a reason that needs attention, and not merely for being no better."""


@dataclass(frozen=True)
class Registration:
    name: str
    version: int
    promotion: Promotion | None = None

    def describe(self) -> str:
        return f"{self.name}, version {self.version}" + (f". {self.promotion.reason}" if self.promotion else "")


@dataclass(frozen=True)
class Published:
    run_id: str
    model_uri: str
    registration: Registration | None


@dataclass(frozen=True, kw_only=True)
class Tracked:
    run_id: str
    flow_run_id: str
    rows: dict[str, int]
    passes: int
    metrics: Metrics
    seconds: dict[str, float]
    """The duration of each stage."""
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Description:
    """Of a model."""

    intercept: float | None = None
    coefficients: dict[str, float] | None = None
    """All of them, where there is one linear predictor."""
    main_coefficients: dict[str, dict[str, float]] = field(default_factory=dict)
    """By term, the cells of the printed table."""
    terms: int = 0
    """The rows that the whole table has, beside the intercept and the smooth terms."""
    predictors: int = 1
    smooth_terms: dict[str, float | None] = field(default_factory=dict)
    """With their effective degrees of freedom."""
    base_levels: dict[str, str] = field(default_factory=dict)
    positive: str | None = None
    threshold: float | list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Shown(Description):
    """A model, or a run, which may have none."""

    model: str | None
    targets: list[str]
    metrics: Metrics
    run_id: str | None
    model_uri: str | None
    report: str | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class TrainingResult(Tracked, Description):
    model: str
    """What was fitted, or which candidate won."""
    model_uri: str
    alpha: float | None
    """The penalty that validation chose, if there was a choice."""
    overdispersion: float | None
    """Of Poisson and binomial counts: Pearson's χ² over its degrees of freedom."""
    report: str
    """Its file, or its page in MLflow."""
    metric: str
    """What ranks the candidates."""
    candidates: list[CandidateResult] | None
    """Best first."""
    registration: Registration | None


@dataclass(frozen=True)
class Drift:
    feature: str
    shift: float | None
    """A number's change of mean, in training standard deviations; the share of rows that changed level."""
    spread: float | None
    """A number's standard deviation over that in training."""
    psi: float | None = None
    """The population stability index."""


@dataclass(frozen=True)
class GroupResult:
    values: dict[str, str]
    """Of the columns in `by`."""
    rows: int
    metrics: Metrics
    score_psi: float | None
    largest_psi: float | None
    """Among the other features."""


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Tracked):
    drift: list[Drift]
    """Largest shift first."""
    score_psi: float | None = None
    """The population stability index of the score; of several targets' scores, the largest."""
    groups: list[GroupResult] | None = None


type Table = tuple[tuple[str, ...], list[tuple[str | float | None, ...]]]
"""A header and rows."""


def drift_table(result: EvaluationResult) -> Table:
    """The score first, and then the features that changed most."""
    header = ("drift of", "shift", "spread")
    if result.score_psi is None:
        return header, [(one.feature, one.shift, one.spread) for one in result.drift]
    drifts = [Drift("(score)", None, None, result.score_psi), *sorted(result.drift, key=lambda one: -(one.psi or 0))]
    return (*header, "psi"), list(map(astuple, drifts))


def group_table(result: EvaluationResult) -> Table:
    groups = result.groups or []
    figures = [one.metrics | {"score_psi": one.score_psi, "largest_psi": one.largest_psi} for one in groups]
    keys = [
        key for key in (*result.metrics, "score_psi", "largest_psi") if any(f.get(key) is not None for f in figures)
    ]
    rows = [(*one.values.values(), one.rows, *map(own.get, keys)) for one, own in zip(groups, figures, strict=True)]
    return (*(groups[0].values if groups else ()), "rows", *(key.removeprefix("test_") for key in keys)), rows


@dataclass(frozen=True)
class Ranked:
    run_id: str
    name: str
    score: float
    params: dict[str, str]
    """Only those that differ among the runs."""
    same_rows: bool
    """It was scored on the same rows as the best run."""


@dataclass(frozen=True)
class Leaderboard:
    experiment: str
    metric: str
    runs: list[Ranked]
    unranked: int
    """Finished runs that lack the metric."""
