"""Spares the verbs that people wait for the work of loading the others, and of tidying up."""

import atexit
import contextlib
import functools
import gc
import os
import sys
from collections.abc import Sequence

# With the module that has each. Any other verb loads all the modules.
QUICK_VERBS = {
    "nodes": "nodes",
    "leases": "look",
    "queue": "look",
    "explain": "look",
    "top": "top",
    "usage": "usage",
    "jobs": "jobs",
    "wait": "jobs",
    "run": "run",
    "exec": "run",
    "submit": "submit",
    "cancel": "cancel",
    "logs": "logs",
    "agent": "logs",
    "request": "request",
    "renew": "request",
    "release": "request",
}
LOOKING_VERBS = ("nodes", "leases", "queue", "explain", "top", "jobs")
_POOL_OPTIONS = ("--kafka", "--prefix", "--config")
_OBJECTS_OF_A_START = 300_000


def quick_verb(arguments: Sequence[str]) -> str | None:
    """The verb of this command line, if it is one of those."""
    words = iter(arguments)
    for word in words:
        if word in _POOL_OPTIONS:
            next(words, None)
        elif word.partition("=")[0] not in _POOL_OPTIONS:
            return word if word in QUICK_VERBS else None
    return None


@functools.cache
def skip_needless_work(*, only_looks: bool) -> None:
    """Once for a process, before it loads its verb."""
    _postpone_first_collection()
    from slotbus.cli import library_shortcuts

    library_shortcuts.skip_pydantic_plugins()
    library_shortcuts.compile_each_annotation_once()
    library_shortcuts.compile_dataclasses_on_use()
    if only_looks:
        library_shortcuts.load_kafka_clients_on_use()
    atexit.register(gc.freeze)  # or Python scans every object several times as it ends


def end_at_once(status: int) -> None:
    """Python would free every module first. It returns only if the output cannot be written."""
    with contextlib.suppress(OSError, AttributeError):  # a closed stream is None
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _postpone_first_collection() -> None:
    """Imports make many objects and no garbage, and scanning them takes a sixth of a start."""
    usual = gc.get_threshold()

    def resume(_phase: str, _details: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(resume)

    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(resume)
