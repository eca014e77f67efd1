"""`python -m tests.fuzz SECONDS [TARGET...]`, after `pip install atheris`.

Each new kind of failure is saved under found/, where test_findings.py replays it. The run goes on.
"""

import contextlib
import hashlib
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import atheris
import msgpack

with atheris.instrument_imports(include=["slotbus"]):
    from tests.fuzz.targets import TARGETS, run_target

FOUND = Path(__file__).with_name("found")
_LONGEST = 12_000
_ODD_TEXT = [
    *("", "-1", "0", "1", "1e99", "1e999999999", "nan", "inf", "-0.0", "1_0", "9" * 20, "9" * 400),
    *("9" * 5000, "0." + "0" * 40 + "1", "\u00b2", "\u0663", "\\ud800", "[" * 2000, "null", "{}"),
]
_ODD_VALUES = [
    *_ODD_TEXT,
    *(None, True, -1, 0, 2**63, 2**64 - 1, -(2**63), 1e308, 5e-324, float("nan"), float("inf")),
    *(b"\xff", [], {}, [[]], {"": None}, {b"k": 1}, msgpack.ExtType(1, b""), msgpack.Timestamp(1)),
]


def _with_odd_value(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _with_odd_value(value[key], rng)
        return value
    return rng.choice(_ODD_VALUES)


def _mutated(raw, target, rng, room):
    """Changed bytes seldom get past the syntax, so half the time one whole value is replaced."""
    if rng.random() < 0.5:
        if target.is_msgpack:
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                return msgpack.packb(_with_odd_value(msgpack.unpackb(raw), rng))
        elif words := list(re.finditer(rb"[\d.]+" if rng.random() < 0.7 else rb"[\w.]+", raw)):
            word = rng.choice(words)
            return raw[: word.start()] + rng.choice(_ODD_TEXT).encode() + raw[word.end() :]
    return atheris.Mutate(raw[:room], room)


def main(seconds, *chosen):
    names = list(chosen or TARGETS)
    seen = set()

    def mutate(data, most, seed):
        """The first byte names the target."""
        rng = random.Random(seed)
        number = data[0] % len(names) if data else 0
        target = TARGETS[names[number]]
        raw = rng.choice(target.seeds) if rng.random() < 0.2 else data[1:]
        return (bytes([number]) + _mutated(raw, target, rng, most - 1))[:most]

    def try_one(data):
        name = names[data[0] % len(names) if data else 0]
        raw = data[1:]
        try:
            run_target(name, raw, folder)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "site-packages" not in frame.filename][-1]
            if (kind := (type(error), place.filename, place.lineno)) not in seen:
                seen.add(kind)
                path = FOUND / f"{name}.{hashlib.sha256(raw).hexdigest()[:8]}"
                path.write_bytes(raw)
                print(f"FOUND {path.name}: {error!r:.150} at {place.filename}:{place.lineno}")

    FOUND.mkdir(exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    folder = Path(tempfile.mkdtemp(prefix="slotbus-fuzz-"))
    (corpus := folder / "corpus").mkdir()
    for number, name in enumerate(names):
        for position, seed in enumerate(TARGETS[name].seeds):
            (corpus / f"{name}-{position}").write_bytes(bytes([number]) + seed)
    flags = [f"-max_total_time={seconds}", f"-max_len={_LONGEST}", "-timeout=60"]
    flags += [f"-artifact_prefix={folder}/", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], try_one, custom_mutator=mutate)
    atheris.Fuzz()


main(*sys.argv[1:])
