"""Picks free loopback ports, outside the range that outgoing connections use."""

import errno
import itertools
import secrets
import socket

from slotbus.local_kafka.errors import LocalKafkaError

LOOPBACK = "127.0.0.1"

# Below the range that outgoing connections draw from, so that none of those takes the port while
# its server is starting or restarting.
_FIRST = 20_000
_COUNT = 12_000
_turns = itertools.count(secrets.randbelow(_COUNT))


def free_port() -> int:
    """A loopback port that nothing uses now, and that earlier calls did not give."""
    for _ in range(_COUNT):
        port = _FIRST + next(_turns) * 7919 % _COUNT
        if _bind_error(LOOPBACK, port) is None:
            return port
    raise LocalKafkaError(f"no port from {_FIRST} to {_FIRST + _COUNT - 1} is free")


def require_free(host: str, port: int) -> None:
    error = _bind_error(host, port)
    if error is None:
        return
    if error.errno == errno.EADDRINUSE:
        raise LocalKafkaError(
            f"port {port} on {host} is taken. Choose another with --port or, if a Kafka is "
            f"listening there, use it with --kafka {host}:{port}"
        )
    raise LocalKafkaError(f"cannot listen on {host}:{port}: {error.strerror}")


def _bind_error(host: str, port: int) -> OSError | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None
