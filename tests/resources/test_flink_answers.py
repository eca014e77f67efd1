"""Every answer that was recorded from Flink."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from slotbus.resources import ResourceError, ResourceProfile, parse_size

RECORDED = Path(__file__).parent / "flink"
METHODS = {
    "merge": "merge",
    "subtract": "subtract",
    "isMatching": "is_matching",
    "allFieldsNoLessThan": "covers",
    "equals": "__eq__",
}
# Flink refuses these.
OUR_EXTENSIONS = {
    "1.5g": 3 * 2**29,
    "1.0g": 2**30,
    "1gib": 2**30,
    "1GiB": 2**30,
    "1Gi": 2**30,
    "1KiB": 2**10,
}


def cases(name):
    return [json.loads(line) for line in (RECORDED / name).read_text().splitlines()]


def profile(raw):
    if isinstance(raw, str):
        return getattr(ResourceProfile, raw)
    return ResourceProfile(
        cpu=raw["cpu_cores"],
        memory=raw["task_heap"],
        off_heap=raw["task_off_heap"],
        managed=raw["managed"],
        network=raw["network"],
        extended=raw["extended"],
    )


def perform(case):
    a = profile(case["a"])
    if case["op"] == "build":
        return a
    if case["op"] == "multiply":
        return a.multiply(case["n"])
    return getattr(a, METHODS[case["op"]])(profile(case["b"]))


@pytest.mark.parametrize("case", cases("profile-ops.jsonl"), ids=lambda case: case["id"])
def test_profile_operation(case):
    if "error" in case:
        with pytest.raises(ResourceError):
            perform(case)
        return
    ours = perform(case)
    flinks = case["result"]
    if isinstance(flinks, bool):
        assert ours is flinks
    elif isinstance(flinks, str):
        assert ours is getattr(ResourceProfile, flinks)
    else:
        assert ours.cpu == Decimal(flinks["cpu_cores"])
        assert [ours.memory, ours.off_heap, ours.managed, ours.network] == [
            flinks[name] for name in ("task_heap", "task_off_heap", "managed", "network")
        ]
        assert ours.extended == {name: Decimal(n) for name, n in flinks["extended"].items()}


@pytest.mark.parametrize("case", cases("memory-sizes.jsonl"), ids=lambda case: ascii(case["text"]))
def test_size(case):
    expected = case.get("bytes", OUR_EXTENSIONS.get(case["text"]))
    if expected is None:
        with pytest.raises(ResourceError):
            parse_size(case["text"])
    else:
        assert parse_size(case["text"]) == expected
