"""The Python client against a running pool."""

import asyncio
import getpass
import os
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from slotbus.client import (
    AsyncClient,
    Client,
    InvalidError,
    LeaseLostError,
    NotGrantedError,
    SlotbusError,
)
from slotbus.messages import Request
from slotbus.resources import GPUResource, ResourceProfile
from tests.support import new_id, wait_for


def sent(pool, request_id, kind):
    bodies = pool.wire.records("requests")
    return [b for b in bodies if (b["request_id"], b["type"]) == (request_id, kind)]


def test_a_lease_names_its_cards_outlives_its_ttl_and_is_released(live, client, node):
    with client.lease(gpu=GPUResource(2), cpu=8, memory="32g", node=node, ttl_s=2) as lease:
        cards = [f"GPU-{node}-0", f"GPU-{node}-1"]
        assert (lease.node, [device.id for device in lease.devices]) == (node, cards)
        assert lease.env["CUDA_VISIBLE_DEVICES"] == ",".join(cards)
        wait_for(lambda: len(live.wire.answers(lease.request_id)) > 4, "four renewals")
        assert not lease.lost
        assert not client.dry_run(gpu=1, node=node).fits
    assert (lease.state, lease.lost) == ("released", False)
    assert live.wire.latest_answers()[lease.request_id]["reason"] == "released"
    assert sent(live, lease.request_id, "request")[0]["owner"] == getpass.getuser()


def test_every_field_of_a_request_can_be_set(live, client, node):
    fields = {
        "request_id": new_id(),
        "count": 2,
        "gpu_memory": 2**30,
        "node": node,
        "constraints": ["gpu.model=T4|A10"],
        "pack_by": "rack",
        "spread_by": "host",
        "role": "research",
        "gpu_resources": True,
        "ttl_s": 5,
        "wait_s": 0,
        "lapse_s": 7,
        "max_runtime_s": 9,
        "priority": 3,
        "tenant": "vision",
        "tenant_key": "key",
        "owner": "nobody",
        "preemptible": True,
        "secret": "own",
    }
    client.dry_run(gpu=0.5, managed="1k", resources={"fpga": 1}, **fields)
    body = sent(live, fields["request_id"], "request")[0]
    assert fields.items() <= body.items()
    assert body["profile"] == {"gpu": "0.5", "managed": 1024, "fpga": 1}
    assert body.keys() == Request.model_fields.keys()


def test_a_request_that_is_not_served_raises_with_the_reason(client, node):
    with pytest.raises(NotGrantedError, match="impossible"):
        client.acquire(gpu=3, node=node, wait_s=0)
    told = []
    with client.lease(gpu=2, node=node), pytest.raises(NotGrantedError) as refusal:
        client.acquire(gpu=1, node=node, wait_s=0.3, on_queued=told.append)
    assert (refusal.value.reason, told[0].reason) == ("busy", "busy")


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"gpus": 1}, "unknown field 'gpus'"),
        ({"gpu": -1}, "gpu: -1 is negative"),
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"gpu": 1, "profile": ResourceProfile(cpu=1)}, "not both"),
        ({"constraints": ["rack="]}, "needs a value"),
        ({"constraints": [f"a{n}=" + "x" * 1020 for n in range(16)]}, "over the limit"),
        ({"request_id": ""}, "request_id"),
    ],
)
def test_an_invalid_request_names_its_cause(client, terms, cause):
    with pytest.raises(InvalidError, match=cause):
        client.acquire(**terms)


def test_a_conflicting_request_leaves_the_lease_with_its_id_alone(client, node):
    with client.lease(gpu=1, node=node, request_id=new_id()) as lease:
        with pytest.raises(InvalidError) as refusal:
            client.acquire(gpu=2, node=node, request_id=lease.request_id)
        assert refusal.value.reason == "conflict"
        assert client.renew(lease.request_id, lease.token).type == "renewed"


def test_a_holder_hears_the_notice_and_then_the_loss(client, node):
    states = []
    with client.lease(gpu=1, node=node) as lease:
        lease.on_change(lambda changed: states.append(changed.state))
        assert not lease.wait_lost(0)
        client.revoke(lease.request_id, grace_s=0.3, reason="maintenance")
        assert lease.wait_lost(60)
        assert [notice.reason for notice in lease.notices] == ["revoking"]
        with pytest.raises(LeaseLostError, match=r"revoked.*maintenance"):
            lease.check()
    assert states == ["held", "lost"]


def test_uncordoning_a_drained_node_withdraws_the_notice_to_leave(client, node):
    evictions = []
    with client.lease(gpu=1, node=node) as lease:
        lease.on_change(lambda changed: evictions.append(changed.eviction))
        client.drain(node, grace_s=3600)
        client.uncordon(node)
        wait_for(lambda: len(evictions) == 2, "both notices")
        assert (evictions[0].reason, evictions[1]) == ("draining", None)
        assert [notice.reason for notice in lease.notices] == ["draining", "reprieved"]
        assert lease.state == "held"


def test_a_lease_follows_its_node_to_a_new_name(live, client, node):
    old = live.nodes[node]
    new_name = new_id("renamed")
    with client.lease(gpu=1, node=node) as lease:
        cards = lease.devices
        old.stop(leaving=True)
        wait_for(lambda: lease.notices, "the notice that the node is gone")
        inventory = old.inventory.model_copy(update={"former_names": [node]})
        renamed = live.add_node(new_name, inventory, reporter=old.heartbeat.reporter)
        wait_for(lambda: lease.node == new_name, "the new name")
        assert (lease.state, lease.devices) == ("held", cards)
    renamed.stop(leaving=True)


def test_a_grant_after_a_wait_longer_than_its_ttl_starts_confirmed(live, client, node):
    live.wire.request({"gpu": 2}, node=node, ttl_s=2.5)
    with client.lease(gpu=1, node=node, ttl_s=2) as lease:
        assert lease.state == "held"
        assert live.wire.answers(lease.request_id)[0]["type"] == "queued"


def test_the_same_user_can_take_over_a_lease_and_another_cannot(live, client, node, tmp_path):
    grant = client.request(gpu=1, node=node)
    own_state = os.environ["XDG_STATE_HOME"]
    os.environ["XDG_STATE_HOME"] = str(tmp_path)
    with Client(live.kafka, live.prefix) as stranger, pytest.raises(InvalidError) as refusal:
        stranger.release(grant.request_id, grant.token)
    assert refusal.value.reason == "wrong_secret"
    assert stat.S_IMODE((tmp_path / "slotbus" / "client.key").stat().st_mode) == 0o600
    os.environ["XDG_STATE_HOME"] = own_state
    with Client(live.kafka, live.prefix) as later:
        assert later.acquire(gpu=1, node=node, request_id=grant.request_id).token == grant.token
    assert client.renew(grant.request_id, grant.token).reason == "released"


def test_with_no_state_folder_a_process_has_a_key_of_its_own(live, node, caplog):
    os.environ["XDG_STATE_HOME"] = os.devnull
    with Client(live.kafka, live.prefix) as client:
        grant = client.request(gpu=1, node=node)
        assert live.wire.release(grant.to_wire())["reason"] == "wrong_secret"
        assert client.release(grant.request_id, grant.token).reason == "released"
    assert "only this process can release" in caplog.text


def test_settings_give_the_pool_the_tenant_and_the_secret(live, node, tmp_path):
    config = tmp_path / "config.toml"
    lines = [f'kafka="{live.kafka}"', f'prefix="{live.prefix}"', "[client]", 'tenant="speech"']
    config.write_text("\r\n".join(lines), encoding="utf-8-sig")
    os.environ.update(SLOTBUS_CONFIG=str(config), SLOTBUS_SECRET="shared")
    with Client() as client:
        grant = client.request(gpu=1, node=node)
    assert sent(live, grant.request_id, "request")[0]["tenant"] == "speech"
    assert live.wire.release(grant.to_wire(), secret="shared")["reason"] == "released"


def test_threads_share_one_client_and_never_one_card(client, node):
    in_use = {f"GPU-{node}-{index}": threading.Lock() for index in range(2)}

    def task(_):
        with client.lease(gpu=1, node=node) as lease:
            assert in_use[lease.devices[0].id].acquire(blocking=False)
            client.renew(lease.request_id, lease.token)
            in_use[lease.devices[0].id].release()
            return lease.token

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(task, range(40)))) == 40


async def test_one_connection_holds_many_leases_and_reads_one_partition(live, node):
    async with AsyncClient(live.kafka, live.prefix) as client:
        asking = (client.acquire(gpu="0.01", node=node, wait_s=0) for _ in range(200))
        leases = await asyncio.gather(*asking)
    assert sum(lease.devices[0].share for lease in leases) == Decimal(2)
    latest = live.wire.latest_answers()
    ids = {lease.request_id for lease in leases}
    assert {latest[request_id]["reason"] for request_id in ids} == {"released"}
    bodies = [body for body in live.wire.records("requests") if body["request_id"] in ids]
    assert len({body["reply_partition"] for body in bodies}) == 1


@pytest.mark.parametrize("outcome", ["withdrawn", "released"])
async def test_cancelling_a_queued_request_leaves_nothing_even_if_a_grant_crosses_it(
    live, node, outcome
):
    blocker = live.wire.request({"gpu": 2}, node=node)
    queued = asyncio.Queue()
    async with AsyncClient(live.kafka, live.prefix) as client:
        waiting = asyncio.create_task(client.acquire(gpu=1, node=node, on_queued=queued.put_nowait))
        request_id = (await queued.get()).request_id
        if outcome == "released":
            # These block the client's loop, so it has not heard of the grant when it is cancelled.
            live.wire.release(blocker)
            live.wire.wait_answer(request_id, "granted")
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
    assert live.wire.latest_answers()[request_id]["reason"] == outcome


def test_ctrl_c_withdraws_and_exit_releases_with_no_with_block(live, node):
    held = new_id()
    waiting = new_id()
    script = f"""
import signal
from slotbus.client import Client
signal.signal(signal.SIGINT, signal.default_int_handler)
client = Client()
client.acquire(gpu=2, node="{node}", request_id="{held}")
client.acquire(gpu=1, node="{node}", request_id="{waiting}")
"""
    program = live.spawn([sys.executable, "-c", script])
    live.wire.wait_answer(waiting, "queued")
    program.send_signal(signal.SIGINT)
    program.wait()
    latest = live.wire.latest_answers()
    assert (latest[held]["reason"], latest[waiting]["type"]) == ("released", "ended")
    assert "Exception ignored" not in program.log()


def test_misuse_is_an_error_and_not_a_hang(live, client, node):
    with client.lease(gpu=2, node=node), pytest.raises(SlotbusError, match="callback"):
        client.acquire(gpu=1, node=node, on_queued=lambda _: client.nodes())
    client.close()
    with pytest.raises(SlotbusError, match="closed"):
        client.nodes()


def test_nodes_and_totals_follow_the_grants(client, node):
    with client.lease(gpu=0.5, cpu=1, node=node):
        (found,) = wait_for(
            lambda: [n for n in client.nodes() if n.node == node and n.allocated.gpu], "the table"
        )
        assert (found.state, found.free.gpu, found.free.cpu) == ("alive", Decimal("1.5"), 15)
        totals = client.totals()
        assert totals.allocated.covers(found.allocated)
        assert totals.free.merge(totals.allocated) == totals.total
