"""The flows' real Prefect server and MLflow store, and how many generated cases each test takes."""

import os
from pathlib import Path

import pytest

from tests.flows.conftest import artifact, experiment, home, mlflow, train  # noqa: F401

QUICK_CASES = 7


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """After the flows' tests and in their worker, since a process has one home at a time."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("flows"))


def pytest_generate_tests(metafunc):
    """`make parity` asks for many more cases. A failure's seed is in its name."""
    if "case_seed" in metafunc.fixturenames:
        metafunc.parametrize("case_seed", range(int(os.environ.get("LINFOLD_PARITY_CASES", QUICK_CASES))))
