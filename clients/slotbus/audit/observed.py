"""Clients' own records: one answer a line, as JSON."""

import json
from pathlib import Path

from slotbus.audit.evidence import Observation
from slotbus.messages import MessageError
from slotbus.messages.answers import ANSWERS
from slotbus.runtime.errors import SlotbusError
from slotbus.runtime.text_files import read_text


def read_observed(path: Path) -> list[Observation]:
    found = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line := line.strip():
            where = f"{path} line {number}"
            try:
                answer = json.loads(line)
                _validate(answer)
            except (ValueError, RecursionError) as error:
                raise SlotbusError(f"{where} is not an answer as JSON: {error}") from None
            found.append(Observation(where, answer))
    return found


def _validate(answer: object) -> None:
    if not isinstance(answer, dict):
        raise MessageError("each line is one object")
    if not isinstance(kind := answer.get("type"), str) or kind not in ANSWERS:
        raise MessageError(f"type must be one of {', '.join(ANSWERS)}")
    ANSWERS[kind].from_wire(answer)
