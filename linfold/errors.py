"""The failures that linfold explains in one line."""


class LinfoldError(Exception):
    """A failure whose message names the cause and the remedy; the command prints no traceback."""


class InputError(LinfoldError, ValueError):
    """The data or the options are wrong; the command exits with status 2."""


class SeparationError(InputError):
    """The likelihood has no maximum, because some terms predict some rows perfectly."""


class ConvergenceError(LinfoldError):
    """A solver ran out of passes before it reached the optimum."""


class ScratchError(LinfoldError):
    """The scratch disk is full or cannot be written."""


class TransientError(LinfoldError):
    """The same run may well succeed later, so a schedule tries it again."""


class UnavailableError(TransientError):
    """A server or a cluster does not answer."""


class UnpublishedError(TransientError):
    """A model was trained, but MLflow did not take it. It waits in the home."""

    def __init__(self, message: str, run_id: str = "") -> None:
        super().__init__(message)
        self.run_id = run_id


class ChangedError(InputError, TransientError):
    """A file was written to, or removed, while the run was reading it."""
