"""The job: the one definition behind the options, the TOML keys, the tracked parameters and the reference."""

import csv
import re
import tomllib
import warnings
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError, model_validator

from linfold.core.recipe import (
    Decoding,
    FamilyName,
    Kind,
    LinkName,
    Multiclass,
    NeighborSearch,
    Resample,
    SolverName,
    TermChoice,
)
from linfold.credentials import conceal
from linfold.errors import InputError

# The name it "shadows" is ABCMeta.register, which a job has no use for.
warnings.filterwarnings("ignore", 'Field name "register" in "Job"')

CODE_NAMES = ("dense", "sparse", "exhaustive")
CONDITION = r"^([a-z][a-z0-9_]*) *([<>]=?) *([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)$"


# These read a value however it is spelled: on the command line, in TOML or in Python.
def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in next(csv.reader([value], skipinitialspace=True), [])]
    return as_list(value)


def split_pairs(value: Any) -> Any:
    """A table from `KEY=VALUE` texts."""
    if isinstance(value, Mapping):
        return {as_label(key): item for key, item in value.items()}
    pairs = [str(text).rpartition("=") for text in split_commas(value)]
    if not all(key for key, _, _ in pairs):
        raise ValueError("expected LABEL=NUMBER,...")
    return {key.strip(): item for key, _, item in pairs}


def split_repeated_pairs(value: Any) -> Any:
    if not isinstance(value, Mapping) and not all("=" in str(text) for text in as_list(value)):
        raise ValueError("expected COLUMN=N")
    return (
        value if isinstance(value, Mapping) else {k: v for text in as_list(value) for k, v in split_pairs(text).items()}
    )


def split_orders(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    pairs = [str(text).partition("=") for text in as_list(value)]
    if not all(levels for _, _, levels in pairs):
        raise ValueError("expected COLUMN=LOWEST,...,HIGHEST")
    return {column.strip(): levels for column, _, levels in pairs}


def split_bases(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    pairs = [re.fullmatch(r"((?:\(.*\)|[^=])+?)=(.+)", str(text), re.DOTALL) for text in as_list(value)]
    if not all(pairs):
        raise ValueError("expected COLUMN=LEVEL")
    return {pair[1].strip(): pair[2].strip() for pair in pairs if pair}


def as_label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


type Several[T] = Annotated[tuple[T, ...], BeforeValidator(split_commas)]
Names = Several[str]
Label = Annotated[str, BeforeValidator(as_label)]
Location = Annotated[str, BeforeValidator(as_text), PlainSerializer(conceal, when_used="json")]
"""A path, address or URL. Its credentials stay in this process: any JSON made from a job masks them."""
Locations = Annotated[tuple[Location, ...], BeforeValidator(as_list)]
Orders = Annotated[dict[str, Several[Label]], BeforeValidator(split_orders)]
Bases = Annotated[dict[str, Label], BeforeValidator(split_bases)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
PerClass = Annotated[dict[str, Positive], BeforeValidator(split_pairs)]
MetricName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Conditions = Annotated[
    tuple[Annotated[str, Field(pattern=CONDITION)], ...],
    BeforeValidator(lambda value: [one for several in as_list(value) for one in split_commas(several)]),
]

DATA, MODEL, IMBALANCE, VALIDATION, RUNNING = GROUPS = ("Data", "Model", "Imbalance", "Validation", "Running")


def option(group: str, syntax: str, meaning: str, otherwise: str = "", default: Any = None) -> Any:
    """A field with its line of help; `otherwise` words the default where the value cannot."""
    extra: dict[str, Any] = {"group": group, "syntax": syntax, "otherwise": otherwise}
    return Field(default, description=meaning, json_schema_extra=extra)


def flag(name: str) -> str:
    """How the command line spells the option that changes a field."""
    if name == "data":
        return "DATA"
    negated = name in Job.model_fields and Job.model_fields[name].default is True
    return f"--{'no-' * negated}{name.replace('_', '-')}"


def is_address(scheduler: str) -> bool:
    """As opposed to a scheduler file."""
    return "://" in scheduler or scheduler.rpartition(":")[2].isdigit()


class Job(BaseModel):
    """What to train on which data, and where to keep the result. None means that the option was not given."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True
    )

    data: Locations = option(
        DATA, "DATA...", "files, folders, globs, fsspec URLs, a Delta Lake table or a database's URL", default=()
    )
    table: str | None = option(DATA, "NAME", "the table or view to read from a database")
    query: str | None = option(DATA, "SQL", "the query to read from a database")
    where: str | None = option(DATA, "SQL", "keep the rows that meet a condition, such as dt >= current_date - 90")
    target: Names = option(DATA, "A[,B]", "the label column; several give multi-label or multi-output", "", ())
    target_file: Location | None = option(DATA, "PATH", "labels for an array source (.npy, Zarr)")
    features: Names | None = option(
        DATA, "A,B", "the columns to use", "all but other roles, times, indexes and identifiers"
    )
    drop: Names | None = option(DATA, "A,B", "columns to leave out")
    categorical: Names | None = option(DATA, "A,B", "numeric columns that are levels", "text columns")
    ordinal: Orders | None = option(DATA, "A=S,M,L", "ordered levels as one number; repeat for each column")
    min_level_count: Count | None = option(DATA, "N", "pool levels with fewer training rows", "no pooling")
    max_levels: Count | None = option(DATA, "N", "pool all but a column's commonest levels", "no pooling")
    hash: Annotated[dict[str, int], BeforeValidator(split_repeated_pairs)] | None = option(
        DATA, "COLUMN=N", "hash a column's levels into N slots, with no dictionary; repeat for several"
    )
    cluster: Names | None = option(DATA, "A[,B]", "cluster the standard errors one or two ways")
    weight: str | None = option(DATA, "COLUMN", "row weights")
    offset: str | None = option(DATA, "COLUMN", "added to the linear predictor")
    exposure: str | None = option(DATA, "COLUMN", "fit the target per unit of this column, weighted by it")
    missing: Literal["impute", "drop", "error"] = option(
        DATA, "", "missing features; impute is the training mean plus an indicator", default="impute"
    )
    columns: Names | None = option(DATA, "A,B", "the column names of a text file with no header")
    delimiter: str | None = option(DATA, "CHARACTER", "between the fields of a text file", "detected")
    decimal: Literal[".", ","] | None = option(
        DATA, "MARK", "the decimal mark, . or ,", "detected, else as in training"
    )
    quote: str | None = option(
        DATA, "CHARACTER|none", "encloses a text file's fields; none reads quotes as ordinary text", '"'
    )
    encoding: str | None = option(DATA, "NAME", "the encoding of a text file", "detected")
    skip_rows: Annotated[int, Field(ge=0)] | None = option(DATA, "N", "lines before the header", "detected")
    sheet: Label | None = option(DATA, "NAME", "the sheet of a workbook", "the one that names the target")
    na_values: Several[Label] | None = option(DATA, "A,B", "further spellings of a missing value")
    formula: str | None = option(DATA, "'Y ~ TERMS'", "the target and the terms, in the notation of R")
    terms: Several[TermChoice] | None = option(
        DATA, "", "without a formula: also a smooth of each column, and the best pairs; several are compared", "linear"
    )
    base: Bases | None = option(DATA, "COLUMN=LEVEL", "the base level; repeat for each column", "the first")
    degree: Count = option(DATA, "N", "polynomial terms of the numeric columns", default=1)

    model: Several[Kind] | None = option(MODEL, "", "several are compared", "chosen from the target")
    family: FamilyName | None = option(MODEL, "", "glm: the distribution", "gaussian; poisson with an exposure")
    link: LinkName | None = option(MODEL, "", "glm: the link", "identity, logit, and log for other families")
    power: float | None = option(
        MODEL, "P", "Tweedie's variance power, or the negative binomial's dispersion", "1.5; 1"
    )
    alpha: Literal["auto"] | Several[NonNegative] | None = option(
        MODEL, "A[,B]|auto", "the penalty; cross-validation picks among several", "0, but 1 / total weight for logistic"
    )
    l1_ratio: Share | None = option(MODEL, "R", "the lasso's share of the penalty", "0")
    standardize: bool = option(MODEL, "", "penalise raw coefficients, not those of unit-variance columns", default=True)
    intercept: bool = option(MODEL, "", "fit through the origin", default=True)
    solver: SolverName | None = option(MODEL, "", "glm and logistic", "auto")
    robust: bool = option(MODEL, "", "sandwich standard errors in the coefficient table", default=False)
    shrinkage: Literal["auto"] | Share | None = option(
        MODEL, "F|auto", "lda and anomaly: shrink the covariance; auto is Ledoit-Wolf", "none"
    )
    multiclass: Several[Multiclass] | None = option(MODEL, "", "several are compared", "native")
    code: Location | None = option(
        MODEL, "dense|sparse|exhaustive|FILE", "ecoc: the code; a file has a row of -1, 0, 1 for each class", "sparse"
    )
    code_size: Positive | None = option(MODEL, "F", "ecoc: columns per class of a random code")
    decode: Decoding | None = option(MODEL, "", "ovo, ovr and ecoc: the distance to a code word", "loss")
    normal: Label | None = option(MODEL, "LABEL", "anomaly: learn from these rows only", "all rows")
    contamination: Annotated[float, Field(gt=0, lt=1)] | None = option(
        MODEL, "F", "anomaly: the share of normal rows to flag", "0.01"
    )

    resample: Several[Resample] | None = option(IMBALANCE, "", "several are compared", "none")
    ratio: Annotated[float, Field(gt=0, le=1)] | None = option(
        IMBALANCE, "R", "minority over majority after resampling", "1"
    )
    neighbors: Count | None = option(IMBALANCE, "K", "SMOTE's neighbours", "5")
    neighbor_search: NeighborSearch | None = option(
        IMBALANCE, "", "approximate is quicker on a large class, but misses a few of SMOTE's neighbours", "exact"
    )
    members: Count | None = option(IMBALANCE, "N", "the size of an easy-ensemble", "10")
    class_weight: PerClass | None = option(IMBALANCE, "LABEL=W,...", "weights of the named classes", "1")
    priors: PerClass | None = option(
        IMBALANCE, "LABEL=P,...", "the class shares that probabilities reflect", "the training rows'"
    )
    positive: Label | None = option(
        IMBALANCE, "LABEL", "the positive class of two", "the true-like label, else the rarer one"
    )
    threshold: Share | MetricName | None = option(
        IMBALANCE,
        "P|prior|METRIC",
        "a probability, the class share, or a metric to maximise",
        "the rebalanced model's own decision",
    )
    costs: Location | None = option(IMBALANCE, "FILE", "a cost matrix: rows are true classes, columns predicted")

    test_size: Annotated[float, Field(ge=0, lt=1)] | None = option(
        VALIDATION, "F", "the share of rows held out; 0 for none", "0.2, stratified for classes"
    )
    test: Locations | None = option(VALIDATION, "DATA", "separate test data; repeat for several")
    test_table: str | None = option(VALIDATION, "NAME", "the table or view to read, where --test is a database")
    test_query: str | None = option(VALIDATION, "SQL", "the query to read, where --test is a database")
    cv: Annotated[int, Field(ge=2)] | None = option(VALIDATION, "K", "folds", "5 to pick a penalty, else none")
    group: str | None = option(VALIDATION, "COLUMN", "keep each group on one side of every split")
    time: str | None = option(VALIDATION, "COLUMN", "hold out the latest rows")
    metric: MetricName | None = option(
        VALIDATION,
        "NAME",
        "picks among candidates and judges a promotion",
        "balanced_accuracy for classes, else deviance (rmse across families)",
    )
    refit: bool = option(VALIDATION, "", "after scoring, publish a fit on all rows", default=False)
    by: Names | None = option(VALIDATION, "A,B", "evaluate: also give the scores and drift of each group of rows")
    seed: Annotated[int, Field(ge=0)] = option(VALIDATION, "N", "for every random choice", default=0)

    scheduler: Location | None = option(
        RUNNING, "ADDRESS|FILE", "an existing Dask cluster, by its address or scheduler file", "Dask's threads"
    )
    workers: Count | None = option(RUNNING, "N", "a local Dask cluster of N processes")
    memory_limit: Annotated[Label, Field(pattern=r"(?i)^\d+(\.\d+)? ?([kmgt]i?)?b?$")] | None = option(
        RUNNING, "SIZE", "working memory for data in each process, such as 512MB", "a share of the machine's"
    )
    scratch: Location | None = option(RUNNING, "DIR", "where data past that limit goes", "the temporary folder")
    incremental: bool = option(RUNNING, "", "read only files that the previous run of this job has not", default=False)
    experiment: Annotated[str, Field(min_length=1)] = option(
        RUNNING, "NAME", "the MLflow experiment", default="linfold"
    )
    register: Annotated[str, Field(pattern=r"^[^/:@]+$")] | None = option(
        RUNNING, "NAME", "a name, without / : @, to add the model to MLflow's registry under"
    )
    promote: bool = option(RUNNING, "", "move the champion alias to it if it is better", default=False)
    require: Conditions | None = option(
        RUNNING, "CONDITION", "a bound such as test_rmse<20, which must hold for a promotion; repeat for several"
    )
    save: Location | None = option(RUNNING, "PATH", "keep a local copy of the model")
    report: Location | None = option(RUNNING, "FILE", "keep a local copy of the report, as HTML")

    @model_validator(mode="after")
    def _check_options_agree(self) -> Self:
        for name in ("model", "multiclass", "resample", "terms", "alpha", "features", "test"):
            if getattr(self, name) == ():
                raise ValueError(f"{flag(name)} is empty. Give a value, or leave it out.")
        if not self.data:
            raise ValueError("No data is given. Name a file, folder, glob or URL.")
        for one, other in _EXCLUSIVE:
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{flag(one)} and {flag(other)} cannot be used together. Give one.")
        if self.threshold is not None and self.costs:
            raise ValueError("--threshold and --costs cannot be used together. Give one.")
        if self.metric and not (self.compares or self.promote):
            raise ValueError("--metric needs several models or penalties to pick among, or --promote.")
        if self.report and self.save and Path(self.report).resolve() == Path(self.save).resolve():
            raise ValueError("--report and --save name the same file. Give each its own.")
        if self.promote and not self.register:
            raise ValueError("--promote needs --register NAME.")
        if self.require and not self.promote:
            raise ValueError("--require needs --promote.")
        if self.promote and not self.test and self.test_size == 0:
            raise ValueError("--promote needs test rows to judge by. Give --test, or a --test-size above 0.")
        return self

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """The job with these options, or an error that names the first wrong one."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(explain(error, options)) from None

    @classmethod
    def from_file(cls, path: str | Path, **overrides: Any) -> Self:
        """The job in a TOML file, whose relative paths start at the file's folder."""
        try:
            keys = tomllib.loads(Path(path).read_text("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None
        except ValueError as error:
            raise InputError(f"The job file {path} is not TOML in UTF-8: {error}.") from None
        options = _anchored({key.replace("-", "_"): value for key, value in keys.items()}, Path(path).parent)
        for pair in _EXCLUSIVE:
            for overridden, rival in (pair, pair[::-1]):
                if overridden in overrides:
                    options.pop(rival, None)
        return cls.of(options | overrides)

    @property
    def compares(self) -> bool:
        """Whether it lists alternatives. Penalties count only when a metric is to pick among them."""
        alphas = self.alpha if self.metric and isinstance(self.alpha, tuple) else None
        return any(
            len(set(values or ())) > 1 for values in (self.model, self.multiclass, self.resample, self.terms, alphas)
        )

    @property
    def locations(self) -> list[str]:
        """Every path, address and URL, with any credentials."""
        return [location for name in _PATHS for location in as_list(getattr(self, name)) if location]

    def options(self) -> dict[str, Any]:
        """The options that have a value, as JSON values without credentials, with absolute paths."""
        return _anchored(self.model_dump(mode="json", exclude_none=True), Path.cwd())

    def __repr__(self) -> str:
        given = self.model_dump(mode="json", exclude_defaults=True)
        return f"Job({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    __str__ = __repr__


READING = ("target_file", "columns", "delimiter", "decimal", "quote", "encoding", "skip_rows", "sheet", "na_values")
RESOURCES = ("scheduler", "workers", "memory_limit", "scratch")
SELECTING = ("where", "table", "query")
PREDICTING = {*READING, *SELECTING, *RESOURCES} - {"target_file"}
EVALUATING = {*READING, *SELECTING, *RESOURCES, "experiment", "by"}
"""The options that apply, beside the data, when a model is only used."""

_EXCLUSIVE = [
    ("table", "query"),
    ("test_table", "test_query"),
    ("test", "test_size"),
    ("group", "time"),
    ("scheduler", "workers"),
]
_PATHS = ("data", "target_file", "code", "costs", "test", "scheduler", "scratch", "save", "report")


def _anchored(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, str) and (database := re.fullmatch(r"((?:sqlite|duckdb):///)(.+)", value)):
            return database[1] + anchor(database[2])
        is_path = isinstance(value, str) and "://" not in value and not value.startswith("sample:")
        return str(folder.absolute() / Path(value).expanduser()) if is_path else value

    is_no_path = {"code": options.get("code") in CODE_NAMES, "scheduler": is_address(str(options.get("scheduler")))}
    paths = [name for name in _PATHS if name in options and not is_no_path.get(name)]
    return options | {name: anchor(options[name]) for name in paths}


def explain(error: ValidationError, options: Mapping[str, Any]) -> str:
    """The first fault, in the words of the command line."""
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"].removeprefix("Value error, ")
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        nearest = get_close_matches(name, Job.model_fields, n=1)
        return f"A job has no key {name!r}. " + (
            f"Did you mean {nearest[0]!r}?" if nearest else "The keys are the options of `linfold train`."
        )
    if first["type"] == "string_pattern_mismatch":
        return f"{flag(name)} cannot be {options[name]!r}. It takes: {Job.model_fields[name].description}."
    reasons = (e["msg"].removeprefix("Value error, ") for e in error.errors() if e["loc"][:1] == (name,))
    wanted = ", or ".join(dict.fromkeys(reason[0].lower() + reason[1:] for reason in reasons))
    return conceal(f"{flag(name)} cannot be {options[name]!r}: {wanted}.")
