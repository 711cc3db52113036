"""Ends the flow runs of processes that were killed, which Prefect would show as running for ever."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

_MESSAGE = "Its process was killed."


def mark_crashed(client: SyncPrefectClient, flow_run_id: str) -> None:
    """Along with its unfinished tasks, unless it has ended already."""
    with suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run_id)).state
        if state and not state.is_final():
            client.set_flow_run_state(UUID(flow_run_id), Crashed(message=_MESSAGE))
        unfinished = {"flow_run_id": {"any_": [flow_run_id]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
        if state and not (state.is_completed() or state.is_failed()):
            for task in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(unfinished)):
                client.set_task_run_state(task.id, Crashed(message=_MESSAGE), force=True)
