"""Sizes that lack their unit, and `-` in place of a file."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from slotbus.cli.app import build_app
from slotbus.cli.machine_options import machine_arguments
from slotbus.cli.options import input_path
from slotbus.client import InvalidError
from slotbus.client.job_options import draft_job
from slotbus.runtime import standard_input
from tests.support import SLOTBUS, wait_for

AMD = (Path(__file__).with_name("cases") / "mi210.json").read_text()
NODES = "\ufeffsn,cpu_milli,memory_mib,gpu,model\r\nn1,8000,8192,2,T4"
REQUESTS = "name,cpu_milli,memory_mib,num_gpu\na,1000,1024,1\n"
YARN = """<configuration><property>
<name>yarn.nodemanager.resource.cpu-vcores</name><value>3</value>
</property></configuration>"""
# Folders, and files that are written.
NOT_READ = {
    "root",
    "home",
    "state_dir",
    "data_dir",
    "log_dir",
    "cgroup_parent",
    "placements",
    "plot",
}


@pytest.fixture
def piped(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def pipe(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    yield pipe
    standard_input.forget()


@pytest.mark.parametrize(
    ("words", "text", "status"),
    [
        ("run --memory 16 true", "", 2),
        ("run --gpu-memory 80 true", "", 2),
        ("request --resource gmemory=8", "", 2),
        ("submit --resource disk=100 true", "", 2),
        ("request --gpu 1 --constraint gpu.memory>=40", "", 2),
        ("quota set team --resource gmemory=8", "", 2),
        ("pool max_job_bytes=128", "", 2),
        ("submit -", "#!/bin/sh\n#SLOTBUS --gpu-memory 80\n", 1),
        ("submit -", "#!/bin/sh\n#SLOTBUS --constraint gpu.memory>39.5\n", 1),
        ("allocator --config -", "[allocator]\nhistory = 100", 1),
        ("discover --config -", "[reporter.resources]\nmemory = 64", 1),
        ("discover --gpu-count 1 --driver gpu=static --driver-param gpu.memory=24", "", 1),
    ],
)
def test_a_bare_number_asks_for_its_unit(slotbus, pool, piped, words, text, status):
    piped(text)
    assert "needs a unit, such as" in slotbus(pool, *words.split(), status=status).err


def test_a_variable_asks_for_it_too(slotbus, pool, monkeypatch):
    monkeypatch.setenv("SLOTBUS_SNAPSHOT_EVERY", "8")
    said = slotbus(pool, "allocator", status=1).err
    assert "SLOTBUS_SNAPSHOT_EVERY" in said and "needs a unit, such as '8m'" in said


def test_python_refuses_it_for_a_job_and_takes_bytes_that_could_be_meant():
    with pytest.raises(InvalidError, match="gpu_memory: 80 needs a unit"):
        draft_job(["true"], {"gpu_memory": 80})
    terms = draft_job(["true"], {"memory": 2**30, "gpu_memory": "80b"}).fields["terms"]
    assert (terms["profile"], terms["gpu_memory"]) == ({"memory": 2**30}, 80)


@pytest.mark.parametrize(
    ("words", "text", "shown"),
    [
        ("discover --rocm-smi-json -", AMD, "MI210"),
        ("discover --driver gpu=rocm-smi --driver-param gpu.json-file=-", AMD, "MI210"),
        ("discover --nvidia-smi-topo -", "\tGPU0\tGPU1\nGPU0\tX\tNV2\nGPU1\tNV2\tX\n", "gpu-1"),
        ("discover --flink-conf -", "taskmanager.cpu.cores: 3", "cpu 3"),
        ("discover --yarn-site -", YARN, "cpu 3"),
        ("discover --resources -", "cpus:3;mem:16", "16 MiB"),
        ("discover --config -", "[reporter]\nattributes = 'rack:r7'", "rack=r7"),
        ("--config - discover", "[reporter]\nattributes = 'rack:r7'", "rack=r7"),
        ("simulate --nodes - --requests ./- --json", NODES, '"allocated": 50.0'),
        ("simulate --nodes nodes --requests - --json", REQUESTS, '"allocated": 50.0'),
    ],
    ids=lambda value: value[:40],
)
def test_a_dash_is_standard_input(slotbus, pool, piped, words, text, shown):
    Path("nodes").write_text(NODES)
    Path("-").write_text(REQUESTS)
    piped(text)
    assert shown in slotbus(pool, *words.split()).out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fleet -", "<stdin> has no column"),
        ("bench --nodes -", "<stdin> has no column"),
        ("audit --observed -", "<stdin>"),
        ("gateway --token-file -", "<stdin> must be 16 or more"),
        ("nodes --config -", "<stdin> is not valid TOML"),
    ],
)
def test_a_message_calls_it_stdin(slotbus, pool, piped, words, cause):
    piped("nonsense")
    assert cause in slotbus(pool, *words.split(), status=1).err


@pytest.mark.parametrize(
    "words",
    [
        "simulate --nodes - --requests -",
        "discover --nvidia-smi-xml - --nvidia-smi-topo -",
        "reporter --config - --driver-param gpu.xml-file=-",
        "audit --observed - -",
        "submit --each - -",
        "run --config - --each -",
    ],
)
def test_two_dashes_are_bad_usage(slotbus, pool, piped, words):
    piped("#!/bin/sh\n# a comment in any of the formats")
    assert "`-` is given twice" in slotbus(pool, *words.split(), status=2).err


def test_flinks_configuration_comes_from_it(slotbus, pool, piped):
    for name in ("bin/taskmanager.sh", "lib/flink-dist-2.1.0.jar"):
        Path(name).parent.mkdir()
        Path(name).touch(0o755)
    piped("taskmanager.memory.process.size: much")
    said = slotbus(pool, "flink", "start", "--home", ".", "--conf", "-", status=1).err
    assert "<stdin>" in said and "much" in said


def test_settings_are_not_saved_to_it(pool):
    words = ("up", "--listen", "127.0.0.1", "--config", "-")
    done = pool.cli(*words, input="", env={"SLOTBUS_KAFKA": None}, check=False)
    assert done.returncode == 1 and "--config must name a file" in done.stderr


def test_every_option_that_names_a_file_to_read_takes_it():
    def plain_paths(command):
        for parameter in command.params:
            described = parameter.type_descriptor
            is_path = described.annotation in (Path, list[Path])
            if is_path and described.parameter_info.parser is not input_path:
                yield parameter.name
        for verb in getattr(command, "commands", {}).values():
            yield from plain_paths(verb)

    names = set(plain_paths(typer.main.get_command(build_app())))
    assert "state_dir" in names and names <= NOT_READ


def test_the_reporter_that_up_starts_can_read_it_each_time(piped):
    piped(YARN)
    standard_input.forget()
    _, name = machine_arguments({"yarn_site": input_path("-")})
    assert subprocess.check_output(["cat", name, name], text=True) == YARN * 2


def test_a_reporter_reads_it_again_at_each_look(pool, tmp_path):
    (tmp_path / "cards").write_text(AMD)
    saved = ("--driver", "gpu=rocm-smi", "--driver-param", "gpu.json-file=-")
    often = {"SLOTBUS_DISCOVERY_INTERVAL_S": 0.05}
    fed = ("sh", "-c", 'exec "$@" <"$0"', tmp_path / "cards", *SLOTBUS, "reporter")
    pool.spawn([*fed, "--isolation=environment", *saved], name="reporter", env=often).wait_ready()
    beats = wait_for(lambda: pool.wire.records("heartbeats")[1:], "a later heartbeat")
    (card,) = beats[-1]["inventory"]["devices"]
    assert "MI210" in card["model"] and card.get("state", "ok") == "ok"
