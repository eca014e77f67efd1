"""The Kubernetes manifests, the systemd units and compose.yaml."""

import configparser
import json
import re
import shlex
import sys

import kubernetes_validate
import pytest
import typer
import yaml

from slotbus.bus import BusSettings
from slotbus.cli.main import build_app
from slotbus.devices.node_list import read_node_list
from slotbus.gateway.settings import GatewaySettings
from slotbus.reporter.settings import ReporterSettings
from slotbus.runtime.state_folders import SYSTEM_ROOT
from tests.deploy.programs import DEPLOY, ROOT, run

SERVICES = {"table", "allocator", "gateway", "reporter"}
UNITS = sorted(DEPLOY.glob("systemd/*.service"))
STATE = str(SYSTEM_ROOT / "reporters")


def parsed(words):
    """The verb's parameters, as the real command line reads them."""
    verb = typer.main.get_command(build_app()).commands[words[0]]
    return verb.make_context(words[0], words[1:]).params


def keeps_jobs_outside(words):
    return str(parsed(words)["cgroup_parent"]) == "/slotbus"


@pytest.fixture(scope="module")
def objects():
    return list(yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes")))


@pytest.mark.parametrize("version", ["1.28", "1.35"])
def test_kubernetes_accepts_every_object(objects, version):
    assert {found["kind"] for found in objects} >= {"DaemonSet", "Deployment", "Service"}
    for found in objects:
        kubernetes_validate.validate(found, version, strict=True)


def test_in_kubernetes_only_the_reporter_has_the_host(objects):
    pods = [
        found["spec"]["template"]["spec"]
        for found in objects
        if "template" in found.get("spec", {})
    ]
    assert {pod["containers"][0]["args"][0] for pod in pods} == SERVICES
    for pod in pods:
        (container,) = pod["containers"]
        rights = container["securityContext"]
        from_host = {v["hostPath"]["path"] for v in pod["volumes"] if "hostPath" in v}
        assert parsed(container["args"])
        assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
        assert container["livenessProbe"]["httpGet"]["path"] == "/livez"
        if container["args"][0] == "reporter":
            assert keeps_jobs_outside(container["args"])
            assert (pod["hostPID"], rights["privileged"]) == (True, True)
            assert from_host >= {"/sys/fs/cgroup", STATE}
        else:
            assert not from_host | (pod.keys() & {"hostPID", "hostNetwork", "hostIPC"})
            assert pod["securityContext"]["runAsNonRoot"]
            assert (rights["capabilities"], rights.get("privileged")) == ({"drop": ["ALL"]}, None)


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS:  # it checks that the program exists
        here = unit.read_text().replace("/opt/slotbus/bin/slotbus", sys.executable)
        (tmp_path / unit.name).write_text(here)
    copies = sorted(tmp_path.iterdir())
    assert len(copies) == len(SERVICES)
    assert run("systemd-analyze", "verify", "--man=no", *copies) == ""


def test_under_systemd_only_the_reporter_is_root():
    ports = set()
    for path in UNITS:
        unit = configparser.ConfigParser(interpolation=None)
        unit.read(path)
        service = unit["Service"]
        words = shlex.split(service["ExecStart"])[1:]
        ports.add(parsed(words)["health_port"])
        if words[0] == "reporter":
            assert keeps_jobs_outside(words)
            assert not {"dynamicuser", "protectcontrolgroups", "privatedevices"} & set(service)
        else:
            assert (service["DynamicUser"], service["CapabilityBoundingSet"]) == ("yes", "")
    assert len(ports) == len(SERVICES)
    assert 9400 not in ports  # NVIDIA's dcgm-exporter has it on many GPU machines


def test_in_compose_only_the_reporter_of_real_gpus_has_the_host():
    config = run("docker-compose", "--profile", "*", "config", "--format", "json", cwd=ROOT)
    services = json.loads(config)["services"]
    del services["kafka"]
    assert all(parsed(service["command"]) for service in services.values())
    real = services.pop("reporter-nvidia")
    assert keeps_jobs_outside(real["command"])
    assert (real["profiles"], real["pid"], real["cgroup"]) == (["nvidia"], "host", "host")
    assert {volume["source"] for volume in real["volumes"]} >= {"/sys/fs/cgroup", STATE}
    for service in services.values():
        assert service["cap_drop"] == ["ALL"]
        assert not service.keys() & {"privileged", "pid", "cgroup", "user"}
    assert read_node_list(ROOT / services["fleet"]["volumes"][0]["source"])


def test_every_variable_is_a_setting():
    settings = (BusSettings, GatewaySettings, ReporterSettings)
    known = {name for kind in settings for name in kind.model_fields} | {"log_format", "image"}
    files = [ROOT / "compose.yaml", *DEPLOY.glob("kubernetes/*"), *DEPLOY.glob("systemd/*")]
    named = {name for path in files for name in re.findall(r"SLOTBUS_(\w+)", path.read_text())}
    assert "KAFKA" in named
    assert {name.lower() for name in named} <= known
