"""A relay on loopback in front of a real server, which fails on cue."""

import socket
from contextlib import suppress
from http import HTTPStatus
from threading import Thread

from tests.operations.support import free_ports


class Relay:
    """It copies bytes, so that websockets pass too."""

    def __init__(self, server_port):
        self.server_port, [self.port] = server_port, free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.fault, self.listener, self.sockets = None, None, []
        self.mend()

    def fail(self, fault):
        """With "refusal", "hang" or an HTTP status."""
        self.fault = fault
        if fault == "refusal":
            self.close()

    def mend(self):
        if self.fault:
            self._cut(*self.sockets)
        self.fault = None
        if self.listener is None:
            self.listener = socket.create_server(("127.0.0.1", self.port))
            Thread(target=self._accept, args=[self.listener], daemon=True).start()

    def close(self):
        self._cut(*filter(None, [self.listener]), *self.sockets)
        self.listener, self.sockets = None, []

    def _accept(self, listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self.server_port))
                except OSError:
                    client.close()
                    continue
                self.sockets += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, is_request):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self.fault is None:
                    sink.sendall(data)
                elif is_request and isinstance(self.fault, int):
                    if b" HTTP/1.1\r\n" in data:
                        status = f"{self.fault} {HTTPStatus(self.fault).phrase}"
                        source.sendall(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
                    source.shutdown(socket.SHUT_WR)
        self._cut(source, sink)

    def _cut(self, *sockets):
        for one in sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()
