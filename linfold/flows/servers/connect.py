"""Points Prefect at the configured server, or else at the embedded one, and stops waiting for one that is lost."""

import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, cast

import httpx
from prefect import get_client, settings
from prefect.context import SettingsContext, get_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from linfold.credentials import conceal
from linfold.errors import LinfoldError, UnavailableError
from linfold.flows.home import bypass_proxies_on_loopback
from linfold.flows.servers.embedded import EmbeddedServer

PROBE_SECONDS = 10
SENDING_SECONDS = 30


def start_prefect() -> None:
    """Lets the embedded server, if that is the one in use, load while this process does."""
    bypass_proxies_on_loopback()
    if not settings.get_current_settings().api.url:
        EmbeddedServer.of_home().start()


@contextmanager
def prefect_server() -> Iterator[EmbeddedServer | None]:
    """Yields the embedded server, if that is the one in use."""
    bypass_proxies_on_loopback()
    with ExitStack() as stack:
        server = None
        if settings.get_current_settings().api.url:
            with explaining():
                _probe("/health")
        else:
            server = EmbeddedServer.of_home()
            stack.enter_context(server.running())
            updates: dict[Any, Any] = {
                "api.url": f"{server.url}/api",
                "api.auth_string": server.password_file.read_text(),
            }
            updates |= {"ui_url": server.url, "results.local_storage_path": server.folder / "storage"}
            stack.enter_context(settings.temporary_settings(updates))
        stack.callback(_finish_sending)
        yield server


@contextmanager
def explaining() -> Iterator[None]:
    """Makes a fault of the server one line."""
    try:
        yield
    except httpx.HTTPError as error:
        server = conceal(f"The Prefect server at {settings.get_current_settings().api.url}")
        if not isinstance(error, httpx.HTTPStatusError):
            raise UnavailableError(f"{server} does not answer: {conceal(str(error)) or 'no reply'}") from None
        status = error.response.status_code
        remedy = " Check PREFECT_API_AUTH_STRING or PREFECT_API_KEY." * (status in (401, 403))
        kind = UnavailableError if status >= 500 or status in (408, 429) else LinfoldError
        raise kind(f"{server} answers {status} {error.response.reason_phrase}.{remedy}") from None


def prefect_answers() -> bool:
    """One request that needs the password. Prefect's own calls would each retry for a minute."""
    try:
        _probe("/admin/version")
    except httpx.HTTPError as error:
        return isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 404  # as from Prefect Cloud
    return True


def _probe(route: Literal["/health", "/admin/version"]) -> None:
    # `temporary_settings` would validate all the settings again, which takes longer than the request.
    context = get_settings_context()
    once = context.settings.client.model_copy(update={"max_retries": 0})
    impatient = SettingsContext(profile=context.profile, settings=context.settings.model_copy(update={"client": once}))
    with get_client(sync_client=True) as client, impatient:
        client.request("GET", route, timeout=min(PROBE_SECONDS, context.settings.api.request_timeout))


def _finish_sending() -> None:
    """Task states and logs are sent in the background, and must arrive while the server is held."""
    senders = _senders()
    sending = {sender._drain() for sender, _ in senders}
    deadline = time.monotonic() + SENDING_SECONDS
    while wait(sending, timeout=2).not_done:
        if time.monotonic() > deadline or not prefect_answers():
            stop_sending(senders)
            return


def stop_sending(senders: list[tuple[Any, Any]] | None = None) -> None:
    """Drop what is queued. Prefect has no call for this, and would try each item for ten seconds before exiting."""
    for sender, task in senders or _senders():
        sender._stop()
        if task is not None:
            sender._loop.call_soon_threadsafe(task.cancel)
        sender._loop.call_soon_threadsafe(sender._done_event.set)


def _senders() -> list[tuple[Any, Any]]:
    services = list(cast(Any, EventsWorker)._instances.values())  # which all of Prefect's services share
    return [(one, one._task) for one in services if isinstance(one, EventsWorker | APILogWorker) and one._started]
