"""A bug in the gateway costs one row or one call, and shows in health and metrics."""

import re
import sys

from tests.gateway.serving import Gateway
from tests.support import wait_for

WITH_BUGS = """
from slotbus.cli.main import main
from slotbus.core.state.fleet import Fleet
from slotbus.gateway import live_pool
from slotbus.ledger import views

def break_on(module, name, is_hit):
    working = getattr(module, name)
    def broken(*args, **options):
        if is_hit(*args):
            raise RuntimeError("a planted bug")
        return working(*args, **options)
    setattr(module, name, broken)

break_on(live_pool, "node_cards", lambda state, row: row.node == "bad")
break_on(Fleet, "observe", lambda fleet, row: row.node == "worse")
break_on(views, "waiting_view", lambda mirror, waiting: waiting.id == "cursed")
main()
"""


def test_an_error_about_one_row_or_request_leaves_the_rest_served(pool):
    gateway = Gateway(pool, program=[sys.executable, "-c", WITH_BUGS])
    pool.start_core()
    pool.add_node("worse", gpu=1)
    pool.add_node("good", gpu=1)
    pool.add_node("bad", gpu=1)
    for request_id in ("cursed", "plain"):
        assert pool.wire.request({"gpu": 8}, request_id)["type"] == "queued"
    gateway.wait_ready().wait_cards(free=1, offline=1)
    wait_for(lambda: gateway.get("pool")["queued"] == 2, "the queue")

    assert "the log has the cause" in gateway.get("devices", node="bad")["items"][0]["detail"]
    assert [item["request_id"] for item in gateway.get("queue")["items"]] == ["plain"]
    failed = gateway.http.get("/api/v1/explain/cursed")
    assert (failed.status_code, failed.json()["reason"]) == (500, "internal")

    metrics = gateway.http.get("/metrics").text
    counted = set(re.findall(r'slotbus_failures_total{activity="(.*)"} [1-9]', metrics))
    assert counted == {"reading a row", "showing a node", "listing an item", "answering a call"}
    health = gateway.http.get("/healthz")
    assert health.status_code == 503
    assert "showing a node keeps failing" in health.text
    assert [gateway.http.get(path).status_code for path in ("/livez", "/readyz")] == [200, 200]
    assert gateway.process.log().count("RuntimeError: a planted bug") >= len(counted)
