"""A Dask preload that keeps one broken TLS connection from closing the others of its thread.

Python leaves a failed system call in OpenSSL's error queue, and then blames the next connection that would block
(CPython issue 148594). Dask closes connections abruptly, so healthy workers and clients are dropped at random.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def dask_setup(_: object = None) -> None:
    _patch_sockets()


@cache
def _patch_sockets() -> None:
    for name in ("read", "send", "do_handshake"):
        setattr(ssl.SSLSocket, name, _clearing_errors(getattr(ssl.SSLSocket, name)))


def _clearing_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except ConnectionError:
            with suppress(ssl.SSLError):  # Python has no call to empty the queue, but this failure does
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return call
