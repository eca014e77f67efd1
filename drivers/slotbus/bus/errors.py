"""Gives Kafka calls a deadline, and turns their failures into a `BusError` that says what to do."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Collection, Iterable

from aiokafka import errors as kafka
from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.protocol.admin import SaslAuthenticateRequest
from aiokafka.protocol.metadata import MetadataRequest

from slotbus.bus.aiokafka_internals import KerberosError, TokenError
from slotbus.bus.settings import BusSettings
from slotbus.bus.topic_specs import SPECS, remedy_for_loss
from slotbus.messages.limits import LEAST_RECORD_BYTES
from slotbus.runtime.errors import SlotbusError

DEADLINE_S = 6.0
_DIAGNOSIS_S = 3.0
_NO_RIGHT = (
    kafka.TopicAuthorizationFailedError,
    kafka.GroupAuthorizationFailedError,
    kafka.ClusterAuthorizationFailedError,
)
_UNREACHABLE = (kafka.KafkaConnectionError, kafka.NodeNotReadyError, OSError)
_TOO_LARGE = (kafka.MessageSizeTooLargeError, kafka.RecordListTooLargeError)


class BusError(SlotbusError):
    """A Kafka call failed or ran out of time. A write may still have happened."""


class AccessDeniedError(BusError):
    """Kafka refused these credentials, or their rights do not cover the call."""


class UnreachableError(BusError):
    """No broker answered, as when Kafka has not started yet, or its login server did not."""


class RecordTooLargeError(BusError):
    """Kafka refused a record for its size. Other records of the call may have been written."""


class TopicMissingError(BusError):
    def __init__(self, settings: BusSettings, name: str) -> None:
        super().__init__(
            f"the topic {settings.topic(name)} does not exist on Kafka at {settings.kafka}. "
            f"{SPECS[name].without_it} until it does. {remedy_for_loss(name)}"
        )


class OffsetGoneError(BusError):
    """A reader's position is outside what the partition holds: trimmed, or recreated."""

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        super().__init__(f"{topic} partition {partition} does not hold offset {offset}")
        self.topic = topic
        self.partition = partition
        self.offset = offset


@contextlib.asynccontextmanager
async def kafka_call(
    settings: BusSettings, doing: str, deadline_s: float | None = DEADLINE_S
) -> AsyncIterator[None]:
    """Give the calls inside a deadline, which aiokafka's own timeouts do not guarantee."""
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except (kafka.KafkaError, OSError) as error:
        refusal = await _why_refused(settings) if _may_hide_a_refusal(settings, error) else None
        raise refusal or translate(settings, doing, error) from error


async def await_token(settings: BusSettings) -> None:
    """Get a token, if the login needs one, outside the deadline of the call that it is for."""
    if provider := settings.token_provider():
        try:
            await provider.token()
        except TokenError as error:
            raise _explain(settings, error) from None


def raise_if_missing(settings: BusSettings, names: Iterable[str], missing: Collection[str]) -> None:
    """After a failed call about these topics. aiokafka only waits for a topic that is gone."""
    for name in names:
        if settings.topic(name) in missing:
            raise TopicMissingError(settings, name)


def raise_for_code(code: int, *why: str | None) -> None:
    """For the error code in a broker's raw response, which is 0 if all is well."""
    if code:
        raise kafka.for_code(code)(*why)


def translate(settings: BusSettings, doing: str, error: Exception) -> BusError:
    where = f"Kafka at {settings.kafka}"
    if isinstance(error, _NO_RIGHT):
        return AccessDeniedError(
            f"{where} denied access to {settings.identity or 'a client with no credentials'} while "
            f"{doing}: its role lacks that right, or it was withdrawn"
        )
    if isinstance(error, _TOO_LARGE):
        return RecordTooLargeError(
            f"{where} refused a record as too large while {doing}: raise the topic's "
            f"max.message.bytes, which must be at least {LEAST_RECORD_BYTES:,}"
        )
    if isinstance(error, _UNREACHABLE):
        return UnreachableError(
            f"cannot reach {where} while {doing}. Start a pool with `slotbus up`, or name the "
            "brokers with --kafka or SLOTBUS_KAFKA; if they are up, check TLS and credentials"
        )
    return BusError(f"{where} failed while {doing}: {error}")


def _may_hide_a_refusal(settings: BusSettings, error: Exception) -> bool:
    """aiokafka only logs why it could not connect, and takes a refused token for a good one."""
    if settings.token_provider():
        return isinstance(error, _UNREACHABLE)
    return isinstance(error, kafka.KafkaConnectionError) and "bootstrap" in str(error)


async def _why_refused(settings: BusSettings) -> BusError | None:
    """What the first broker that answers objects to, if it is TLS or the credentials."""
    options = settings.client_options()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DIAGNOSIS_S):
            error = await _first_objection(options.pop("bootstrap_servers"), options)
            return _explain(settings, error) if error else None
    return None


async def _first_objection(brokers: str, options: dict[str, object]) -> Exception | None:
    for host, port, _ in collect_hosts(brokers):
        try:
            connection = await create_conn(host, port, **options)
            try:
                if options.get("sasl_mechanism") == "OAUTHBEARER":
                    await _hear_verdict_on_token(connection)
                else:
                    await connection.send(MetadataRequest([]))
            finally:
                connection.close()
        except (kafka.KafkaError, ssl.SSLError, ConnectionResetError) as error:
            return error
        except OSError:
            continue
        break
    return None


async def _hear_verdict_on_token(connection: AIOKafkaConnection) -> None:
    """A broker fails a bad token only when its challenge is answered (RFC 7628), as here."""
    response = await connection.send(SaslAuthenticateRequest(b"\x01"))
    if response.error_code == kafka.SaslAuthenticationFailed.errno:
        raise kafka.SaslAuthenticationFailed(response.error_message)


def _explain(settings: BusSettings, error: Exception) -> BusError:
    where = f"Kafka at {settings.kafka}"
    if isinstance(error, TokenError):
        return (AccessDeniedError if error.is_refusal else UnreachableError)(error.text)
    if isinstance(error, KerberosError):
        return BusError(
            f"cannot log in to {where} with Kerberos ({error.args[0]}): run kinit, or name a "
            "keytab in KRB5_CLIENT_KTNAME, and check sasl_kerberos_service_name"
        )
    if isinstance(error, kafka.SaslAuthenticationFailed) and settings.sasl_password is None:
        if provider := settings.token_provider():
            provider.on_refused()
        return AccessDeniedError(f"{where} refused {settings.identity}: {error.args[0]}")
    if isinstance(error, kafka.SaslAuthenticationFailed):
        return AccessDeniedError(
            f"{where} refused the password of {settings.identity}: it is wrong, or was withdrawn"
        )
    if isinstance(error, kafka.UnsupportedSaslMechanismError | kafka.IllegalSaslStateError):
        return AccessDeniedError(
            f"{where} does not take {settings.sasl_mechanism} here: check sasl_mechanism"
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return AccessDeniedError(
            f"the certificate of {where} is not trusted ({error.verify_message.rstrip('.')}): "
            "check the address and tls_ca"
        )
    # A broker that is stopping hangs up in the same way, so this is not a denial.
    return UnreachableError(
        f"cannot reach {where}: it hung up. If it is running, it wants other TLS settings or "
        "credentials; `slotbus join` saves those of a pool started with `up --listen`"
    )
