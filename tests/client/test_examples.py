"""The programs in examples/, run as their users would."""

import os
import subprocess
import sys
from pathlib import Path

from jgo.constants import MAVEN_CENTRAL_URL
from jgo.maven import MavenContext
from platformdirs import user_cache_path

from slotbus.local_kafka.jars import fetch_jars

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_job_sees_its_card_and_is_stopped_when_the_lease_is_lost(live, client, node):
    command = ["sh", "-c", 'echo "card $CUDA_VISIBLE_DEVICES"; exec sleep 600']
    job = live.spawn([sys.executable, EXAMPLES / "job.py", node, *command])
    job.wait_log(f"card GPU-{node}-")
    client.drain(node, grace_s=0)
    assert job.wait() == 1
    assert "is over (drained)" in job.log()


def test_the_inference_worker_takes_a_share_and_moves_when_told(live, client, node):
    command = [sys.executable, EXAMPLES / "inference_worker.py", node]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=live.env, **pipes) as worker:
        _, _, share, _, card, _, first = worker.stdout.readline().split()
        assert share == "0.25"
        client.cordon(node, card)
        client.revoke(first, grace_s=600)
        _, _, _, _, other_card, _, second = worker.stdout.readline().split()
        assert other_card != card
        assert worker.communicate("how many words\n", timeout=60)[0] == "3 words\n"
    latest = live.wire.latest_answers()
    assert [worker.returncode, latest[first]["type"], latest[second]["type"]] == [0, *["ended"] * 2]


def java_class_path():
    url = os.environ.get("SLOTBUS_MAVEN_URL") or MAVEN_CENTRAL_URL
    maven = MavenContext(repo_cache=user_cache_path("slotbus-tests"), remote_repos={"central": url})
    msgpack = maven.project("org.msgpack", "msgpack-core").at_version("0.9.8").artifact().resolve()
    # kafka-clients cannot load without the logging interface that it depends on.
    kafka = [jar for jar in fetch_jars() if jar.name.startswith(("kafka-clients-", "slf4j-api-"))]
    return os.pathsep.join(map(str, [msgpack, *kafka]))


def test_the_java_producer_waits_renews_and_releases(live, client):
    live.add_node("for-java", gpu=5)
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", java_class_path()]
    with client.lease(gpu=1, node="for-java"):
        example = live.spawn(
            [*java, EXAMPLES / "java/LeaseExample.java", live.kafka, live.prefix, 5]
        )
        example.wait_log("queued: ")
    assert example.wait() == 0, example.log()
    granted, renewed, released = example.log().splitlines()[-3:]
    assert granted.endswith("on for-java: " + ",".join(f"GPU-for-java-{n}" for n in range(5)))
    assert (renewed, released) == ("renewed", "released")
    live.nodes["for-java"].stop(leaving=True)
