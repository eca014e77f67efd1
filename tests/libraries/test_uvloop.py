"""The services run on uvloop, which differs from asyncio's own loop."""

import asyncio

import pytest
import uvloop
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from slotbus.bus import BusSettings


@pytest.mark.parametrize("passes", range(4))
@pytest.mark.parametrize(
    "send",
    [lambda to: to.send(MetadataRequest([])), lambda to: to._send_sasl_token(b"token")],
    ids=["a request", "a login"],
)
def test_a_write_to_a_socket_that_has_just_closed_is_an_error_to_retry(kafka, send, passes):
    host, _, port = BusSettings(kafka=kafka).client_options()["bootstrap_servers"].rpartition(":")

    async def write():
        connection = await create_conn(host, int(port))
        connection._writer.transport.abort()
        for _ in range(passes):  # of the event loop, in which the news travels to aiokafka
            await asyncio.sleep(0)
        await send(connection)

    with pytest.raises(KafkaConnectionError):
        uvloop.run(write())
