"""What an account seals must be cheap to open, since a reporter does so between heartbeats."""

import zlib

import pytest

from slotbus.messages import MessageError, limits, pack
from slotbus.messages.sealed_parts import Lines, Paths, Program
from slotbus.sealing import BadSealError, JobKey

KEY = JobKey.generate().account_key("cluster", "pool", "ann", 1000, 0)
MANY = limits.MAX_UNSEALED_VALUES
VARIABLES = {b"V%d" % number: b"" for number in range(limits.MAX_VARIABLES + 1)}


def sealed_by_hand(model, fields):
    plain = pack({"v": 1, "type": model.model_fields["type"].default} | fields)
    nonce = bytes(12)
    return nonce + KEY._cipher().encrypt(nonce, zlib.compress(plain), pack([0, b"spec"]))


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        (Program, {"argv": [b""] * MANY}, "words"),
        (Program, {"argv": [b"true"], "env": VARIABLES}, "variables"),
        (Lines, {"indexes": [], "arguments": [[b""] * 1024] * (MANY // 1024)}, "words"),
        (Paths, {"folder": b"/", "output": b"%x" * limits.MAX_PATHS_BYTES}, "bytes"),
    ],
    ids=["words", "variables", "lines", "pattern"],
)
def test_a_part_that_inflates_to_too_much_is_neither_sealed_nor_opened(model, fields, cause):
    with pytest.raises(MessageError, match=cause):
        KEY.seal(b"spec", 0, model(**fields))
    with pytest.raises(BadSealError, match=cause):
        KEY.unseal(b"spec", 0, sealed_by_hand(model, fields), model)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (Program, {"argv": [0] * 9}),
        (Lines, {"indexes": [-1] * 9, "arguments": []}),
        (Lines, {"indexes": [], "arguments": [[0] * 9] * 9}),
    ],
)
def test_only_the_first_wrong_item_is_looked_at(model, fields):
    with pytest.raises(BadSealError) as caught:
        KEY.unseal(b"spec", 0, sealed_by_hand(model, fields), model)
    assert str(caught.value).count("Input should") == 1


def test_a_large_command_is_opened():
    program = Program(argv=[b"word"] * 200_000, env={b"A": b"b"}, script=b"echo\n" * 100_000)
    assert KEY.unseal(b"spec", 1, KEY.seal(b"spec", 1, program), Program) == program
