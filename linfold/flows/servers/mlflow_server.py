"""MLflow's server behind one password, for `linfold ui` and the Compose stack.

Its settings are in the environment: MLFLOW_BACKEND_STORE_URI, and the login that clients give in
MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.
"""

import os
from argparse import ArgumentParser
from base64 import b64encode
from hmac import compare_digest
from typing import Any

import uvicorn


class BasicAuth:
    """ASGI middleware. Only the health check needs no login."""

    def __init__(self, app: Any, login: str) -> None:
        self.app, self.expected = app, b"Basic " + b64encode(login.encode())

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or compare_digest(given, self.expected):
            await self.app(scope, receive, send)
        else:
            headers = [(b"www-authenticate", b'Basic realm="MLflow"'), (b"content-type", b"text/plain")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b"This MLflow server needs a login."})


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", required=True, type=int)
    parser.add_argument("--artifacts", required=True, help="the folder for the artifacts that clients upload")
    options, store = parser.parse_args(), os.environ["MLFLOW_BACKEND_STORE_URI"]
    login = f"{os.environ['MLFLOW_TRACKING_USERNAME']}:{os.environ['MLFLOW_TRACKING_PASSWORD']}"
    # What `mlflow server` tells its workers, which read it on import. That command cannot be given a middleware.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=store,
        _MLFLOW_SERVER_REGISTRY_STORE=store,
        _MLFLOW_SERVER_ARTIFACT_ROOT="mlflow-artifacts:/",
        _MLFLOW_SERVER_ARTIFACT_DESTINATION=options.artifacts,
        _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(store, store, "mlflow-artifacts:/")
    uvicorn.run(BasicAuth(app, login), host=options.host, port=options.port, ws="none", log_level="warning")


if __name__ == "__main__":
    main()
