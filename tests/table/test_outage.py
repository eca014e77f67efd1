"""The table on a Kafka of its own, which needs TLS and a password, and is killed."""

import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from slotbus.local_kafka import BrokerConfig, Listener, LocalKafka, free_port
from tests.support import Pool, wait_for
from tests.table.records import assignment
from tests.table.watching import add_node, history, wait_row, wait_totals

pytestmark = pytest.mark.slow


def write_certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=kafka")
    day = datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "ca.pem").write_bytes(certificate)
    (folder / "keystore.pem").write_bytes(private + certificate)


def secured_broker(folder, port):
    write_certificate(folder)
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "keystore.pem",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.clients.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
    }
    listeners = [Listener("INSIDE", free_port()), Listener("CLIENTS", port, "SASL_SSL")]
    users = {"table": "made-up"}
    return LocalKafka(
        BrokerConfig(
            folder / "kafka", listeners, properties=properties, scram_users=users, short_lived=True
        )
    )


def test_a_secured_table_rides_out_an_outage_and_expires_only_the_dead(tmp_path):
    broker = secured_broker(tmp_path, port := free_port())
    access = {"tls_ca": tmp_path / "ca.pem", "sasl_username": "table", "sasl_password": "made-up"}
    try:
        broker.start()
        with Pool(f"127.0.0.1:{port}", **access) as pool:
            table = pool.start("table")
            add_node(pool, "live")
            dead = add_node(pool, "dead")
            wait_totals(pool, nodes=2, free_gpus=8)
            dead.stop()
            broker.kill()
            table.wait_event("waiting for Kafka")
            broker.start()
            wait_for(lambda: table.log().count("Kafka is back"), "the table to reconnect")
            pool.wire.send(assignment("live", 1, {"gpu": 1}), "assignments", key="live")
            wait_row(pool, "dead", state="silent")
            wait_totals(pool, nodes=1, free_gpus=3)
            assert {row.state for row in history(pool, "live")} == {"alive"}
            broker.kill()
            assert table.terminate() == 0
    finally:
        broker.kill()
