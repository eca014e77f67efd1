"""The machine's own CPU and memory, and the OpenCL devices that share them."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from slotbus.devices.readings import Reading
from slotbus.devices.selection import Rules, select
from slotbus.runtime.errors import ConfigError
from tests.devices.machines import GIB, MIB, node
from tests.support import SLOTBUS, new_id


def total_after(shell):
    command = ["sh", "-c", f'{shell} "$@"', "sh", *SLOTBUS, "discover", "--json"]
    return json.loads(subprocess.check_output(command))["total"]


def test_cpu_is_what_the_process_may_run_on():
    total = total_after(f"exec taskset -c {min(os.sched_getaffinity(0))}")
    assert total["cpu"] == 1
    assert 0 < total["memory"] <= psutil.virtual_memory().total


@pytest.fixture
def limited():
    """Makes a cgroup with a limit below this process's own, and gives an unlimited child of it."""
    made = []
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path for _, names, path in lines for name in names.split(",")}

    def make(controller, v1, v2):
        mount, (name, value) = (controller, v1) if controller in own else ("", v2)
        parent = Path(f"/sys/fs/cgroup/{mount}/{own[mount]}/{new_id('slotbus-test')}")
        try:
            for folder in (parent, parent / "inner"):
                folder.mkdir()
                made.append(folder)
            (parent / name).write_text(value)
        except OSError as error:
            pytest.skip(f"cannot make a cgroup with a {controller} limit: {error}")
        return parent / "inner/cgroup.procs"

    yield make
    for folder in reversed(made):
        folder.rmdir()


def test_a_containers_limits_are_respected(limited):
    cpu = limited("cpu", ("cpu.cfs_quota_us", "75000"), ("cpu.max", "75000 100000"))
    memory = limited("memory", ("memory.limit_in_bytes", "700M"), ("memory.max", "700M"))
    assert total_after(f"echo $$ > {cpu}; exec")["cpu"] == "0.75"
    assert total_after(f"echo $$ > {memory}; exec")["memory"] == 700 * MIB


def cpu_device(inventory):
    return next(one for one in inventory.devices if one.attributes["opencl.type"] == "cpu")


def test_an_opencl_cpu_draws_on_the_nodes_cores_and_has_no_more_than_the_node():
    device = cpu_device(node(opencl=True, resources="cpus:1;mem:1024"))
    assert device.capacity.extended == {"gcompute_units": 1, "gmemory": GIB}
    assert device.draws.cpu == 1
    assert device.attributes["opencl.api"] == "OpenCL"
    assert float(device.attributes["opencl.api_version"]) >= 1.2


def test_amounts_cap_what_opencl_finds_and_may_not_exceed_it():
    found = node(opencl=True, resources="gcompute_units(*):1,gmemory(*):1gb")
    assert found.total.extended == {"gcompute_units": 1, "gmemory": GIB}
    with pytest.raises(ConfigError, match=r"asks for 4000 gcompute_units, but the driver finds \d"):
        node(opencl=True, resources="gcompute_units:4000")


def test_no_opencl_runtime_means_no_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    found = node(opencl=True)
    assert (found.devices, found.problems) == ([], [])


@pytest.mark.parametrize(
    ("pci", "vendor", "is_offered"),
    [
        ("0000:01:00.0", "NVIDIA", False),
        (None, "NVIDIA", False),
        ("0000:02:00.0", "NVIDIA", True),
        (None, "Intel", True),
    ],
)
def test_a_managed_gpu_is_not_sold_again_as_an_opencl_device(pci, vendor, is_offered):
    card = Reading("GPU-1", api="cuda", pci="0000:01:00.0", attributes={"vendor": "NVIDIA"})
    device = Reading("opencl-0", api="opencl", pci=pci, attributes={"vendor": vendor})
    chosen = select([device], Rules("gcompute_units"), taken={card.id: card})
    assert (bool(chosen.readings), bool(chosen.left_out)) == (is_offered, not is_offered)
