"""`slotbus fleet`, seen on the wire."""

import pytest

from slotbus.bus import partition_for
from slotbus.devices.node_list import read_node_list
from slotbus.messages import Heartbeat
from slotbus.runtime.errors import ConfigError
from tests.support import data_path, wait_for

HEADER = "sn,cpu_milli,memory_mib,gpu,model\n"
NODES = HEADER + "n1,64000,262144,2,T4\nn2,1500,1024,0,\n"


def latest(pool):
    records = [r for r in pool.wire.raw_records("heartbeats") if r.key in (b"n1", b"n2")]
    count = pool.wire.topics()["heartbeats"]
    assert all(r.partition == partition_for(r.key, count) for r in records)
    return {r.key.decode(): Heartbeat.decode(r.value) for r in records}


def test_a_fleet_beats_follows_attachments_and_keeps_its_identity(pool):
    (pool.dir / "nodes.csv").write_text(NODES)
    fleet = pool.start("fleet", pool.dir / "nodes.csv").wait_ready()
    first = latest(pool)
    assert first["n1"].inventory.total.to_wire() == {"cpu": 64, "memory": 2**38, "gpu": 2}
    devices = [(d.index, d.model, d.kind) for d in first["n1"].inventory.devices]
    assert devices == [(0, "T4", "logical"), (1, "T4", "logical")]
    assert first["n2"].inventory.total.to_wire() == {"cpu": "1.5", "memory": 2**30}

    attachments = {"v": 1, "type": "attachments", "node": "n1"}
    sent = [b"junk", attachments | {"version": 9}, attachments | {"version": 4}]
    pool.wire.send_many(sent, "attachments", key="n1")
    wait_for(lambda: latest(pool)["n2"].seq > first["n2"].seq + 1, "more heartbeats")
    assert (latest(pool)["n1"].applied, latest(pool)["n2"].applied) == (9, 0)

    assert fleet.restart().wait_ready().terminate() == 0
    last = latest(pool)
    assert last["n1"].reporter == first["n1"].reporter != last["n2"].reporter
    assert last["n1"].incarnation != first["n1"].incarnation
    assert last["n1"].inventory == first["n1"].inventory
    assert last["n1"].leaving and last["n2"].leaving


@pytest.mark.parametrize(
    "saved",
    [
        NODES.replace("\n", "\r\n").encode("utf-8-sig"),
        NODES.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + NODES.replace(",", ";")).encode(),
        ("Our nodes,,\n\n" + NODES.replace(",", " , ") + ",,,,\n").encode(),
        (NODES + "Total,65500,263168,2,\n").encode(),
        NODES.replace("sn,cpu_milli", "SN,CPU Milli").encode(),
        NODES.replace("262144", '"262,144"').replace("64000", "6.4E+04").encode(),
        NODES.replace(",0,", ",,").replace(",2,", ",2.0,").encode(),
    ],
)
def test_a_node_list_reads_the_same_as_a_spreadsheet_saves_it(tmp_path, saved):
    (tmp_path / "clean.csv").write_text(NODES)
    (tmp_path / "saved.csv").write_bytes(saved)
    assert read_node_list(tmp_path / "saved.csv") == read_node_list(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no column 'sn'"),
        (HEADER, "lists no nodes"),
        ("sn,cpu_milli,gpu\nn1,1,1\n", "has no column 'memory_mib'"),
        (NODES + "\nn1,1,1,1,\n", "line 5: node 'n1' is already on line 2"),
        (HEADER + "n1,lots,1,1,\n", "line 2: cpu_milli is 'lots', which is not a number"),
        (HEADER + "n1,1,1,-1,\n", "line 2: gpu is -1, which is negative"),
        (HEADER + "n1,1,1,1.5,\n", "line 2: gpu is 1.5, which is not a whole number"),
        (HEADER + "n1,1,1,9999,\n", "line 2: gpu is 9,999; the limit is 1,024"),
        (HEADER + "n1,64,000,1,1,T4\n", "line 2: 6 cells, where the header has 5"),
        (HEADER + 'n1,1,1,1,"T4\nn2,1,1,1,T4\n', "line 2: .* is a quote left open"),
        (HEADER.replace(",", ";") + "n1;64.000;1;1;\n", "line 2: cpu_milli is '64.000'"),
    ],
)
def test_a_bad_node_list_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "nodes.csv").write_text(text)
    with pytest.raises(ConfigError, match=f"nodes.csv.*{cause}"):
        read_node_list(tmp_path / "nodes.csv")


def test_every_card_of_openb_has_its_own_id():
    nodes = read_node_list(data_path("openb", "openb_node_list_gpu_node.csv"))
    assert len(nodes) == 1213
    assert len({device.id for node in nodes.values() for device in node.devices}) == 6212
