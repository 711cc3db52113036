"""Fixtures for all tests."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

# Before any library reads them: tests talk to loopback only.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    AWS_EC2_METADATA_DISABLED="true",
    # Test processes share the cores, where the threads of the reference solvers would spin against each other.
    OPENBLAS_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public reference data, which is not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the reference data is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def dask_cluster():
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, **loopback) as cluster:
        yield cluster


@pytest.fixture
def client(dask_cluster):
    """Makes two worker processes the active scheduler."""
    from distributed import Client

    with Client(dask_cluster) as client:
        yield client
