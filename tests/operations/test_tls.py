import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from distributed import Security

from linfold import tls


def test_a_broken_connection_leaves_another_open():
    tls.dask_setup()
    security = Security.temporary()
    serving = security.get_listen_args("scheduler")["ssl_context"]
    calling = security.get_connection_args("client")["ssl_context"]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:

        def connected():
            caller = pool.submit(lambda: calling.wrap_socket(socket.create_connection(listener.getsockname())))
            served = serving.wrap_socket(listener.accept()[0], server_side=True)
            served.setblocking(False)
            return served, caller.result()

        (healthy, _peer), (broken, lost) = connected(), connected()
        lost.shutdown(socket.SHUT_RDWR)
        lost.close()
        time.sleep(0.05)
        with suppress(OSError):
            broken.recv(1)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
