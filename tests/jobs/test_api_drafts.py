"""From the keywords of `submit` to its messages, with no pool."""

import os
import random
import signal
import time

import pytest

from slotbus.client import InvalidError
from slotbus.client.drafts import submissions
from slotbus.client.job_options import draft_job
from slotbus.messages import decode_request, limits
from slotbus.messages.jobs import JobSpec
from slotbus.messages.sealed_parts import Lines
from slotbus.sealing import JobKey

KEY = JobKey.generate().account_key("cluster", "pool", "ada", 1000, 0)


def messages(argv=("train",), **options):
    """As the allocator reads them, which checks their size."""
    made = submissions(draft_job(argv, options), KEY, "once", time.time(), None)
    return [decode_request(message.encode()) for message in made]


def spec_of(**options):
    return JobSpec.decode(messages(**options)[0].spec)


def noise(size):
    return random.Random(size).randbytes(size // 2).hex()


@pytest.mark.parametrize(
    ("array", "indexes"),
    [
        ("3", [3]),
        ("0-9:4, 20,1-2%3", [0, 1, 2, 4, 8, 20]),
        (range(5, 0, -2), [1, 3, 5]),
        ([7, 7, 100, 2], [2, 7, 100]),
    ],
)
def test_an_array_has_exactly_its_indexes(array, indexes):
    spec = spec_of(array=array)
    assert [spec.index_at(n) for n in range(spec.task_count)] == indexes


def test_a_large_array_is_one_small_message():
    (message,) = messages(array="0-99999", clean_env=True)
    assert len(message.encode()) < 1000


def test_every_line_of_a_large_sweep_reaches_its_task():
    lines = [["--data", noise(200 + 2 * n)] for n in range(1500)]
    sent = messages(each=lines)
    raw = sent[0].spec
    spec = JobSpec.decode(raw)
    parts = {n: part for m in sent for n, part in enumerate(m.sealed, m.first_part)}
    assert len(sent) > 1 and sorted(parts) == list(range(spec.part_count))
    opened = {n: KEY.unseal(raw, n, parts[n], Lines) for n in range(2, spec.part_count)}
    for index, line in enumerate(lines):
        part = opened[spec.parts_for(index)[-1]]
        assert part.arguments[part.indexes.index(index)] == list(map(os.fsencode, line))


@pytest.mark.parametrize(
    ("options", "lead_s"),
    [
        ({"max_runtime_s": 3600}, 60),
        ({"max_runtime_s": 50}, 25),
        ({"max_runtime_s": 50, "signal_before_s": 40}, 40),
        ({"max_runtime_s": 50, "signal_before_s": 0}, None),
        ({}, None),
    ],
)
def test_the_signal_comes_before_the_time_limit(options, lead_s):
    spec = spec_of(signal=signal.SIGUSR1, **options)
    assert (spec.signal, spec.signal_before_s) == ("USR1", lead_s)


def test_credentials_and_the_login_stay_behind(monkeypatch):
    private = ("SLOTBUS_ACCOUNT_KEY", "SLOTBUS_SASL_PASSWORD", "slotbus_secret", "SSH_AUTH_SOCK")
    for name in (*private, "DATASET"):
        monkeypatch.setenv(name, "a value")
    env = draft_job(["train"], {}).program.env
    assert [name for name, value in env.items() if value == b"a value"] == [b"DATASET"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"argv": "python train.py"}, "a list of words"),
        ({"argv": []}, "no command"),
        ({"argv": ["train", 3]}, "must be text or a path, not int"),
        ({"argv": ["train", "a\0b"]}, "NUL"),
        ({"argv": ["train", "x" * 200_000]}, "Linux allows 131,071"),
        ({"gpus": 1}, "did you mean 'gpu'"),
        ({"wait_s": 1}, "did you mean 'queue_timeout_s'"),
        ({"gpu": 1.5}, "neither whole cards"),
        ({"array": "0-999999999999"}, f"limit is {limits.MAX_TASKS:,} tasks"),
        ({"array": "1-3%0"}, "1 or more"),
        ({"array": []}, "no tasks"),
        ({"array": 10}, "text such as '0-99'"),
        ({"array": [-1]}, "from 0 to"),
        ({"array": [n * n for n in range(20_000)]}, "separate ranges"),
        ({"array": "1", "each": ["a"]}, "not both"),
        ({"each": "lines.txt"}, "not a file's name"),
        ({"at_once": 2}, "needs an array"),
        ({"after_ok": range(1, 600)}, "the limit is 512"),
        ({"after_ok": "7"}, "a Job or its number"),
        ({"retries": 5000}, "retries"),
        ({"submission_id": "\udcff"}, "printable text"),
        ({"name": ""}, "name"),
        ({"env": {"A=B": "c"}}, "cannot be the name"),
        ({"output": "logs/"}, "must name a file"),
        ({"signal": "USR1", "signal_before_s": 90, "max_runtime_s": 60}, "as it starts"),
        ({"script": noise(600_000)}, "keep data in files"),
        ({"script": "#" * 5_000_000}, "Before it is compressed"),
    ],
)
def test_what_cannot_be_a_job_is_refused_with_its_cause(options, cause):
    with pytest.raises(InvalidError) as refusal:
        messages(**options)
    assert cause in str(refusal.value)
