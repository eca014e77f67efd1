"""The Kubernetes manifests, the systemd units and compose.yaml."""

import configparser
import json
import re
import shlex
import shutil
import sys

import kubernetes_validate
import pytest
import typer
import yaml

from slotbus.bus import BusSettings
from slotbus.cli.app import build_app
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


def built(folder):
    return list(yaml.safe_load_all(run("kustomize", "build", folder)))


def pods_of(objects):
    specs = (found.get("spec", {}) for found in objects)
    return [spec["template"]["spec"] for spec in specs if "template" in spec]


@pytest.fixture(scope="module")
def base():
    return built(DEPLOY / "kubernetes")


@pytest.fixture(scope="module")
def with_every_component(tmp_path_factory):
    """As a user gets it who removes the comment signs."""
    copy = shutil.copytree(DEPLOY / "kubernetes", tmp_path_factory.mktemp("k") / "kubernetes")
    listing = copy / "kustomization.yaml"
    text, count = re.subn("# - components/", "- components/", listing.read_text())
    assert count == len(list(copy.glob("components/*")))
    listing.write_text(text)
    return built(copy)


@pytest.fixture(params=["base", "with_every_component"])
def objects(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("version", ["1.28", "1.35"])
def test_kubernetes_accepts_every_object(with_every_component, version):
    kinds = {found["kind"] for found in with_every_component}
    assert kinds >= {"DaemonSet", "Deployment", "Service", "ResourceQuota"}
    for found in with_every_component:
        kubernetes_validate.validate(found, version, strict=True)


def test_the_base_asks_for_no_runtime_class_and_no_priority(base, with_every_component):
    fields = {"runtimeClassName", "priorityClassName"}
    assert not any(fields & pod.keys() for pod in pods_of(base))
    assert sum(fields <= pod.keys() for pod in pods_of(with_every_component)) == 1


def test_every_pod_finds_kafkas_certificates_in_a_secret(with_every_component):
    for pod in pods_of(with_every_component):
        (container,) = pod["containers"]
        secrets = {volume["name"] for volume in pod["volumes"] if "secret" in volume}
        folders = {m["mountPath"] for m in container["volumeMounts"] if m["name"] in secrets}
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        paths = [env[f"SLOTBUS_TLS_{part}"] for part in ("CA", "CERT", "KEY")]
        assert {path.rpartition("/")[0] for path in paths} == folders


def test_kubernetes_mounts_no_file_alone(objects):
    for pod in pods_of(objects):
        kinds = {volume["hostPath"]["type"] for volume in pod["volumes"] if "hostPath" in volume}
        assert kinds <= {"Directory", "DirectoryOrCreate"}
        assert not any("subPath" in mount for mount in pod["containers"][0]["volumeMounts"])


def test_in_kubernetes_only_the_reporter_has_the_host(objects):
    pods = pods_of(objects)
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
            assert from_host == {"/sys/fs/cgroup", STATE, "/etc"}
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
            assert parsed(words)["cgroup_parent"] is None  # so jobs get a delegated scope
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
    assert {volume["source"] for volume in real["volumes"]} == {"/sys/fs/cgroup", STATE, "/etc"}
    assert real["environment"]["SLOTBUS_HOST_ETC"] in {v["target"] for v in real["volumes"]}
    for service in services.values():
        assert service["cap_drop"] == ["ALL"]
        assert not service.keys() & {"privileged", "pid", "cgroup", "user"}
    assert read_node_list(ROOT / services["fleet"]["volumes"][0]["source"])


def test_every_variable_is_a_setting():
    settings = (BusSettings, GatewaySettings, ReporterSettings)
    known = {name for kind in settings for name in kind.model_fields} | {"log_format", "image"}
    files = [
        ROOT / "compose.yaml",
        *DEPLOY.glob("kubernetes*/**/*.yaml"),
        *DEPLOY.glob("systemd/*"),
    ]
    named = {name for path in files for name in re.findall(r"SLOTBUS_(\w+)", path.read_text())}
    assert "KAFKA" in named
    assert {name.lower() for name in named} <= known
