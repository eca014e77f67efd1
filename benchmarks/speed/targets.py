"""The rows of docs/performance.md: each figure, what it is compared with, and what it should be."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.speed.verbs import OWN_VERBS, VERBS

RATE = "/s"


class Row(NamedTuple):
    """A figure is named by its path in a run's JSON.

    `required` and `aim` bound the ratio of the two figures, or ours if it has no other. They are
    the least for a rate, and the most for anything else.
    """

    measure: str
    unit: str
    ours: str
    other: str = ""
    theirs: str = ""
    required: float | None = None
    aim: float | None = None


def sections() -> dict[str, list[Row]]:
    return {
        "Jobs": list(_jobs()),
        "Verbs": list(_verbs()),
        "Grants": list(_grants()),
        "10,000 machines": list(_scale()),
    }


def _jobs() -> Iterator[Row]:
    array = Row("Empty tasks of an array, 8 cards", RATE, "jobs.slotbus.per_s")
    yield _against(array, "Slurm", "jobs.slurm.per_s", 10)
    yield _against(array, "HyperQueue", "jobs.hyperqueue.per_s", 1 / 3, 1)
    yield _against(array, "`xargs -P8`", "jobs.xargs.per_s")
    warm = Row("The same, once Kafka has warmed up", RATE, "jobs.slotbus.warm_per_s")
    yield _against(warm, "HyperQueue", "jobs.hyperqueue.per_s", 1 / 3, 1)
    yield Row("Empty jobs, submitted one by one", RATE, "jobs.slotbus.apart_per_s")
    yield Row("The memory of a job's shepherd", "MiB", "jobs.slotbus.shepherd_mib")
    call = Row("`client.submit` to the start", "ms", "jobs.slotbus.call_ms")
    yield _against(call, "Kafka's floor", "jobs.floor_ms", 15, 8)
    yield _against(call, "HyperQueue", "jobs.hyperqueue.call_ms")
    for verb in ("run", "submit"):
        typed = Row(f"Typing `slotbus {verb}` to the start", "ms", f"jobs.slotbus.{verb}_ms")
        yield _against(typed, "`sbatch`", "jobs.slurm.command_ms", 1 / 2, 1 / 3)
        yield _against(typed, "`sbatch` at a random moment", "jobs.slurm.any_moment_ms")


def _verbs() -> Iterator[Row]:
    for part, verb in [*itertools.product(["small"], VERBS), ("waiting", "queue")]:
        measure = f"`{verb}`" + (", with a forecast" if part == "waiting" else "")
        row = Row(measure, "ms", f"verbs.{part}.{verb}.ms")
        yield _against(row, "A bare script", f"verbs.{part}.bare.ms", 2, 1.3)
    for verb in OWN_VERBS:
        row = Row(f"One person's {verb} among 100,000", "ms", f"verbs.{verb}.{verb}.ms")
        yield _against(row, "A small pool", f"verbs.alone.{verb}.ms", 3, 1.5)
    row = Row("The same, while one of their jobs waits", "ms", "verbs.job_waits.jobs.ms")
    yield _against(row, "A small pool", "verbs.waiting.jobs.ms", 3, 1.5)


def _grants() -> Iterator[Row]:
    burst = Row("Burst of one shape", RATE, "standard.burst.per_s")
    yield _against(burst, "kube-scheduler", "kube_scheduler.burst.per_s", 15, 25)
    yield _against(burst, "Ray", "ray_groups.burst.per_s", 15, 25)
    yield _against(burst, "Slurm", "slurm_controller.burst.per_s", 15, 25)
    compiled = Row("Burst of one shape, compiled", RATE, "compiled.standard.per_s")
    yield _against(compiled, "The fastest peer", "fastest.burst", 15, 25)
    for suffix, ours in (("", "mixed.burst.per_s"), (", compiled", "compiled.mixed.per_s")):
        mix = Row(f"Burst of openb's mix{suffix}", RATE, ours)
        yield _against(mix, "The fastest peer", "fastest.burst", 10, 20)
    steady = Row("Steady grant and release", RATE, "standard.steady.per_s")
    yield _against(steady, "The fastest peer", "fastest.steady", 10)
    idle = Row("One grant, p50", "ms", "standard.idle.p50_ms")
    yield _against(idle, "Kafka's floor", "floor.p50_ms", 1.5, 1.2)
    yield _against(idle, "Ray", "ray_groups.idle.p50_ms")
    yield _against(idle, "kube-scheduler", "kube_scheduler.idle.p50_ms")
    tail = Row("One grant, p99", "ms", "standard.idle.p99_ms")
    yield _against(tail, "Kafka's floor", "floor.p99_ms", 2)
    paced = Row("p99 at 1,000 requests a second", "ms", "standard.paced.p99_ms")
    yield _against(paced, "The floor's idle p99", "floor.p99_ms", 5)
    handover = Row("Release to next grant, 100,000 waiting", "ms", "handover.many_ms")
    yield _against(handover, "100 waiting", "handover.few_ms", 2)


def _scale() -> Iterator[Row]:
    for measure, part in (("Burst of one shape", "burst"), ("Steady grant and release", "steady")):
        row = Row(measure, RATE, f"large.{part}.per_s")
        yield _against(row, "1,000 machines", f"standard.{part}.per_s", 1 / 2)
    yield Row("The table's CPU, at worst", "cores", "table.cores", required=1)
    yield Row("The table's lag, at worst", "s", "table.lag_s", required=2)
    yield Row("The table's memory", "MiB", "large.steady.costs.table.memory_mib")
    yield Row("The allocator's memory, 100,000 leases", "MiB", "allocator.peak_mib", required=500)
    yield Row("Its cold start, to the first grant", "s", "large.cold_start.seconds", required=10)
    yield Row("An idle reporter's memory", "MiB", "small.reporter.memory_mib", required=80)
    yield Row("An idle reporter's CPU", "cores", "small.reporter.cores", required=0.01)


def _against(
    row: Row, other: str, theirs: str, required: float | None = None, aim: float | None = None
) -> Row:
    return row._replace(other=other, theirs=theirs, required=required, aim=aim)
