"""Spares the verbs that people wait for the work of loading the others, and of tidying up."""

import atexit
import functools
import gc
import os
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
        # Or numpy starts a thread for each core. These verbs have no child to inherit this.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or Python scans every object several times as it ends


def _postpone_first_collection() -> None:
    """Imports make many objects and no garbage, and scanning them takes a sixth of a start."""
    usual = gc.get_threshold()

    def resume(_phase: str, _details: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(resume)

    gc.set_threshold(_OBJECTS_OF_A_START)
    gc.callbacks.append(resume)
