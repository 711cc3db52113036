"""Where a job computes, and within which limits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from linfold.core import engine
from linfold.errors import InputError, LinfoldError
from linfold.flows.home import LOOPBACK
from linfold.job import Job

CONNECT_SECONDS = 10


@contextmanager
def resources(job: Job) -> Iterator[None]:
    if job.scratch and not Path(job.scratch).is_dir():
        raise InputError(f"--scratch {job.scratch} is not a folder. Create it, or name another.")
    with engine.limits(job.memory_limit, job.scratch), ExitStack() as stack:
        if job.workers or job.scheduler:
            _connect(job, stack)
        yield


def _connect(job: Job, stack: ExitStack) -> None:
    from distributed import Client, LocalCluster

    cluster = job.scheduler or stack.enter_context(
        LocalCluster(
            n_workers=job.workers,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},  # it serves HTTP even without a dashboard
            local_directory=job.scratch,
        )
    )
    try:
        stack.enter_context(Client(cluster, timeout=CONNECT_SECONDS))
    except ValueError as error:
        raise InputError(f"--scheduler {job.scheduler} is no address such as tcp://host:8786: {error}") from None
    except OSError:
        raise LinfoldError(f"No Dask scheduler answers at {job.scheduler}.") from None
