"""Drivers that others write, discovery scripts, static lists, and what a job reads back."""

import subprocess
import sys
import threading

import psutil
import pytest

from slotbus.devices import (
    DriverError,
    ExternalResourceDriver,
    ExternalResourceDriverFactory,
    ExternalResourceInfo,
    GPUInfo,
    get_external_resource_infos,
)
from slotbus.devices.drivers.nvidia_smi import NvidiaSmiDriverFactory
from slotbus.devices.job_info import encode_infos
from slotbus.runtime.errors import ConfigError
from tests.devices.machines import (
    GIB,
    discover,
    look,
    monitoring,
    node,
    script,
    smi_card,
    smi_xml,
    through,
    write,
)
from tests.support import wait_for
from tests.support.nvml import Card, StandInNvml

FLINK_FACTORY = "org.apache.flink.externalresource.gpu.GPUDriverFactory"


class Steered(ExternalResourceDriver, ExternalResourceDriverFactory):
    def __init__(self):
        self.answer = list
        self.configs = []
        self.amounts = []

    def create_external_resource_driver(self, config):
        self.configs.append(config)
        return self

    def retrieve_resource_info(self, amount):
        self.amounts.append(amount)
        return self.answer()


@pytest.fixture
def driver(monkeypatch):
    """Installed under the dotted path `plug_in.factory`."""
    module = type(sys)("plug_in")
    module.factory = Steered()
    monkeypatch.setitem(sys.modules, "plug_in", module)
    return module.factory


STEERED = {"drivers": ["fpga=plug_in.factory"], "discovery_interval_s": 0.02}


def boards(*names):
    return lambda: [ExternalResourceInfo(id=name) for name in names]


def states(monitor):
    return {device.id: device.state for device in monitor.snapshot().inventory.devices}


def test_a_factory_sees_its_own_parameters_and_properties_describe_the_device(driver):
    facts = {"model": "U250", "memory": "64g", "major": 240, "minor": 3, "shell": "xdma"}
    driver.answer = lambda: {ExternalResourceInfo(facts, index=index) for index in (1, 0)}
    params = ["fpga.a.b=1", "gpu.xid-hold-s=5"]
    snapshot = look(resources="fpga:2", driver_params=params, **STEERED)
    assert (driver.configs, driver.amounts[0]) == ([{"a.b": "1"}], 2)
    first, second = snapshot.inventory.devices
    assert (first.id, second.id, first.model, first.memory) == (
        "fpga-0",
        "fpga-1",
        "U250",
        64 * GIB,
    )
    assert first.attributes == {"fpga.shell": "xdma"}
    assert snapshot.device_files["fpga-0"] == ((240, 3),)
    assert snapshot.infos["fpga-1"].get_property("shell") == "xdma"


def test_a_device_that_vanishes_is_lost_and_no_spare_takes_its_place(driver):
    driver.answer = boards("a", "b", "spare")
    changed = threading.Event()
    with monitoring(on_change=changed.set, resources="fpga:2", **STEERED) as monitor:
        driver.answer = boards("b", "spare")
        assert changed.wait(30)
        assert states(monitor) == {"a": "lost", "b": "ok"}
        driver.answer = boards("a", "b", "spare")
        wait_for(lambda: states(monitor) == {"a": "ok", "b": "ok"}, "its return")


@pytest.mark.parametrize("error", [DriverError("no bus"), KeyError("no bus"), SystemExit("no bus")])
def test_a_driver_that_raises_leaves_its_devices_unknown_and_others_alone(driver, error):
    def fail():
        raise error

    driver.answer = boards("a")
    with monitoring(gpu_count=1, **STEERED) as monitor:
        driver.answer = fail
        wait_for(lambda: states(monitor) == {"a": "unknown", "gpu-0": "ok"}, "the failure")
        assert "no bus" in monitor.snapshot().inventory.problems[0]


def test_a_stuck_call_is_never_joined_by_a_second(driver):
    released = threading.Event()
    driver.answer = boards("a")
    with monitoring(discovery_timeout_s=0.3, **STEERED) as monitor:
        calls = []
        driver.answer = lambda: calls.append(1) or (released.wait() and boards("a")())
        wait_for(lambda: calls and states(monitor) == {"a": "unknown"}, "the time limit")
        assert len(calls) == 1
        released.set()
        wait_for(lambda: states(monitor) == {"a": "ok"}, "the answer")


def test_one_impossible_device_does_not_take_the_others_with_it(driver):
    driver.answer = boards("x" * 500, "b", "b")
    found = node(**STEERED)
    assert [device.id for device in found.devices] == ["b"]
    assert (found.total.extended, len(found.problems)) == ({"fpga": 1}, 2)


def test_idle_time_runs_only_while_utilisation_is_known_to_be_zero(driver):
    driver.answer = lambda: [
        ExternalResourceInfo(id=name, utilization=value)
        for name, value in (("idle", 0), ("busy", 50), ("unknown", None))
    ]
    with monitoring(**STEERED) as monitor:
        wait_for(lambda: monitor.snapshot().usage["idle"].idle_s, "a second of idleness")
        assert monitor.snapshot().usage["busy"].idle_s == 0
        assert "unknown" not in monitor.snapshot().usage


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (through("nvlm"), "no driver 'nvlm'; use one of auto, .*nvml"),
        (through("com.example.Factory"), "No module named 'com'"),
        (through("json.JSONDecoder"), "not an ExternalResourceDriverFactory"),
        (through("nvidia-smi", xml="x"), "unknown parameter 'xml'; this driver takes path"),
        (through("opencl"), "goes with the resource gcompute_units"),
        (through("static", "fpga"), "needs `devices` or an amount"),
        ({"driver_params": ["fpga.x=1"]}, "not NAME.KEY=VALUE for one of: gpu"),
    ],
)
def test_a_driver_that_cannot_be_made_says_why(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        node(**settings)


def test_a_built_in_driver_keeps_the_public_contract(tmp_path):
    path = write(tmp_path / "smi.xml", smi_xml(smi_card(0), smi_card(1)))
    driver = NvidiaSmiDriverFactory().create_external_resource_driver({"xml-file": str(path)})
    (info,) = driver.retrieve_resource_info(1)
    assert (info.get_property("index"), info.get_property("uuid")) == ("0", "GPU-0abc-0")
    assert "memory" not in info.get_keys()


def test_a_job_reads_its_infos_plain_or_typed(monkeypatch):
    assert get_external_resource_infos("gpu") == []
    given = ExternalResourceInfo(index=3, model='a "b"')
    for name, value in encode_infos({"gpu": [given]}).items():
        monkeypatch.setenv(name, value)
    assert get_external_resource_infos("gpu") == [given]
    (card,) = get_external_resource_infos("gpu", GPUInfo)
    assert (card.index, card.model, card.memory) == (3, 'a "b"', None)
    assert get_external_resource_infos("fpga") == []


def test_importing_the_package_loads_no_library():
    code = "import sys, slotbus.devices; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pynvml", "pyopencl", "pydantic", "psutil"} & set(loaded)


def test_a_static_list_with_shared_and_own_properties():
    params = {"devices": "0:2,1:3", "model": "A10", "memory": "24g", "1.memory": "12g"}
    snapshot = look(**through("static", **params))
    assert [(d.model, d.memory) for d in snapshot.inventory.devices] == [
        ("A10", 24 * GIB),
        ("A10", 12 * GIB),
    ]
    assert snapshot.device_files == {"gpu-0": ((195, 2),), "gpu-1": ((195, 3),)}


def test_a_static_list_of_device_files():
    snapshot = look(**through("static", "sink", devices="/dev/full,/dev/no-such"))
    assert [device.state for device in snapshot.inventory.devices] == ["ok", "lost"]
    assert snapshot.device_files["/dev/full"] == ((1, 7),)


def flink_properties(amount, **params):
    prefix = "external-resource.gpu"
    return [
        "external-resources=gpu",
        f"{prefix}.amount={amount}",
        f"{prefix}.driver-factory.class={FLINK_FACTORY}",
        *(f"{prefix}.param.discovery-script.{key}={value}" for key, value in params.items()),
    ]


@pytest.mark.parametrize(("args", "passed"), [("", "2 null"), ("--a  $HOME;x", "2 --a $HOME;x")])
def test_a_script_is_called_as_flink_calls_it(tmp_path, monkeypatch, args, passed):
    path = tmp_path / "plugins/external-resource-gpu/nvidia-gpu-discovery.sh"
    script(path, f'echo "$PPID $*" > {tmp_path}/call; echo " 3, ,1,3\r"; echo 7')
    monkeypatch.setenv("FLINK_HOME", str(tmp_path))
    snapshot = look(flink_properties=flink_properties(2, args=args))
    assert [info.get_property("index") for info in snapshot.infos.values()] == ["3", "1"]
    assert (tmp_path / "call").read_text() == f"{psutil.Process().pid} {passed}\n"


def test_a_script_is_found_in_the_installation_that_the_configuration_is_from(tmp_path):
    script(tmp_path / "plugins/external-resource-gpu/nvidia-gpu-discovery.sh", "echo 5")
    write(tmp_path / "conf/flink-conf.yaml", "\n".join(flink_properties(1)).replace("=", ": "))
    assert [device.index for device in node(flink_conf=tmp_path / "conf").devices] == [5]


def test_a_script_runs_once_while_its_cards_are_watched(tmp_path, monkeypatch):
    report = write(tmp_path / "report", smi_xml(smi_card(0), smi_card(1)))
    script(tmp_path / "bin/nvidia-smi", f"cat {report}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    claim = script(tmp_path / "claim", f"echo called >> {tmp_path}/calls; echo 1")
    properties = flink_properties(1, path=claim)
    with monitoring(flink_properties=properties, discovery_interval_s=0.02) as monitor:
        assert states(monitor) == {"GPU-1abc-1": "ok"}
        write(report, smi_xml(smi_card(0), smi_card(1, "<fan_speed>GPU is lost</fan_speed>")))
        wait_for(lambda: states(monitor) == {"GPU-1abc-1": "lost"}, "a later look")
    assert (tmp_path / "calls").read_text() == "called\n"


def test_a_scripts_cards_get_their_minors_from_nvml(tmp_path):
    nvml = StandInNvml(tmp_path, [Card(minor=1), Card(minor=0)])
    properties = flink_properties(1, path=script(tmp_path / "claim", "echo 1"))
    (card,) = discover(*(f"-D{text}" for text in properties), env=nvml.env)["devices"]
    assert (card["id"], card["files"]) == (nvml.uuid(1), [[195, 0]])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("echo 'too few'; exit 1", "asked for 2, .*status 1: too few"),
        ("echo 0", "asks for 2 gpu, but the driver finds 1"),
        ("sleep 600", "did not finish in 0.5 s"),
        (None, "does not exist"),
    ],
)
def test_a_script_that_fails_stops_the_start(tmp_path, body, cause):
    path = script(tmp_path / "claim", body) if body else tmp_path / "claim"
    limit = {"timeout-s": 0.5} if "finish" in cause else {}
    with pytest.raises(ConfigError, match=cause):
        node(flink_properties=flink_properties(2, path=path, **limit))
