"""Points Prefect at the configured server, or else at the embedded one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prefect import get_client, settings
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from linfold.credentials import conceal
from linfold.errors import UnavailableError
from linfold.flows.servers.embedded import EmbeddedServer


@contextmanager
def prefect_server() -> Iterator[EmbeddedServer | None]:
    """Yields the embedded server, if that is the one in use."""
    with ExitStack() as stack:
        server = None
        if url := settings.get_current_settings().api.url:
            _check_answers(url)
        else:
            server = EmbeddedServer.of_home()
            stack.enter_context(server.running())
            stack.enter_context(
                settings.temporary_settings(
                    {
                        "api.url": f"{server.url}/api",
                        "api.auth_string": server.password_file.read_text(),
                        "ui_url": server.url,
                        "results.local_storage_path": server.folder / "storage",
                    }
                )
            )
        # Task states and logs are sent in the background, and must arrive while the server is held.
        stack.callback(EventsWorker.drain_all)
        stack.callback(APILogWorker.drain_all)
        yield server


def _check_answers(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UnavailableError(conceal(f"The Prefect server at {url} does not answer: {error}"))
