"""Makes a job into a Prefect deployment, and serves it unless a work pool will."""

import asyncio
import logging
import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

from prefect import get_client, serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.server.schemas.schedules import CronSchedule
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from linfold.credentials import secrets_in
from linfold.datasets.io.where.condition import parse
from linfold.datasets.predictions import check_out
from linfold.errors import InputError
from linfold.flows.scheduled import Routine, scheduled_flow
from linfold.flows.servers.connect import prefect_server
from linfold.job import Job, explain

MOST_JOB_BYTES = 450_000
NO_OVERLAP = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)


def schedule(
    job: Job,
    file: str,
    cron: str,
    timezone: str = "UTC",
    work_pool: str | None = None,
    name: str | None = None,
    **options: Any,
) -> str:
    """Returns once the pool has the deployment, or serving has been stopped. `options` are those of a `Routine`."""
    routine, first = _routine(job, options), _first_time(cron, timezone)
    title = name or f"{Path(file).stem}-{routine.command}"
    if re.search("[/%&<>]", title):
        raise InputError(f"A deployment's name, here {title}, cannot hold / % & < or >. Give another --name.")
    deployment = RunnerDeployment.from_flow(
        scheduled_flow,
        title,
        schedule=Cron(cron, timezone=timezone),
        paused=False,
        concurrency_limit=NO_OVERLAP,
        parameters={"routine": routine.model_dump(mode="json", exclude_defaults=True)},
        description=str(Path(file).resolve()),
        version=scheduled_flow.version,
        work_pool_name=work_pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    summary = f"{deployment.full_name} runs next at {first:%Y-%m-%d %H:%M} ({timezone})"
    with prefect_server() as embedded:
        if not name:
            _check_name_is_ours(deployment)
        if work_pool:
            _check_pool(work_pool, is_embedded=embedded is not None)
            deployment.apply()
            return f"{summary} on the work pool {work_pool}."
        logging.getLogger("linfold").info("%s, if this command is still running. Ctrl-C pauses it.", summary)
        serve(deployment, print_starting_message=False)
    return f"Paused {deployment.full_name}."


def _routine(job: Job, options: dict[str, Any]) -> Routine:
    """A run starts in another folder, and knows only what Prefect has stored."""
    paths = {name: options[name] for name in options.keys() & {"evaluate", "predict", "out"}}
    if any(secrets_in(location) for location in (*job.locations, *paths.values())):
        raise InputError(
            "A schedule is stored by Prefect, so its URLs cannot hold credentials or a query. Give them to the "
            "processes that run it in their environment, such as AWS_ACCESS_KEY_ID or PGPASSWORD."
        )
    if "out" in paths:
        check_out(paths["out"], options.get("partition_by", ()))
    if job.where is not None:
        parse(job.where)
    absolute = {
        name: os.path.join(Path.cwd(), os.path.expanduser(path)) for name, path in paths.items() if ":/" not in path
    }
    if len(job.model_dump_json()) > MOST_JOB_BYTES:
        raise InputError(
            f"Prefect stores a scheduled job of up to {MOST_JOB_BYTES // 1000} kB. Name its files by a folder or glob."
        )
    try:
        return Routine.model_validate({"job": job} | options | absolute)
    except ValidationError as error:
        raise InputError(explain(error, options)) from None


def _first_time(cron: str, timezone: str) -> datetime:
    """As the server reckons it, which accepts the 30th of February and then never runs."""
    if timezone not in available_timezones():
        raise InputError(f"--timezone {timezone} is unknown. Give a name such as UTC or Europe/Paris.")
    try:
        [first] = asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(1))
    except ValueError:
        raise InputError(
            f"--cron cannot be {cron!r}. Give a minute, hour, day, month and weekday that occur, such as '0 2 * * *'."
        ) from None
    return first


def _check_name_is_ours(deployment: RunnerDeployment) -> None:
    """Two folders may each have a job.toml, and the second must not replace the first one's schedule."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        if (source := client.read_deployment_by_name(deployment.full_name).description) != deployment.description:
            raise InputError(
                f"The deployment {deployment.name} was made from {source}. Give another --name, or "
                f"--name {deployment.name} to replace it."
            )


def _check_pool(name: str, is_embedded: bool) -> None:
    if is_embedded:
        raise InputError("--work-pool needs a Prefect server that its workers can reach. Set PREFECT_API_URL.")
    try:
        with get_client(sync_client=True) as client:
            client.read_work_pool(name)
    except ObjectNotFound:
        raise InputError(
            f"There is no work pool {name!r}. Start a worker that makes it: prefect worker start --type process --pool "
            f"{name}"
        ) from None
