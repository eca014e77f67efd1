"""Every use of aiokafka's private parts, and every method of its objects that we replace.

Most of it closes clients without waiting for a broker, which aiokafka cannot do. The library is
pinned to one minor version, and tests/libraries fails if a name that is used here disappears.
"""

import asyncio
import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import aiokafka.client
import aiokafka.conn
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.conn import AIOKafkaConnection, CloseReason
from aiokafka.errors import (
    IncompatibleBrokerVersion,
    KafkaError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.protocol.metadata import MetadataRequest

if TYPE_CHECKING:
    from aiokafka.admin import AIOKafkaAdminClient

_NEVER_CREATED: set[str] = set()


class KerberosError(KafkaError):  # type: ignore[misc]
    """What the gssapi library raised, as the only kind of error that aiokafka's tasks survive."""


class TokenError(KafkaError):  # type: ignore[misc]
    """No token could be had. It is a KafkaError, since any other would end aiokafka's tasks."""

    def __init__(self, text: str, *, is_refusal: bool = False) -> None:
        super().__init__(text)
        self.text = text
        self.is_refusal = is_refusal


class _KerberosLogin(aiokafka.conn.SaslGSSAPIAuthenticator):  # type: ignore[misc]
    def _step(self, payload: bytes | None) -> Any:
        try:
            return super()._step(payload)
        except aiokafka.conn.gssapi.exceptions.GSSError as error:
            raise KerberosError(str(error)) from None


def report_kerberos_errors() -> None:
    aiokafka.conn.SaslGSSAPIAuthenticator = _KerberosLogin


@functools.cache
def notice_closed_sockets() -> None:
    """aiokafka hears that a socket has closed only a few passes of the event loop later.

    Under uvloop, a write in between raises RuntimeError, which none of aiokafka's tasks survives.
    """
    AIOKafkaConnection.send = _unless_closed(AIOKafkaConnection.send)
    AIOKafkaConnection._send_sasl_token = _unless_closed(AIOKafkaConnection._send_sasl_token)


def _unless_closed(send: Callable[..., Any]) -> Callable[..., Any]:
    def checked(connection: AIOKafkaConnection, *arguments: Any, **named: Any) -> Any:
        if connection._writer and connection._writer.is_closing():
            connection.close(reason=CloseReason.CONNECTION_BROKEN)  # so that `send` says so
        return send(connection, *arguments, **named)

    return checked


def forbid_auto_creation(topics: Iterable[str]) -> None:
    """A broker may create any topic that a client asks about, with settings that lose data.

    aiokafka has no option for this, so it is changed for the process, but only for these topics.
    """
    _NEVER_CREATED.update(topics)
    aiokafka.client.MetadataRequest = _metadata_request


def _metadata_request(topics: list[str] | None = None) -> Any:
    return MetadataRequest(topics, _NEVER_CREATED.isdisjoint(topics or ()))


def note_missing_topics(client: AIOKafkaClient, missing: set[str]) -> None:
    """Keep in `missing` the topics that Kafka last told this client do not exist."""
    update = client.cluster.update_metadata

    def note(metadata: Any) -> None:
        missing.clear()
        unknown = UnknownTopicOrPartitionError.errno
        missing.update(name for code, name, *_ in metadata.topics if code == unknown)
        update(metadata)

    client.cluster.update_metadata = note


def client_of(consumer: AIOKafkaConsumer) -> AIOKafkaClient:
    return consumer._client


async def topic_errors(admin: "AIOKafkaAdminClient", topics: list[str]) -> dict[str, Any]:
    """The class of error for each, which is NoError for a topic that exists. It creates none."""
    metadata = await admin._send_request(MetadataRequest(topics, allow_auto_topic_creation=False))
    return {name: for_code(code) for code, name, *_ in metadata.topics}


def read_committed(consumer: AIOKafkaConsumer) -> None:
    """For a consumer that another library made, before it starts."""
    consumer._isolation_level = "read_committed"


def set_fetch_wait(consumer: AIOKafkaConsumer, wait_ms: int) -> None:
    """For a consumer that another library made, before it starts."""
    consumer._fetch_max_wait_ms = wait_ms


async def keep_to_a_live_broker(admin: "AIOKafkaAdminClient") -> None:
    """aiokafka draws a broker for each call, and one that has just died is still listed."""
    client = admin._client
    brokers = [broker.nodeId for broker in client.cluster.brokers()]
    for broker in random.sample(brokers, len(brokers)):
        if await client.ready(broker):
            client.get_random_node = itertools.repeat(broker).__next__
            return


async def send_raw(admin: "AIOKafkaAdminClient", request: Any, broker: int | None = None) -> Any:
    """Send one version of a message that aiokafka has no call for."""

    def if_understood(versions: dict[int, tuple[int, int]]) -> Any:
        oldest, newest = versions.get(request.API_KEY, (0, -1))
        if not oldest <= request.API_VERSION <= newest:  # the broker would only hang up
            raise IncompatibleBrokerVersion(f"it does not know {type(request).__name__.strip('_')}")
        return request

    return await admin._send_request(SimpleNamespace(prepare=if_understood), broker)


async def stop_admin(admin: "AIOKafkaAdminClient") -> None:
    await _hang_up(admin._client)


async def stop_consumer(consumer: AIOKafkaConsumer | None) -> None:
    if consumer is None:
        return
    consumer._client.close = functools.partial(_hang_up, consumer._client)  # stop() calls it
    # Its own task, because stop() can raise the CancelledError of a task that it cancels.
    stopping = asyncio.ensure_future(consumer.stop())
    await asyncio.wait([stopping], timeout=1)
    stopping.cancel()
    with contextlib.suppress(KafkaError, OSError):
        if stopping.done() and not stopping.cancelled():
            stopping.result()
    await consumer._client.close()


async def stop_producer(producer: AIOKafkaProducer) -> None:
    """Abandons what is unacknowledged; `stop()` would wait for it without end."""
    producer._closed = True
    _fail_batches(producer._message_accumulator)
    await _hang_up(producer.client)
    if task := producer._sender.sender_task:
        task.cancel()
        await asyncio.wait([task], timeout=1)
    # The sender may have reconnected in between.
    with contextlib.suppress(KafkaError, OSError):
        await _hang_up(producer.client)


async def _hang_up(client: AIOKafkaClient) -> None:
    """Under TLS, `close()` awaits the goodbye of a broker that may be in a long poll, or frozen.

    And once that wait has been cancelled, a second `close()` raises CancelledError.
    """
    connections = client._conns
    client._conns = {}
    for connection in connections.values():
        hang_up(connection)
    await AIOKafkaClient.close(client)


def hang_up(connection: AIOKafkaConnection) -> None:
    if writer := connection._writer:
        writer.transport.abort()
    connection.close(reason=CloseReason.SHUTDOWN)


def _fail_batches(accumulator: Any) -> None:
    """`fail_all` alone logs a traceback for each batch that awaits a retry, or that none awaits."""
    accumulator.reenqueue = _end_retry
    pending = accumulator._pending_batches
    pending.update(batch for queue in accumulator._batches.values() for batch in queue)
    accumulator.fail_all(KafkaError("the connection was closed"))
    for batch in pending:
        for future in (batch.future, batch._drain_waiter):
            if not future.cancelled():
                future.exception()


def _end_retry(_batch: object) -> None:
    """A send that was backing off wakes to find its batch failed, and would raise KeyError."""
    raise asyncio.CancelledError
