"""Opening the port, and serving on it."""

import socket
from typing import Any

import uvicorn

from unmask.errors import UnmaskError

SHUTDOWN_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UnmaskError(f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from None
    # Connections inherit this. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="error", access_log=False, server_header=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS
    )
    return uvicorn.Server(config)
