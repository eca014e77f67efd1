"""The real compose.yaml."""

import json
import os
import shutil
import subprocess

import httpx
import pytest

from slotbus.local_kafka import free_port
from tests.support import Pool, new_id, wait_for

pytestmark = [pytest.mark.containers, pytest.mark.timeout(900)]


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def compose(image, root, port):
    """A project and a port of its own, so that a pool already running here is left alone."""
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [*program, "--project-name", new_id("slotbus-test")]
    env = os.environ | {"SLOTBUS_IMAGE": image, "KAFKA_PORT": str(port)}
    env["GATEWAY_PORT"] = str(free_port())

    def run(*args):
        done = subprocess.run([*command, *args], cwd=root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    print(run("logs", "--tail", "30"))
    run("--profile", "fleet", "down", "--volumes", "--timeout", "2")


def test_compose_grants_from_outside_and_keeps_the_lease_when_recreated(compose, port):
    compose("up", "--wait", "--no-build")
    services = [json.loads(line) for line in compose("ps", "--format", "json").splitlines()]
    assert {service["Service"] for service in services} >= {"table", "allocator-1", "allocator-2"}
    published = [p for s in services for p in s["Publishers"] or () if p["PublishedPort"]]
    assert {entry["URL"] for entry in published} == {"127.0.0.1"}
    assert "Connection refused" not in compose("logs", "table"), "it started before Kafka served"
    assert compose("exec", "-T", "table", "id", "-u").strip() == "10001"

    with Pool(f"127.0.0.1:{port}", "slotbus") as pool:
        grant = pool.json("request", "--gpu", 4, "--count", 2, "--ttl", "1h")
        held = {slot["node"]: len(slot["devices"]) for slot in grant["slots"]}
        assert held == {"node-1": 4, "node-2": 4}

        token = compose("exec", "-T", "gateway", "cat", "token").strip()

        compose("down")
        compose("--profile", "fleet", "up", "--wait", "--no-build")
        renewed = pool.json("renew", grant["request_id"], "--token", grant["token"])
        assert renewed["type"] == "renewed"
        check_gateway(compose("port", "gateway", "8780").strip(), token)


def check_gateway(address, token):
    url = f"http://{address}/api/v1/"
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as gateway:
        assert gateway.get("pool").status_code == 401
        gateway.headers["authorization"] = f"Bearer {token}"
        wait_for(lambda: gateway.get("pool").json()["nodes"]["alive"] == 34, "the simulated fleet")
        asked = {"profile": {"gpu": 8}, "constraints": ["gpu.model=H100"]}
        assert gateway.post("request?hold_s=30", json=asked).json()["type"] == "granted"
