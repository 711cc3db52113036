"""A slice of the differential run, and proof that its judge notices a wrong answer. `make differential` runs it all."""

import numpy as np
import pytest

from tests.differential.cases import generate
from tests.differential.fitting import fit
from tests.differential.judging import REFUSED, RIGHT, judge


@pytest.mark.parametrize("first", range(0, 250, 25))
def test_each_case_is_right_or_refused_with_its_true_cause(first):
    assert [verdict for verdict in map(judge, range(first, first + 25)) if verdict.kind not in (RIGHT, REFUSED)] == []


def test_the_judge_notices_coefficients_that_are_a_little_off():
    outcomes = [fit(case) for case in map(generate, range(40)) if case.model != "lda"]
    with np.errstate(all="ignore"):
        noticed = [own.problems[-1].violation(own.coefs[-1] * 1.002) for own in outcomes if not own.refusal]
    assert np.mean([bool(reason) for reason in noticed]) > 0.9


def test_separation_is_flagged_after_a_step_that_saturates_rows_outright():
    assert judge(3088).kind == RIGHT
