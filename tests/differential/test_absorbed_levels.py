"""The awkward cases that have levels, fitted as if those were fixed effects."""

from linfold.core.design.design_info import DesignInfo
from tests.differential.cases import generate
from tests.differential.judging import REFUSED, RIGHT, judge

HARD = (157, 192, 1217, 1223, 1691, 2925, 3253, 4201, 7358, 8567)
"""Nearly aliased columns, huge means without an intercept, and fits that end in rounding."""


def test_each_case_is_right_or_refused_with_its_true_cause(monkeypatch):
    monkeypatch.setattr(DesignInfo, "has_fixed_effects", property(lambda design: bool(design.categorical)))
    cases = (case for case in map(generate, range(400)) if case.levels is not None and not case.l1_ratio)
    seeds = [case.seed for case in cases if case.storage in ("frame", "missing", "folds") and case.model != "softmax"]
    assert len(seeds) > 20
    assert [verdict for verdict in map(judge, [*seeds, *HARD]) if verdict.kind not in (RIGHT, REFUSED)] == []
