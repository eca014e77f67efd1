"""A real broker with ACLs and one listener for each way in, and pools whose parts have roles."""

import asyncio
import contextlib
import dataclasses
import shutil

from slotbus.bus import BusSettings
from slotbus.bus.acls import set_roles
from slotbus.bus.roles import ROLES
from slotbus.local_kafka import Listener, LocalKafka, free_port
from slotbus.membership.certificates import Authority
from slotbus.membership.hosting import BROKER_NAME, secured_broker
from slotbus.membership.saved_settings import CONNECTION_FIELDS
from tests.support import Pool
from tests.support.pool import short_temp_dir
from tests.support.wire import Wire

MECHANISMS = ("SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN")
WAYS = (*MECHANISMS, "mutual TLS")
PASSWORDS = {name: f"password-of-{name}" for name in (*ROLES, "nobody")}


class SecuredKafka:
    """Each role has a user and a certificate of its name. `nobody` gets no rights."""

    def __init__(self, folder):
        self.folder = folder
        self.ca = folder / "ca.pem"
        authority = Authority.create()
        self.ca.write_text(authority.certificate)
        for name in (BROKER_NAME, *PASSWORDS):
            hosts = ["127.0.0.1"] if name == BROKER_NAME else []
            self.key(name).write_text(authority.issue(name, hosts))
        self.sasl = Listener("SASL", free_port(), "SASL_SSL")
        self.tls = Listener("TLS", free_port(), "SSL")
        config = secured_broker(folder / "kafka", [self.sasl], self.key(BROKER_NAME), self.ca)
        scram = config.properties["listener.name.sasl.scram-sha-512.sasl.jaas.config"]
        users = " ".join(f'user_{name}="{password}"' for name, password in PASSWORDS.items())
        more = {
            "sasl.enabled.mechanisms": ",".join(MECHANISMS),
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
            ),
            # With TLS alone everyone is the same principal, so there are no roles to tell apart.
            "listener.name.tls.ssl.client.auth": "none",
            "super.users": config.properties["super.users"] + ";User:ANONYMOUS",
        }
        self.broker = LocalKafka(
            dataclasses.replace(
                config,
                listeners=[*config.listeners, self.tls],
                properties={**config.properties, **more},
                scram_users=PASSWORDS,
                short_lived=True,
            )
        )

    def key(self, name):
        return self.folder / f"{name}.pem"

    def way_in(self, name, way=WAYS[0]):
        """Fields of BusSettings."""
        if way == "TLS":
            return {"kafka": self.tls.advertised, "tls_ca": self.ca}
        if way == "mutual TLS":
            return {"kafka": self.broker.address, "tls_ca": self.ca, "tls_cert": self.key(name)}
        login = {"sasl_mechanism": way, "sasl_username": name, "sasl_password": PASSWORDS[name]}
        return {"kafka": self.sasl.advertised, "tls_ca": self.ca, **login}


@contextlib.contextmanager
def secured_kafka():
    folder = short_temp_dir()
    kafka = SecuredKafka(folder)
    try:
        kafka.broker.start()
        yield kafka
    finally:
        kafka.broker.kill()
        shutil.rmtree(folder)


class RolePool(Pool):
    """Its own `wire` is the superuser's. `env_of` makes a process use one role instead."""

    def __init__(self, secured, way=WAYS[0]):
        super().__init__(**secured.way_in(BROKER_NAME, "mutual TLS"))
        self.secured = secured
        self.way = way
        roles = {f"User:{form}{role}": role for role in ROLES for form in ("", "CN=")}
        asyncio.run(set_roles(self.settings, roles))

    def settings_of(self, role, way=None, **changes):
        fields = self.secured.way_in(role, way or self.way) | changes
        return BusSettings(prefix=self.prefix, **fields)

    def env_of(self, role, way=None, **changes):
        fields = self.secured.way_in(role, way or self.way) | {"prefix": self.prefix} | changes
        names = {*CONNECTION_FIELDS, *fields}
        return {f"SLOTBUS_{name.upper()}": fields.get(name) for name in names}

    def wire_of(self, role):
        return contextlib.closing(Wire(self.prefix, **self.settings_of(role).client_options()))

    def start_roles(self, **changes):
        """No topic exists yet, so the allocator's rights must be enough to make them."""
        self.allocator = self.start("allocator", env=self.env_of("allocator", **changes))
        self.allocator.wait_event("leading")
        self.table = self.start("table", env=self.env_of("table", **changes))
        resources = "cpus:8;mem:8192;gpus:4"
        env = self.env_of("reporter", **changes)
        self.reporter = self.start_reporter("n1", resources, "--isolation=environment", env=env)
        self.env["SLOTBUS_STATE_DIR"] = str(self.reporter.state_dir)
        return self
