"""Code and cost matrices as spreadsheets save them."""

import pytest

from linfold import InputError
from linfold.flows.planning.matrices import read_code, read_costs

COSTS = ",non,déjà\nnon,0,1.5\ndéjà,20,0\n"
CODE = ((1, -1, 1), (0, 1, -1), (-1, 1, 1))


@pytest.mark.parametrize(
    "saved",
    [
        COSTS.replace(",", ";").replace(".", ",").encode("cp1252"),
        COSTS.replace(",", "\t").encode("utf-16"),
        COSTS.replace("\n", ",\r\n"),
        "Costs of a mistake,,\n\n" + COSTS,
        "sep=;\n" + COSTS.replace(",", ";"),
    ],
)
def test_costs_in_any_style(write, saved):
    assert read_costs(str(write(saved)), ("déjà", "non")) == ((0, 20), (1.5, 0))


def test_a_cost_that_could_be_a_thousand_is_refused(write):
    with pytest.raises(InputError, match="'1,500'"):
        read_costs(str(write("0;1,500\n1;0\n")), (0, 1))


def test_labels_that_look_like_code_are_never_taken_for_it(write):
    rows = "1,−1,1,1\n-1,1,-1,1\n0,0,1,-1\n"
    assert read_code(str(write("class,0,1,2\n" + rows)), (-1, 0, 1)) == CODE
    with pytest.raises(InputError, match="could be labels or code"):
        read_code(str(write(rows)), (-1, 0, 1))


def test_a_spare_code_word_is_not_a_header(write):
    with pytest.raises(InputError, match="has 4 rows"):
        read_code(str(write("1,1,1\n1,-1,1\n0,1,-1\n-1,1,1\n")), ("a", "b", "c"))
