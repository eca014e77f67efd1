"""Starting the gateway: its address, its token and its settings."""

import socket

import pytest

from slotbus.gateway.settings import GatewaySettings
from tests.gateway.serving import BEARER, TOKEN, Gateway
from tests.support import Pool, wait_for
from tests.support.brokers import own_broker


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("args", "token", "cause"),
    [
        (["--host", "0.0.0.0"], None, "needs a token"),
        (["--allow-host", "gpus.invalid"], None, "needs a token"),
        ([], "short", "16 or more"),
    ],
)
def test_it_does_not_start_unguarded(pool, args, token, cause):
    process = Gateway(pool, *args, token=token).process
    assert process.wait() == 1
    assert cause in process.log()


def test_a_taken_port_is_an_error_unless_any_will_do(pool, taken_port):
    refused = Gateway(pool, port=taken_port).process
    gateway = Gateway(pool, "--or-any-port", port=taken_port, token=None).wait_ready()
    assert refused.wait() == 1
    assert f"port {taken_port}" in refused.log()
    assert gateway.url.startswith("http://127.0.0.1:")
    assert gateway.post("request", profile={}).json()["reason"] == "read_only"
    assert gateway.get("pool")["leader"] is None
    assert gateway.get("pool")["warnings"]
    assert gateway.process.terminate() == 0


def test_a_created_token_is_private_and_is_kept(tmp_path):
    settings = GatewaySettings(token_file=tmp_path / "token", create_token=True)
    assert settings.read_token() == settings.read_token() == settings.token_file.read_text().strip()
    assert settings.token_file.stat().st_mode & 0o777 == 0o600


def test_behind_a_proxy_reads_need_the_token_and_silence_loses_no_secret(pool):
    (token_file := pool.dir / "token").write_text(f" {TOKEN}\r\n", encoding="utf-16")
    args = ("--token-file", token_file, "--allow-host", "GPUs.invalid")
    gateway = Gateway(pool, *args, token=None, SLOTBUS_ANSWER_TIMEOUT_S=1).wait_ready()
    proxied = BEARER | {"host": "gpus.invalid", "origin": "https://gpus.invalid"}
    for path in ("/api/v1/pool", "/taskmanagers", "/metrics"):
        assert gateway.http.get(path).status_code == 401
        assert gateway.http.get(path, headers=proxied).status_code == 200
    assert gateway.http.get("/readyz").text == "ok\n"
    unanswered = gateway.post("request", profile={"gpu": 1})
    assert unanswered.status_code == 504
    assert unanswered.json().keys() >= {"request_id", "secret"}
    assert TOKEN not in gateway.process.log()


@pytest.mark.slow
def test_it_rides_out_an_outage_of_kafka():
    with own_broker() as kafka, Pool(kafka.address) as pool:
        gateway = Gateway(pool)
        pool.start_core()
        pool.add_node("n1", gpu=2)
        gateway.wait_ready().wait_cards(free=2)
        kafka.kill()
        wait_for(lambda: "Nothing heard" in str(gateway.get("pool")["warnings"]), "the warning")
        assert gateway.http.get("/healthz").status_code == 200
        assert gateway.http.get("/api/v1/history").json()["reason"] == "no_kafka"
        kafka.start()
        wait_for(lambda: not gateway.get("pool")["warnings"], "the pool to be heard", timeout=120)
        assert gateway.post("request", {"hold_s": 60}, profile={"gpu": 1}).status_code == 200
        gateway.wait_cards(leased=1)
