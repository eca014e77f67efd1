"""The alert rules and the Grafana dashboard, against promtool and against running services."""

import json
import re
from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from slotbus.runtime.vitals import PROBES
from tests.deploy.programs import DEPLOY, ROOT, run
from tests.gateway.serving import Gateway
from tests.support import inventory, wait_for

SELECTOR = re.compile(r"(slotbus_\w+)(?:\{(.*?)\})?")


def alert_queries():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return [rule["expr"] for group in groups for rule in group["rules"]]


def grafana_queries():
    panels = json.loads((DEPLOY / "grafana/slotbus.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    assert "rules found" in run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    assert "SUCCESS" in run(
        "promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml")
    )
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(grafana_queries())
    ]
    (path := tmp_path / "panels.yml").write_text(
        yaml.dump({"groups": [{"name": "g", "rules": rules}]})
    )
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", path)


def test_running_services_export_every_metric_that_is_named(pool):
    health = ("--health-port", 0)
    pool.allocator = pool.start("allocator", *health)
    services = [
        pool.allocator,
        pool.start("table", "--node-timeout", 4, *health),
        Gateway(pool, *health).process,
        pool.start_reporter(
            "real", "cpus:1;mem:64", *health, "--isolation=environment", wait=False
        ),
    ]
    urls = []
    for service in services:
        port = service.wait_ready().wait_log(re.compile(r"serving health.* port=(\d+)"))[1]
        urls.append(f"http://127.0.0.1:{port}")
    pool.add_node("quiet", gpu=1).stop()
    pool.add_node("n1", inventory("n1", gpu=1), usage={"GPU-n1-0": {"utilization": 50}})
    pool.add_node("full", refusal="no space left", wait=False)
    pool.wire.command("quota", tenant="vision", limit={"gpu": 1})
    assert pool.wire.request({"gpu": 1}, node="n1", tenant="vision")["type"] == "granted"

    documented = re.findall(r"`(slotbus_\w+)`", (ROOT / "docs/monitoring.md").read_text())
    texts = [*alert_queries(), *grafana_queries(), *documented]
    named = {found for text in texts for found in SELECTOR.findall(text)}
    assert len(named) > 30
    # It has no sample until something fails, as in tests/gateway/test_failures.py.
    missing = named - {("slotbus_failures_total", "")}

    def is_all_exported():
        scraped = [client.get(f"{url}/metrics").text for url in urls]
        families = [f for text in scraped for f in text_string_to_metric_families(text)]
        for family in families:
            for sample in family.samples:
                missing.difference_update(
                    (name, labels)
                    for name, labels in named
                    if name in (sample.name, family.type == "histogram" and family.name)
                    and set(re.findall(r'(\w+)="(.*?)"', labels)) <= sample.labels.items()
                )
        return not missing

    with httpx.Client(trust_env=False, timeout=60) as client:
        try:
            wait_for(is_all_exported, "every metric", interval=0.5)
        finally:
            assert missing == set()
        for url in urls:
            assert [client.get(url + path).text for path in PROBES] == ["ok\n"] * 3
            assert "# TYPE slotbus_failures_total counter" in client.get(f"{url}/metrics").text
