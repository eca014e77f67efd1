"""Flink's, YARN's, Mesos's and our own configuration."""

import json
from decimal import Decimal

import pytest

from slotbus.cli.machine_options import machine_arguments
from slotbus.resources import ResourceProfile
from slotbus.runtime.errors import ConfigError
from tests.devices.machines import GIB, MIB, discover, node, script, smi_card, smi_xml, write

FLINK_FLAT = """\
# A TaskManager
jobmanager.rpc.address: localhost
env.java.opts: -Da=b: c
taskmanager.cpu.cores: 8
taskmanager.memory.task.heap.size: 32g  # all of it
taskmanager.resources.gpu.count: 2
external-resources: fpga;licence
external-resource.fpga.amount: 3
external-resource.licence.amount: 0
"""
FLINK_NESTED = """\
taskmanager:
  cpu.cores: 8.0
  memory:
    task:
      heap:
        size: "32 gb"
external-resources: [gpu, fpga]
external-resource:
  gpu:
    amount: 2
  fpga.amount: 3
"""
OWN = """\
[reporter]
resources = { cpu = 8, memory = "32g", gpu = 2 }
external_resources.fpga.amount = 3
"""
MESOS_JSON = json.dumps(
    [
        {"name": name, "type": "SCALAR", "scalar": {"value": value}}
        for name, value in (("cpus", 8), ("mem", 32768), ("gpus", 2.0), ("fpga", 3))
    ],
    indent=2,
)
GPU_LIST = "resource-plugins.gpu.allowed-gpu-devices"
ATTRIBUTES = "node-attributes.provider.configured-node-attributes"


def yarn_site(*pairs):
    rows = "".join(
        f"<property><name>yarn.nodemanager.{name}</name><value>{value}</value></property>\n"
        for name, value in pairs
    )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<configuration>\n{rows}</configuration>\n'


YARN = yarn_site(
    ("resource.cpu-vcores", "${yarn.nodemanager.cores}"),
    ("cores", 8),
    ("resource.memory-mb", "\n  32768\n"),
    ("resource-type.yarn.io/gpu", 2),
    ("resource-type.fpga", 3),
    (GPU_LIST, "auto"),
)
SAVED_AS = {
    "plain": lambda text: (text, "utf-8"),
    "bom-crlf": lambda text: (text.replace("\n", "\r\n"), "utf-8-sig"),
    "utf-16": lambda text: (text, "utf-16"),
    "spaces": lambda text: ("\n" + text.replace("\n", " \t\n").replace(": ", " :  "), "utf-8"),
}


@pytest.fixture
def from_file(tmp_path, monkeypatch):
    def read(name, text, encoding="utf-8", **settings):
        path = write(tmp_path / name, text, encoding)
        if path.suffix == ".toml":
            monkeypatch.setenv("SLOTBUS_CONFIG", str(path))
            return node(**settings)
        key = {".yaml": "flink_conf", ".xml": "yarn_site"}.get(path.suffix)
        return node(**({key: path} if key else {"resources": f"file://{path}"}), **settings)

    return read


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flink-conf.yaml", FLINK_FLAT),
        ("renamed.yaml", FLINK_FLAT),
        ("config.yaml", FLINK_NESTED),
        ("flink-conf.yaml", FLINK_NESTED),
        ("yarn-site.xml", YARN),
        ("resources.json", MESOS_JSON),
        ("resources.txt", "cpus: 8;mem: 32768\ngpus: 2;fpga: 3;\n"),
        ("config.toml", OWN),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_every_format_gives_the_same_node(from_file, name, text, saved_as):
    expected = node(resources="cpus:8;mem:32768;gpus:2;fpga:3")
    assert expected.total == ResourceProfile(8, "32g", extended={"gpu": 2, "fpga": 3})
    assert from_file(name, *SAVED_AS[saved_as](text)) == expected


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ("process.size=1728m", (402_653_174, 0, 536_870_920, 134_217_730)),
        ("flink.size=1280m", (402_653_174, 0, 536_870_920, 134_217_730)),
        (
            "flink.size=4g task.heap.size=2g managed.size=1g task.off-heap.size=256m",
            (2 * GIB, 256 * MIB, GIB, 512 * MIB),
        ),
        (
            "task.heap.size=1g managed.size=0 network.min=1g network.max=1g process.size=8g",
            (GIB, 0, 0, GIB),
        ),
    ],
)
def test_memory_is_divided_as_flink_divides_it(keys, sizes):
    total = node(flink_properties=[f"taskmanager.memory.{key}" for key in keys.split()]).total
    assert (total.memory, total.off_heap, total.managed, total.network) == sizes


@pytest.mark.parametrize(("gpus", "share"), [(2, "0.66666666"), (3, 1), (5, 1), (6, 2)])
def test_the_default_slot_is_an_equal_part_that_can_be_granted(gpus, share):
    keys = ["taskmanager.numberOfTaskSlots=3", f"mesos.resourcemanager.tasks.gpus={gpus}"]
    found = node(flink_properties=keys, resources="mem:3072")
    assert found.total.cpu == 3
    assert found.default_slot == ResourceProfile(1, "1g", extended={"gpu": share})


def test_flink_resources_that_are_not_enabled_or_have_no_amount_are_named(from_file):
    found = from_file("config.yaml", "external-resources: tpu\nexternal-resource.fpga.amount: 2\n")
    assert found.total.extended == {}
    assert "config.yaml:1: external-resources: tpu is left out" in found.problems[0]
    assert "config.yaml:2: external-resource.fpga.amount: ignored" in found.problems[1]


def test_yarns_list_and_attributes(from_file):
    pairs = [(GPU_LIST, " 0:2, 3:4,"), (ATTRIBUTES, "os,STRING,centos7:java,STRING,1.8")]
    found = from_file("yarn-site.xml", yarn_site(*pairs, ("resource.memory-mb", -1)))
    assert [(device.index, device.minor) for device in found.devices] == [(0, 2), (3, 4)]
    assert found.attributes == {"os": "centos7", "java": "1.8"}
    assert found.total.memory == node().total.memory


def test_yarns_own_discovery_program_and_node_resources(tmp_path):
    script(tmp_path / "bin/nvidia-smi", f"echo '{smi_xml(smi_card(0))}'")
    where = ("resource-plugins.gpu.path-to-discovery-executables", tmp_path / "bin")
    write(tmp_path / "yarn-site.xml", yarn_site(where))
    write(tmp_path / "node-resources.xml", yarn_site(("resource-type.scratch", "5G")))
    assert node(yarn_site=tmp_path).total.extended == {"gpu": 1, "scratch": 5 * 10**9}


def test_mesos_roles_ranges_and_sets():
    text = (
        "cpus:4;cpus(ml):1.0005;cpus(*):2;mem:1024;gpus(ml):1;gpus:1;disk:2048;none:0;"
        "ports:[31000-31009, 31005-31019,9-9];ports(ml):[80-81];disks(ml):{a, b}"
    )
    found = node(resources=text)
    extended = {"gpu": 2, "disk": 2 * GIB, "ports": 23, "disks": 2}
    assert found.total == ResourceProfile(Decimal("7.001"), "1g", extended=extended)
    kept = {"gpu": 1, "ports": 2, "disks": 2}
    assert found.reserved == {"ml": ResourceProfile("1.001", extended=kept)}
    assert [(pool.role, pool.ranges or pool.items) for pool in found.pools] == [
        (None, [[9, 9], [31000, 31019]]),
        ("ml", [[80, 81]]),
        ("ml", ["a", "b"]),
    ]
    assert found.default_slot == ResourceProfile(6, "1g", extended={"gpu": 1, "disk": 2 * GIB})


def test_mesos_json_says_what_the_text_says():
    static = [{"type": "STATIC", "role": "ml"}]
    document = [
        {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 5}]}},
        {"name": "disks", "type": "SET", "set": {"item": ["a"]}, "role": "db"},
        {"name": "cpus", "type": "SCALAR", "scalar": {"value": 2}, "reservations": static},
    ]
    text = "ports:[1-5];disks(db):{a};cpus(ml):2"
    assert node(resources=json.dumps(document)) == node(resources=text)


def test_the_example_of_mesos_2262():
    total = node(resources="gcompute_units(*):40,gmemory(*):1gb").total
    assert total.extended == {"gcompute_units": 40, "gmemory": GIB}


def test_mesos_attributes_stay_as_written():
    found = node(attributes=" rack : r1;cuda:12.10\nurl:a:b;keys:[1-5]")
    assert found.attributes == {"rack": "r1", "cuda": "12.10", "url": "a:b", "keys": "[1-5]"}


def test_our_own_file_has_roles_pools_drivers_and_attributes(from_file):
    text = """[reporter]
        task_slots = 2
        resources = { cpu = 2, "cpu(ml)" = 1, ports = "[1-4]", disks = ["a", "b"] }
        attributes = { rack = "r1", os.name = "debian", ssd = true }
        [reporter.external_resources.fpga]
        driver = "static"
        params = { devices = ["left", "right"], model = "U250" }
    """
    assert from_file("config.toml", text) == node(
        task_slots=2,
        resources="cpus:2;cpus(ml):1;ports:[1-4];disks:{a,b}",
        attributes="rack:r1;os.name:debian;ssd:true",
        drivers=["fpga=static"],
        driver_params=["fpga.devices=left,right", "fpga.model=U250"],
    )


def test_our_own_settings_win_resource_by_resource(from_file):
    total = from_file("config.yaml", FLINK_NESTED, resources="cpus:2;gpus:0").total
    assert total == ResourceProfile(2, "32g", extended={"fpga": 3})


COUNT = "taskmanager.resources.gpu.count"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("flink-conf.yaml", f"{COUNT}: 2\n\n{COUNT}: 4", r":3: .*'4' here, but '2' at .*:1"),
        ("flink-conf.yaml", f"a: b\n{COUNT}:2", ":2: .*with the space"),
        ("flink-conf.yaml", f"{COUNT}: two", ":1: .*not a whole number"),
        ("flink-conf.yaml", f"{COUNT}: -1", ":1: .*less than 0"),
        ("flink-conf.yaml", f"{COUNT}: 5000", ":1: .*at most 1024"),
        ("flink-conf.yaml", "external-resources: gpu,fpga", ":1: .*separate names with ';'"),
        ("flink-conf.yaml", "taskmanager.memory.process.size: 1728", ":1: .*parts need"),
        ("flink-conf.yaml", "taskmanager.cpu.cores: 1,5", ":1: .*not a number"),
        ("config.yaml", f"{COUNT}=2", ":1: .*with the space"),
        ("config.yaml", "taskmanager:\n  numberOfTaskSlots:2", ":2: .*with the space"),
        ("config.yaml", "taskmanager:\n  a: 1\n b: [", ":3: not valid YAML"),
        ("config.yaml", f"{FLINK_NESTED}{COUNT}: 4", r":12: .*4, but .*amount at .*:10 is 2"),
        ("config.yaml", FLINK_NESTED.replace(": 3", ": 0.5"), ":11: .*not a whole number"),
        ("yarn-site.xml", yarn_site((GPU_LIST, "0,1")), ":3: .*0 is not index:minor"),
        ("yarn-site.xml", yarn_site((GPU_LIST, "0:0,0:0")), ":3: .*the same card"),
        ("yarn-site.xml", yarn_site((GPU_LIST, " ")), ":3: .*empty"),
        ("yarn-site.xml", yarn_site((GPU_LIST, "auto"), (GPU_LIST, "0:0")), ":4: .*keep one"),
        ("yarn-site.xml", yarn_site((ATTRIBUTES, "os=linux")), ":3: .*name,STRING,value"),
        ("yarn-site.xml", "<configuration>\n<property></configuration>", ":2: not valid XML"),
        ("yarn-site.xml", '<!DOCTYPE a [<!ENTITY b "c">]><configuration/>', ":1: XML entities"),
        ("resources.txt", "cpus:2\nmem:lots", ":2: mem: 'lots' is not a number"),
        ("resources.json", MESOS_JSON.replace("2.0", "0.5"), ":17: gpus: .*whole number"),
        ("resources.json", '[\n{"name": }]', ":2: not valid JSON"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_is_ambiguous_or_wrong_names_file_and_line(from_file, name, text, cause):
    with pytest.raises(ConfigError, match=name + cause):
        from_file(name, text)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resources": "cpus"}, "not name:value"),
        ({"resources": "cpus:-1"}, "not a number from 0 up"),
        ({"resources": "cpus:1,5"}, "not a number"),
        ({"resources": "cpus:0.0004"}, "rounds to zero"),
        ({"resources": "memory:1024"}, "needs a unit"),
        ({"resources": "gpus:{a}"}, "must be a number"),
        ({"resources": "a:1;a:[1-2]"}, "two types"),
        ({"resources": "ports:[5-1]"}, "not a range"),
        ({"resources": "ports:[1-5"}, "not closed"),
        ({"resources": "ports:[1-5];ports(a):[5-6]"}, "two roles have the same item"),
        ({"resources": "disks:{a,a}"}, "names an item twice"),
        ({"resources": '[{"name": "a", "type": "TEXT"}]'}, "needs a name, a type"),
        ({"resources": '[{"name": "a", "revocable": {}}]'}, "cannot be revocable"),
        ({"resources": ";".join(f"r{n}:1" for n in range(30))}, "more than 24 resources"),
        ({"resources": "gpus:2", "gpu_count": 3}, "keep one"),
        ({"attributes": "rack"}, "not name:value"),
        ({"attributes": "a:{b}"}, "cannot be a set"),
        ({"attributes": "a:1;a:2"}, "both '1' and '2'"),
        ({"attributes": "rack:r1,zone:a"}, "separate attributes with ';'"),
        ({"flink_conf": "/no/such.yaml"}, "cannot read /no/such.yaml"),
    ],
)
def test_a_bad_flag_names_its_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        node(**settings)


@pytest.mark.parametrize(("name", "text"), [("config.yaml", FLINK_NESTED), ("yarn-site.xml", YARN)])
def test_config_takes_a_flink_or_yarn_file(tmp_path, name, text):
    total = discover("--config", write(tmp_path / name, text))["total"]
    assert total == {"cpu": 8, "memory": 32 * GIB, "gpu": 2, "fpga": 3}


def test_flags_can_be_passed_on_to_another_process():
    machine = {"gpu_count": 0, "flink_properties": ["taskmanager.cpu.cores=5"], "opencl": False}
    assert discover(*machine_arguments(machine))["total"]["cpu"] == 5
