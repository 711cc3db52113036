"""The form of an error that may be stored: it cites files, lines and columns, but no cell of the data."""

import os
import re
import traceback
from collections.abc import Sequence
from copy import copy
from typing import Any

from linfold.credentials import MASK, conceal, secrets_in
from linfold.errors import ConvergenceError, LinfoldError, SeparationError
from linfold.job import Job

LONGEST_MESSAGE = 4000

_QUOTED = re.compile(
    r"""(?P<name>\b(?:[Cc]olumn|target|key|you\ mean)\ )?
        (?<!\w) b? (?P<mark>['"]) (?P<text>(?:\\.|(?!(?P=mark))[^\\])*) (?:(?P=mark)|\\?\Z)""",
    re.VERBOSE | re.DOTALL,
)
_SERVERS = ("MLFLOW_TRACKING_URI", "PREFECT_API_URL")
_KEYS = (
    "PGPASSWORD",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
)
_SHORTEST_KEY = 8
"""A shorter one, as emulators take, is also an ordinary word."""


class Redactor:
    """Readers quote whatever they take from a file, so all quoted text is masked unless it is known to be a name."""

    def __init__(self, job: Job, locations: Sequence[str] = ()) -> None:
        urls = (*job.locations, *locations, *(os.environ.get(name, "") for name in _SERVERS))
        keys = [key for name in _KEYS if len(key := os.environ.get(name, "")) >= _SHORTEST_KEY]
        self._secrets = [*(secret for url in urls for secret in secrets_in(url)), *keys]
        self._options = set(_texts(job.options()))

    def conceal(self, text: str) -> str:
        """Without credentials."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return conceal(text)

    def concealed(self, error: Exception) -> Exception:
        """For the caller, who may see the data, but whose log should hold no credential."""
        shown = "".join(traceback.format_exception(error))
        if not any(secret in shown for secret in self._secrets):
            return error
        concealed = copy(error) if isinstance(error, LinfoldError) else LinfoldError()
        concealed.args, concealed.__suppress_context__ = (self.conceal(str(error)),), True
        return concealed

    def stored(self, error: BaseException) -> str:
        """Without credentials or cells. Nothing is known of an unexpected error's message, so it is left out."""
        if not isinstance(error, Exception):
            return "Interrupted"
        if not isinstance(error, LinfoldError):
            frames = traceback.extract_tb(error.__traceback__)
            places = "".join(f"\n  {frame.filename}, line {frame.lineno}, in {frame.name}" for frame in frames[-20:])
            cause = f" ({os.strerror(error.errno)})" if isinstance(error, OSError) and error.errno else ""
            return f"Unexpected {type(error).__name__}{cause}. The process's own output has its message.{places}"
        names_terms = isinstance(error, SeparationError | ConvergenceError)  # which are parts of the model
        message = self.conceal(str(error))
        return (message if names_terms else _QUOTED.sub(self._masked, message))[:LONGEST_MESSAGE]

    def _masked(self, quoted: re.Match[str]) -> str:
        is_known = quoted["name"] or quoted["text"] in self._options or re.fullmatch(r"\W|\\t", quoted["text"])
        return quoted[0] if is_known else f"'{MASK}'"


def _texts(value: Any) -> list[str]:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return [text for item in items for text in _texts(item)] if isinstance(items, list) else [str(value)]
