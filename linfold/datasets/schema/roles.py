"""What the user says each column is for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from linfold.core.design.encoder import MissingRule
from linfold.core.design.expression import columns_in
from linfold.core.design.formula import Formula
from linfold.core.design.terms.hashed import MOST_BUCKETS
from linfold.core.recipe import TermChoice
from linfold.core.types import Label
from linfold.datasets.cells.identifiers import is_written_index
from linfold.datasets.io.formats.header import is_unnamed
from linfold.datasets.io.table import Table
from linfold.errors import InputError
from linfold.wording import listed


@dataclass(frozen=True)
class Roles:
    target: Sequence[str] = ()
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ordinal: Mapping[str, Sequence[Label]] = field(default_factory=dict)
    weight: str | None = None
    offset: str | None = None
    exposure: str | None = None
    group: str | None = None
    time: str | None = None
    missing: MissingRule = "impute"
    degree: int = 1
    min_level_count: int | None = None
    max_levels: int | None = None
    positive: Label | None = None
    formula: str | None = None
    terms: TermChoice = "linear"
    base: Mapping[str, Label] = field(default_factory=dict)
    cluster: Sequence[str] = ()
    hash: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """A formula names the target, if it has a left side."""
        if len(self.cluster) > 2 or len(set(self.cluster)) < len(self.cluster):
            raise InputError(f"--cluster takes one column or two different ones, not {listed(self.cluster)}.")
        if not isinstance(self.base, Mapping):
            raise InputError("--base takes a level for each column, as in {'region': 'north'}.")
        if not isinstance(self.hash, Mapping):
            raise InputError("--hash takes a number of slots for each column, as in {'user': 1024}.")
        for name, slots in self.hash.items():
            if not (isinstance(slots, Integral) and 2 <= int(slots) <= MOST_BUCKETS):
                raise InputError(f"--hash takes 2 to {MOST_BUCKETS:,} slots for {name!r}, not {slots!r}.")
        if (formula := self.parsed_formula) is None:
            return
        if self.terms != "linear":
            raise InputError("--terms chooses the terms where there is no formula. Write s(x) or s(a, b) in it.")
        if self.degree > 1:
            raise InputError("--degree does not apply to a formula. Write poly(x, 2) or (a + b)^2 in it.")
        if self.offset and formula.offset:
            raise InputError("--offset and the formula both give an offset. Give one.")
        if self.features is not None and not formula.has_dot:
            raise InputError("--features applies to a formula only if that has a dot, which then stands for them.")
        if formula.targets and self.target and tuple(self.target) != formula.targets:
            raise InputError(f"--target is {listed(self.target)}, but the formula has another. Leave out --target.")
        object.__setattr__(self, "target", formula.targets or self.target)
        # Codes such as 17, 18 and 18b would otherwise be read as numbers, and the last refused.
        taken = {*self.categorical, *self.ordinal, *self.hash, self.weight, self.offset, self.exposure, self.time}
        levels = (name for name in formula.only_levels if name not in taken)
        object.__setattr__(self, "categorical", (*self.categorical, *levels))

    @property
    def parsed_formula(self) -> Formula | None:
        return None if self.formula is None else Formula.parse(self.formula)

    @property
    def named_features(self) -> tuple[str, ...]:
        """Those that the user asked for, which are used whatever they look like."""
        formula = self.parsed_formula
        return tuple(dict.fromkeys([*(self.features or ()), *(formula.inputs if formula else ())]))

    @property
    def pools(self) -> bool:
        return bool(self.min_level_count or self.max_levels)

    @property
    def term_options(self) -> dict[str, object]:
        """Those that were given of the options that choose the terms."""
        return {"degree": self.degree} if self.degree > 1 else {}

    @property
    def no_features(self) -> set[str]:
        """The columns that are features only by name. --hash or --categorical makes one of a cluster."""
        return {*self.reserved}.difference(self.hash, {*self.cluster} & {*self.categorical})

    @property
    def reserved(self) -> list[str]:
        """The columns with a role other than feature."""
        formula, others = self.parsed_formula, (self.weight, self.offset, self.exposure, self.group, self.time)
        return [
            *self.target,
            *filter(None, others),
            *self.cluster,
            *(columns_in(formula.offset) if formula and formula.offset else ()),
        ]


def candidates_of(table: Table, roles: Roles) -> tuple[list[str], dict[str, list[str]]]:
    """The columns that may be features, and by reason those that only some files have."""
    formula, named = roles.parsed_formula, roles.named_features
    table.require([*roles.reserved, *named, *roles.categorical, *roles.ordinal, *roles.hash])
    table.require(formula.mentioned if formula else ())
    table.require(name for name in roles.drop if name not in table.types)  # one file may lack it
    for names, problem in (
        (roles.target, "is named twice in --target"),
        (roles.features or (), "is named twice in --features"),
        ([*roles.target, *named], "is both the target and a feature"),
        ([*roles.target, *roles.ordinal], "is the target, which --ordinal does not apply to"),
        ([*{*roles.categorical}, *roles.ordinal], "is in both --categorical and --ordinal"),
        ([*roles.hash, *roles.ordinal], "is in both --hash and --ordinal"),
        ([*roles.hash, *roles.base], "is hashed, which leaves no level for --base"),
        ([*roles.target, *roles.hash], "is the target, which --hash does not apply to"),
        ([*roles.target, *roles.cluster], "is both the target and a cluster"),
        ([*{*roles.drop}, *{*named, *roles.target}], "is both used and dropped"),
    ):
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Column {twice[0]!r} {problem}. Give it one role.")
    if roles.group is not None and roles.time is not None:
        raise InputError("Rows are split by --group or by --time, not both. Leave one out.")
    taken = roles.no_features.union(roles.drop)
    names = [name for name in table.columns if name not in taken] if roles.features is None else list(roles.features)
    names = list(dict.fromkeys([*(names if formula is None or formula.has_dot else ()), *named]))
    with_levels = (*(name for name in roles.categorical if name not in roles.cluster), *roles.ordinal, *roles.hash)
    if unused := [name for name in with_levels if name not in {*names, *roles.target}]:
        raise InputError(f"Column {unused[0]!r} is not a feature, so it has no levels. Add it to --features.")
    partial = [name for name in names if name not in named and not table.is_in_all(name)]
    # Some files may end their lines with a delimiter, and others not; or only some may have stored an index.
    surplus = {name for name in partial if is_unnamed(name) or is_written_index(name) or name in table.index}
    further = [
        name for name in partial if name not in {*surplus, *roles.ordinal, *roles.hash} and table.is_further(name)
    ]
    left_out = {"absent from some files (add to them to use)": further} if further else {}
    return [name for name in names if name not in surplus and name not in further], left_out


def columns_in_use(table: Table, roles: Roles) -> list[str]:
    """All that a fit may read."""
    return [*candidates_of(table, roles)[0], *roles.reserved]
