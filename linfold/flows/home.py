"""The folder that holds the embedded servers' state."""

import os
from pathlib import Path

from linfold.errors import InputError

LOOPBACK = "127.0.0.1"


def home() -> Path:
    folder = Path(os.environ.get("LINFOLD_HOME") or "~/.linfold").expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Set LINFOLD_HOME elsewhere.") from None
    return folder


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_tracking_uri()


def embedded_tracking_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"
