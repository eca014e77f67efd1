"""The quick validators of the ledger's records judge as pydantic's own do."""

from typing import Any, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from slotbus.messages.ledger import DECISION_TYPES, SnapshotManifest
from slotbus.messages.typed_maps import checked

KINDS = [*DECISION_TYPES.values(), SnapshotManifest]
ADAPTERS = {kind: TypeAdapter(kind) for kind in KINDS}
ODD_VALUES = [None, True, 1, 1.5, "1", b"1", [], [None], {}, {"x": None}]


def fields_of(kind):
    """Hypothesis makes no value of `Any`."""
    return {
        name: st.just({"any": [1]}) if hint == dict[str, Any] else st.from_type(hint)
        for name, hint in get_type_hints(kind).items()
    }


def verdict(validate, *arguments, **named):
    try:
        return repr(validate(*arguments, **named))
    except ValidationError:
        return None


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(data=st.data())
def test_a_record_with_any_field_wrong_or_missing_gets_the_same_verdict(kind, data):
    record = data.draw(st.builds(dict, **fields_of(kind)))
    assert verdict(checked, record, kind) is not None
    for name in [*kind.__annotations__, "unknown"]:
        without = {other: value for other, value in record.items() if other != name}
        for body in (without, *(record | {name: odd} for odd in ODD_VALUES)):
            expected = verdict(ADAPTERS[kind].validate_python, body, strict=True)
            assert verdict(checked, body, kind) == expected
