"""Closing aiokafka's connections without waiting for a broker."""

from aiokafka import AIOKafkaClient
from aiokafka.conn import CloseReason


async def hang_up(client: AIOKafkaClient) -> None:
    """Under TLS, `close()` awaits the goodbye of a broker that may be in a long poll, or frozen.

    And once that wait has been cancelled, a second `close()` raises CancelledError.
    """
    connections = client._conns
    client._conns = {}
    for connection in connections.values():
        if writer := connection._writer:
            writer.transport.abort()
        connection.close(reason=CloseReason.SHUTDOWN)
    await AIOKafkaClient.close(client)
