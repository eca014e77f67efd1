"""`slotbus bench` at a small size. Its figures are checked for sense, never for speed."""

import json
import signal

import pytest

from slotbus.bench.phases import latency_of
from tests.support import Pool, wait_for
from tests.support.processes import command_lines, processes_of

QUICK = ("--seconds", 0.2, "--warm-up", 0, "--rounds", 1, "--rate", 50)
NODES = "sn,cpu_milli,memory_mib,gpu,model\na,32000,131072,4,T4\nb,32000,131072,4,A10\n"
# Together they ask for the 8 GPUs, but no machine has a V100.
PODS = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec
four,4000,8192,4,1000,A10
half,1000,1024,1,500,
other-half,1000,1024,1,500,
two,2000,4096,2,1000,T4
misfit,1000,1024,1,1000,V100
"""


def own_prefix(pool, process):
    def find():
        for child, words in command_lines(processes_of(pool.dir)).items():
            if "allocator" in words:
                return child.environ()["SLOTBUS_PREFIX"]
        assert process.is_running, process.log()
        return None

    return wait_for(find, "the benchmark's allocator")


def test_it_counts_only_grants_and_keeps_out_of_the_users_pool(pool):
    (nodes := pool.dir / "nodes.csv").write_text(NODES)
    (pods := pool.dir / "pods.csv").write_text(PODS)
    files = ("--nodes", nodes, "--requests", pods)
    process = pool.start("bench", "--kafka", pool.kafka, *files, *QUICK, "--json")
    prefix = own_prefix(pool, process)

    assert process.wait(timeout=150) == 0, process.log()
    figures = json.loads(process.log().splitlines()[-1])
    assert (figures["nodes"], figures["gpus"]) == (2, 8)
    assert (figures["burst"]["grants"], figures["burst"]["rejected"]) == (4, 1)
    assert figures["burst"]["table_lag"]["count"] == 4
    assert figures["steady"]["table_lag"]["count"] >= figures["steady"]["grants"] > 0
    assert figures["paced"]["count"] == 10
    assert 0 < figures["idle"]["p50_ms"] <= figures["idle"]["p99_ms"]
    assert figures["burst"]["costs"].keys() == {"table", "allocator", "fleet", "client"}
    assert prefix != pool.prefix
    assert pool.wire.topics() == {}
    with Pool(pool.kafka, prefix) as its_own:
        wait_for(lambda: not its_own.wire.topics(), "its topics to be deleted")
    assert not processes_of(pool.dir)


@pytest.mark.slow
@pytest.mark.long
def test_by_default_it_runs_a_kafka_of_its_own_and_prints_tables(pool):
    done = pool.cli("bench", "--node-count", 3, *QUICK, timeout=170)

    assert "3 nodes, 24 GPUs" in done.stdout
    first_words = {line.split()[0] for line in done.stdout.splitlines() if line}
    assert {"burst", "steady", "idle", "allocator", "table", "kafka"} <= first_words
    assert not processes_of(pool.dir)


def test_a_signal_leaves_no_topic_or_process(pool):
    process = pool.start("bench", "--kafka", pool.kafka, "--node-count", 1, "--warm-up", 600)
    prefix = own_prefix(pool, process)

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    with Pool(pool.kafka, prefix) as its_own:
        wait_for(lambda: not its_own.wire.topics(), "its topics to be deleted")
    assert not processes_of(pool.dir)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("--nodes", "no-such.csv"), 1, "no-such.csv"),
        (("--nodes", "a.csv", "--node-count", 2), 2, "not both"),
        (("--seconds", "nan"), 2, "--seconds"),
    ],
)
def test_bad_arguments_are_named(pool, arguments, status, cause):
    done = pool.cli("bench", *arguments, check=False)
    assert (done.returncode, cause in done.stderr) == (status, True), done.stderr


def test_percentiles_go_by_nearest_rank():
    found = latency_of([number / 1000 for number in range(200, 0, -1)])
    assert found == {"count": 200, "p50_ms": 100, "p99_ms": 198, "max_ms": 200}
