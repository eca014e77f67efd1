"""Connects the verbs that talk to the allocator, and prints its answers.

Answers go to standard output, and progress and warnings to standard error.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slotbus.cli.output import print_error, print_json, printable

if TYPE_CHECKING:
    from slotbus.client import Client
    from slotbus.messages import Answer, GrantedSlot, Queued

# With the time to start and connect, a verb gives up within 10 s.
ANSWER_TIMEOUT_S = 6.0


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


@contextlib.contextmanager
def printing_warnings(logger: str) -> Iterator[None]:
    log = logging.getLogger(logger)
    warnings = _Warnings()
    log.addHandler(warnings)
    try:
        yield
    finally:
        log.removeHandler(warnings)


@contextlib.contextmanager
def connected(kafka: str | None, prefix: str | None, as_json: bool = False) -> Iterator["Client"]:
    """With `as_json`, an `error` from the allocator is printed too."""
    from slotbus.client import Client, InvalidError

    try:
        with (
            printing_warnings("slotbus.client"),
            Client(kafka, prefix, timeout_s=ANSWER_TIMEOUT_S) as client,
        ):
            yield client
    except InvalidError as error:
        if as_json and error.answer:
            print_answer(error.answer, as_json=True)
        raise


def wants_wire(as_json: bool) -> bool:
    return as_json or not sys.stdout.isatty()


def say_queued(answer: "Queued") -> None:
    print_error(f"{answer.request_id} is waiting ({answer.reason}): {answer.detail}")


def print_answer(answer: "Answer", as_json: bool) -> None:
    if as_json:
        print_json(answer.model_dump(exclude_unset=True))
    else:
        print("\n".join(map(printable, describe_answer(answer))))


def describe_answer(answer: "Answer") -> list[str]:
    from slotbus.messages import Done, Explained, Granted, Renewed

    name = answer.request_id
    match answer:
        case Granted():
            ttl = f"; renew it within {answer.ttl_s:g} s" if answer.ttl_s else ""
            return [f"granted {name}, token {answer.token}{ttl}", *map(_slot, answer.slots)]
        case Renewed():
            return [f"renewed {name} for {answer.ttl_s:g} s"]
        case Explained(fits=True):
            return ["would start now", *map(_slot, answer.slots)]
        case Explained(reason="unfinished"):
            return [f"it is not known whether it would start now (unfinished): {answer.detail}"]
        case Explained():
            return [
                f"would not start now ({answer.reason}): {answer.detail}",
                *(f"  {count:>5}  {cause}" for cause, count in answer.nodes.items()),
                *([f"nearest miss: {answer.nearest}"] if answer.nearest else []),
                *(f"would help: {advice}" for advice in answer.advice),
            ]
        case Done():
            return [answer.detail]
        case _:
            return [f"{answer.type} {name} ({answer.reason}): {answer.detail}".removesuffix(": ")]


def _slot(slot: "GrantedSlot") -> str:
    devices = [d.id if d.share == 1 else f"{d.share:f} of {d.id}" for d in slot.devices]
    items = [f"{name} {','.join(map(str, values))}" for name, values in slot.items.items()]
    return "  " + "  ".join([slot.node, *devices, *items])
