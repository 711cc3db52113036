"""Which models a job asks for, given its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from linfold.core.design.encoder import TargetColumn
from linfold.core.models import MODELS
from linfold.core.models.spec import ModelSpec
from linfold.core.recipe import FamilyName, Kind, Multiclass, Resample, TermChoice
from linfold.errors import InputError
from linfold.job import Job, flag

AMBIGUOUS_VALUES = 30
"""An integer target with more than two values, up to this many, could be classes or numbers."""

_CLASS_OPTIONS = (
    *("multiclass", "code", "code_size", "decode", "resample", "ratio", "neighbors", "neighbor_search"),
    *("members", "class_weight", "priors", "positive", "threshold", "costs"),
)


@dataclass(frozen=True)
class Candidate:
    model: Kind
    on_classes: bool
    family: FamilyName | None = None
    multiclass: Multiclass | None = None
    resample: Resample | None = None
    alpha: float | None = None
    """Set where the job's metric, not deviance, picks among its penalties."""
    terms: TermChoice | None = None

    @property
    def name(self) -> str:
        resample = self.resample != "none" and self.resample
        alpha = self.alpha is not None and f"alpha={self.alpha:g}"
        terms = self.terms != "linear" and self.terms
        return " ".join(word for word in (self.model, self.family, terms, self.multiclass, resample, alpha) if word)

    @property
    def spec(self) -> ModelSpec:
        return MODELS[self.model]

    @property
    def classifies(self) -> bool:
        return self.on_classes and self.spec.target != "optional"

    @property
    def takes_penalty(self) -> bool:
        return "alpha" in self.spec.options

    def ignored(self, job: Job) -> tuple[str, ...]:
        """The roles of columns that the job reads only for other candidates."""
        return tuple(role for role in ("offset", "exposure") if getattr(job, role) and not applies(role, job, self))

    def alone(self, job: Job) -> Job:
        """The job that fits only this candidate."""
        others = {name: Job.model_fields[name].default for name in _REQUIREMENTS if not applies(name, job, self)}
        chosen = {
            name: (value,)
            for name in ("model", "multiclass", "resample", "alpha", "terms")
            if (value := getattr(self, name)) is not None
        }
        if self.classifies and self.spec.target == "either":  # alone, it would take numeric labels for quantities
            chosen.setdefault("multiclass", ("native",))
        # Without its role, such a column would become a feature.
        if job.features is None and (unused := [getattr(job, role) for role in self.ignored(job)]):
            others["drop"] = (*(job.drop or ()), *unused)
        return job.model_copy(update=others | chosen | {"metric": None, "refit": False})


def candidates_of(job: Job, targets: Sequence[TargetColumn]) -> list[Candidate]:
    """Every combination that makes sense. An option that applies to none of them is an error."""
    models = tuple(dict.fromkeys(job.model or [_implied_model(job, targets)]))
    family = job.family or ("binomial" if job.link in _BINARY_LINKS else "poisson" if job.exposure else "gaussian")
    on_classes = _on_classes(job, models, family, targets)
    for target in targets if on_classes else ():
        if len(target.labels) > AMBIGUOUS_VALUES and any(isinstance(v, float) and v % 1 for v in target.labels):
            raise InputError(
                f"Column {target.name!r} holds {len(target.labels)} different fractions, which are not classes. "
                "Use --model linear, without classification options."
            )
    candidates = []
    for model in models:
        plain = Candidate(model, on_classes, family if "family" in MODELS[model].options else None)
        multiclass = job.multiclass if plain.classifies else None
        resample = job.resample if plain.classifies else None
        several_alphas = isinstance(job.alpha, tuple) and len(job.alpha) > 1
        alphas = job.alpha if job.metric and several_alphas and plain.takes_penalty else None
        terms = job.terms if "terms" in plain.spec.options else None
        for choice in product(*(dict.fromkeys(values or [None]) for values in (multiclass, resample, alphas, terms))):
            candidates.append(Candidate(model, on_classes, plain.family, *choice))  # type: ignore[arg-type]
    for name, (applies, needs) in _REQUIREMENTS.items():
        if _is_given(job, name) and not any(applies(job, candidate) for candidate in candidates):
            raise InputError(f"{flag(name)} does not apply to {' or '.join(models)} here: it needs {needs}.")
    return candidates


def applies(name: str, job: Job, candidate: Candidate) -> bool:
    return _REQUIREMENTS[name][0](job, candidate)


def _is_given(job: Job, name: str) -> bool:
    return bool(getattr(job, name) != Job.model_fields[name].default)


def _asks_for_classes(job: Job, targets: Sequence[TargetColumn]) -> bool:
    neutral = {"resample": ("none",)}
    is_categorical = not {target.name for target in targets}.isdisjoint(job.categorical or ())
    return is_categorical or any(getattr(job, name) not in (None, neutral.get(name)) for name in _CLASS_OPTIONS)


def _is_labels(target: TargetColumn) -> bool:
    return target.kind in ("text", "boolean")


def _implied_model(job: Job, targets: Sequence[TargetColumn]) -> Kind:
    if job.family or job.link or job.power is not None or job.exposure:
        return "glm"
    if job.normal is not None or job.contamination is not None:
        return "anomaly"
    if _asks_for_classes(job, targets) or any(map(_is_labels, targets)):
        return "logistic"
    if targets and all(len(target.labels) == 2 for target in targets):
        return "logistic"
    if len(targets) == 1 and targets[0].kind == "integer" and 2 < len(targets[0].labels) <= AMBIGUOUS_VALUES:
        raise InputError(
            f"Column {targets[0].name!r} holds {len(targets[0].labels)} whole numbers, which could be classes "
            "or quantities. Give --model logistic or --model linear."
        )
    return "linear"


def _on_classes(job: Job, models: Sequence[Kind], family: FamilyName, targets: Sequence[TargetColumn]) -> bool:
    """Whether the target is read as classes. Candidates must agree, or their scores would not compare."""
    if unsupervised := [model for model in models if MODELS[model].target == "optional"]:
        if len(models) > 1:
            raise InputError(f"--model {unsupervised[0]} cannot be compared with other models. Run it alone.")
        if job.normal is not None and not targets:
            raise InputError("--normal needs the --target column that holds that label.")
        return bool(targets)
    if not targets:
        raise InputError("No target is given. Name the label column with --target.")
    numeric = [model for model in models if MODELS[model].target == "numbers"]
    numeric_only = [model for model in numeric if job.exposure or not MODELS[model].takes_two_classes(family)]
    if classifiers := [model for model in models if MODELS[model].target == "classes"]:
        if numeric_only:
            raise InputError(
                f"--model {classifiers[0]} predicts classes and {numeric_only[0]} numbers, so they cannot be "
                "compared. Run them apart."
            )
        return True
    labelled = [target for target in targets if _is_labels(target)]
    if numeric_only and labelled and job.exposure:
        raise InputError(
            f"--exposure needs a target of totals, but column {labelled[0].name!r} holds labels. "
            "Give the logarithm of the exposure as --offset."
        )
    if numeric_only and labelled:
        raise InputError(
            f"--model {numeric_only[0]} needs numbers, but column {labelled[0].name!r} holds labels. "
            "Use --model logistic."
        )
    is_binary = bool(numeric) and all(len(target.labels) == 2 for target in targets)
    return not numeric_only and bool(labelled or is_binary or _asks_for_classes(job, targets))


def _is_penalised(job: Job, candidate: Candidate) -> bool:
    return candidate.takes_penalty and (candidate.spec.default_alpha > 0 if job.alpha is None else job.alpha != (0,))


Requirement = tuple[Callable[[Job, Candidate], bool], str]


def _model_with(option: str) -> Requirement:
    models = [name for name, spec in MODELS.items() if option in spec.options]
    return lambda _, candidate: candidate.model in models, f"--model {' or '.join(models)}"


def _multiclass(*schemes: Multiclass) -> Requirement:
    return lambda _, candidate: candidate.multiclass in schemes, f"--multiclass {' or '.join(schemes)}"


def _resample(*methods: Resample) -> Requirement:
    return lambda _, candidate: candidate.resample in methods, f"--resample {' or '.join(methods)}"


_BINARY_LINKS = ("logit", "probit", "cloglog")
_PENALTY: Requirement = (_is_penalised, "a penalty (--alpha)")
_UNPENALISED: Requirement = (
    lambda job, c: c.takes_penalty and not _is_penalised(job, c),
    "a regression with --alpha 0",
)
_CLASSES: Requirement = (lambda _, candidate: candidate.classifies, "a classifier")
_REQUIREMENTS: dict[str, Requirement] = {
    **dict.fromkeys(("multiclass", "class_weight", "priors", "positive", "threshold", "costs"), _CLASSES),
    "resample": (lambda job, candidate: candidate.classifies or job.resample == ("none",), "a classifier"),
    **{option: _model_with(option) for spec in MODELS.values() for option in spec.options},
    "terms": (lambda job, c: "terms" in c.spec.options or job.terms == ("linear",), "--model linear, glm or logistic"),
    "power": (lambda _, c: c.family in ("tweedie", "negative-binomial"), "--family tweedie or negative-binomial"),
    **dict.fromkeys(("l1_ratio", "standardize"), _PENALTY),
    **dict.fromkeys(("robust", "cluster"), _UNPENALISED),
    "code": _multiclass("ecoc"),
    "code_size": (
        lambda job, candidate: candidate.multiclass == "ecoc" and job.code in (None, "dense", "sparse"),
        "--multiclass ecoc with a dense or sparse code",
    ),
    "decode": _multiclass("ovo", "ovr", "ecoc"),
    "ratio": _resample("under", "over", "smote", "borderline-smote", "easy-ensemble", "weights"),
    **dict.fromkeys(("neighbors", "neighbor_search"), _resample("smote", "borderline-smote")),
    "members": _resample("easy-ensemble"),
}
