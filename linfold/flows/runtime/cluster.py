"""Where a job computes, within which limits, and whether the workers there are fit for it."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from linfold import __version__
from linfold.core import engine
from linfold.datasets.io.files import File
from linfold.datasets.io.table import Table
from linfold.errors import InputError, LinfoldError, UnavailableError
from linfold.flows.home import LOOPBACK
from linfold.job import Job, is_address

CONNECT_SECONDS = 10
CHECKED_FILES = 32
"""By each worker beforehand. Every task checks its own file as well."""
_VERSION = "linfold:__version__"
"""Looked up by a function of the standard library, which a process without linfold can still run."""


@contextmanager
def resources(job: Job) -> Iterator[None]:
    if job.scratch and not Path(job.scratch).is_dir():
        raise InputError(f"--scratch {job.scratch} is not a folder. Create it, or name another.")
    with engine.limits(job.memory_limit, job.scratch), ExitStack() as stack:
        if job.workers:
            _start_workers(job, stack)
        elif job.scheduler:
            stack.enter_context(_client_of(job.scheduler))
        if client := engine.cluster():
            with watching():  # which ends by vetting the workers
                if not client.nthreads():
                    logging.getLogger("linfold").info("Waiting for a Dask worker.")
                    client.submit(int, pure=False).result()  # an adaptive cluster starts workers only for tasks
            if job.scratch:
                _require_scratch(job.scratch)
        yield


@contextmanager
def watching() -> Iterator[None]:
    """Explains what a cluster does to a step of the work, and vets the workers that joined during it."""
    if (client := engine.cluster()) is None:
        yield
        return
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError
    from distributed.scheduler import NoWorkerError

    try:
        yield
        _require_linfold()
    except LinfoldError:
        raise
    except KilledWorker as error:
        raise LinfoldError(
            f"{error.allowed_failures + 1} Dask workers died on the same task, most likely for lack of memory. "
            "Give them more, or lower --memory-limit."
        ) from None
    except Exception as error:
        lost = CancelledError, ClosedClientError, CommClosedError, NoWorkerError
        # A question to a scheduler that has gone ends in a plain OSError.
        if isinstance(error, lost) or isinstance(error.__cause__, CommClosedError) or client.status != "running":
            raise UnavailableError(f"The Dask cluster was lost during the run: {error}") from None
        with suppress(OSError):
            _require_linfold()  # the likelier cause
        raise


def _require_linfold() -> None:
    """The scheduler opens our tasks and the workers run them, so all of them need this very version."""
    try:
        versions = {"scheduler": engine.cluster().run_on_scheduler(resolve_name, _VERSION)}
    except ImportError as error:
        versions = {"scheduler": error}
    versions |= {f"worker {address}": found for address, found in _ask_workers(resolve_name, _VERSION).items()}
    for process, found in versions.items():
        if found != __version__:
            has = f"linfold {found}" if isinstance(found, str) else "no linfold"
            raise LinfoldError(
                f"The Dask {process} has {has}. Install linfold {__version__} on the scheduler and on every worker."
            )


def require_visible(table: Table) -> None:
    """Workers read their own partitions, so each must find the files as the driver did."""
    if engine.cluster() is None or not table.files:
        return
    spread = table.files[:: -(-len(table.files) // CHECKED_FILES)]
    for address, fault in _ask_workers(_first_unseen, spread).items():
        if fault is not None:
            raise InputError(
                f"The Dask worker {address} cannot read {fault if isinstance(fault, str) else f'the data ({fault})'}. "
                "Give every worker the same files, at the same path or URL, and the means to read them."
            )


async def _first_unseen(files: Sequence[File]) -> str | None:
    for file in files:
        try:
            await asyncio.to_thread(file.check_unchanged)  # the event loop has heartbeats to send
        except InputError:
            return f"{file.location} (it finds no such file, or another version)"
        except Exception as error:
            return f"{file.location} ({type(error).__name__})"  # the message may cite a credential
    return None


def _require_scratch(folder: str) -> None:
    for address, is_there in _ask_workers(Path(folder).is_dir).items():
        if is_there is not True:
            raise InputError(f"--scratch {folder} is not a folder on the Dask worker {address}. Create it there.")


def _ask_workers(question: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Each worker's answer or error. One that has left meanwhile does no harm."""
    answers = engine.cluster().run(question, *arguments, on_error="return")
    return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}


def _start_workers(job: Job, stack: ExitStack) -> None:
    """Whoever reaches a scheduler or a worker can run code, so they admit only a certificate made for this run."""
    import dask.config
    from distributed import Client, LocalCluster
    from distributed.system import MEMORY_LIMIT

    # They serve HTTP even without a dashboard.
    stack.enter_context(dask.config.set({f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}))
    workers = LocalCluster(
        n_workers=job.workers,
        threads_per_worker=1,
        # Ours bounds the data, where Dask's kills the process.
        memory_limit=None if job.memory_limit else MEMORY_LIMIT // (job.workers or 1),
        security=True,
        host=LOOPBACK,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
        local_directory=job.scratch,
    )
    stack.enter_context(Client(stack.enter_context(workers)))


def _client_of(scheduler: str) -> Any:
    from distributed import Client
    from distributed.comm.core import FatalCommClosedError

    if not (is_address(scheduler) or Path(scheduler).is_file()):  # Dask would wait for the file for ever
        raise InputError(f"--scheduler {scheduler} is neither a scheduler file nor an address such as tcp://host:8786.")
    client: Any = Client.__new__(Client)
    try:
        with ExitStack() as failing:
            # One that failed to connect would close when collected, which can deadlock the start of the next.
            failing.callback(client.__del__)
            place = {"address" if is_address(scheduler) else "scheduler_file": scheduler}
            client.__init__(**place, timeout=CONNECT_SECONDS)
            failing.pop_all()
        return client
    except (ValueError, TypeError, RuntimeError, FatalCommClosedError) as error:
        raise InputError(
            f"Cannot use --scheduler {scheduler}: {str(error).rstrip('.')}. Give an address such as tcp://host:8786, "
            "or for tls:// set Dask's distributed.comm.tls settings."
        ) from None
    except OSError:
        raise UnavailableError(f"No Dask scheduler answers at {scheduler}.") from None
