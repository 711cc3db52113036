"""Ends the flow runs of processes that were killed, which Prefect would show as running for ever."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

SCHEDULE_FLOW = "linfold-schedule"
_MESSAGE = "Its process was killed."


def mark_crashed(client: SyncPrefectClient, flow_run_id: str) -> None:
    """Unless it has ended already; along with its unfinished tasks, and the scheduled run that it was part of."""
    with suppress(ObjectNotFound):
        run = client.read_flow_run(UUID(flow_run_id))
        if run.state is None or (run.state.is_final() and not run.state.is_crashed()):
            return
        client.set_flow_run_state(run.id, Crashed(message=_MESSAGE))
        unfinished = {"flow_run_id": {"any_": [run.id]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
        for task in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(unfinished)):
            client.set_task_run_state(task.id, Crashed(message=_MESSAGE), force=True)
        parent_id = run.parent_task_run_id and client.read_task_run(run.parent_task_run_id).flow_run_id
        # A user's own flow may have run ours in another process, and still be alive.
        if parent_id and client.read_flow(client.read_flow_run(parent_id).flow_id).name == SCHEDULE_FLOW:
            mark_crashed(client, str(parent_id))
