"""Ends the flow runs that their own process could not, which Prefect would show as running for ever."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import TaskRunFilter
from prefect.client.schemas.objects import State, StateType
from prefect.exceptions import ObjectNotFound

from linfold.flows.tracking.open_runs import FinalState, postponed

SCHEDULE_FLOW = "linfold-schedule"


def as_state(final: FinalState) -> State[None]:
    return State(type=StateType(final.type), name=final.name, message=final.message)


def end_postponed(client: SyncPrefectClient) -> None:
    for flow_run_id, final in postponed():
        end_flow_run(client, flow_run_id, final)


def end_flow_run(client: SyncPrefectClient, flow_run_id: str, final: FinalState) -> None:
    """Unless it has ended already; along with its unfinished tasks, and the scheduled run that it was part of."""
    with suppress(ObjectNotFound):
        run = client.read_flow_run(UUID(flow_run_id))
        if run.state is None or (run.state.is_final() and not run.state.is_crashed() and not final.is_correction):
            return
        client.set_flow_run_state(run.id, as_state(final), force=final.type != "CRASHED")
        unfinished = {"flow_run_id": {"any_": [run.id]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
        for task in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(unfinished)):
            client.set_task_run_state(task.id, as_state(final), force=True)
        if final.type == "FAILED" or final.is_correction:  # the scheduled run may still be trying again
            return
        parent_id = run.parent_task_run_id and client.read_task_run(run.parent_task_run_id).flow_run_id
        # A user's own flow may have run ours in another process, and still be alive.
        if parent_id and client.read_flow(client.read_flow_run(parent_id).flow_id).name == SCHEDULE_FLOW:
            end_flow_run(client, str(parent_id), final)
