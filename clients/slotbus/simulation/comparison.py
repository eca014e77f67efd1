"""Fills under several policies and seeds, and what is reported of them."""

import csv
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from slotbus.messages import Inventory, PoolSettings
from slotbus.runtime.errors import SlotbusError
from slotbus.simulation.fill import Fill, fill, shuffled
from slotbus.simulation.progress import progress_bar
from slotbus.simulation.request_list import Pod

HEADERS = ("POLICY", "REQUESTS", "REFUSED", "LOAD", "ALLOCATED", "AT 100% LOAD", "FIRST REFUSAL")


class Figures(TypedDict):
    """Counts of requests, and percentages of the fleet's GPUs."""

    requests: float
    refused: float
    load: float
    allocated: float
    allocated_at_100: float | None  # None if the load never gets there
    first_refusal: float | None  # None if no GPU request was refused


class Run(Figures):
    seed: int | None


class Summary(Figures):
    """The means over `runs`."""

    policy: str
    runs: list[Run]
    curve: list[tuple[int, float]]  # load, allocated


class Comparison(NamedTuple):
    summaries: list[Summary]
    last: Fill


def compare(
    nodes: Mapping[str, Inventory],
    pods: Sequence[Pod],
    pools: Sequence[PoolSettings],
    load: float | None = None,
    seeds: Sequence[int] = (),
) -> Comparison:
    """With no `load`, one fill in file order under each of `pools`; else one for each seed."""
    trials: dict[int | None, tuple[Mapping[str, Inventory], Sequence[Pod]]] = {None: (nodes, pods)}
    if load is not None:
        trials = {seed: shuffled(nodes, pods, load, seed) for seed in seeds}
    summaries = []
    with progress_bar(len(pools) * sum(len(order) for _, order in trials.values())) as advance:
        for settings in pools:
            runs = []
            curves = []
            for seed, trial in trials.items():
                last = fill(*trial, settings, advance)
                curves.append(last.curve())
                runs.append(_run(seed, last, curves[-1]))
            summaries.append(_summary(settings.policy, runs, curves))
    return Comparison(summaries, last)


def table_row(summary: Summary) -> list[str]:
    percents = (
        summary["load"],
        summary["allocated"],
        summary["allocated_at_100"],
        summary["first_refusal"],
    )
    return [
        summary["policy"],
        f"{summary['requests']:.0f}",
        f"{summary['refused']:.0f}",
        *("-" if percent is None else f"{percent:.2f}%" for percent in percents),
    ]


def write_placements(path: Path, outcome: Fill) -> None:
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("name", "node", "devices"))
            for pod, slot in zip(outcome.pods, outcome.slots, strict=True):
                indexes = "|".join(str(device.index) for device in slot.devices) if slot else ""
                writer.writerow((pod.name, slot.node if slot else "", indexes))
    except OSError as error:
        raise SlotbusError(f"cannot write {path}: {error.strerror}") from None


def _run(seed: int | None, outcome: Fill, curve: Mapping[int, float]) -> Run:
    return Run(
        seed=seed,
        requests=len(outcome.pods),
        refused=outcome.refused(),
        load=outcome.load(),
        allocated=outcome.allocated(),
        allocated_at_100=_at(curve, 100) if max(curve, default=0) >= 100 else None,
        first_refusal=outcome.first_refusal(),
    )


def _at(curve: Mapping[int, float], load: int) -> float:
    """On a small fleet one request can step over a whole load."""
    return curve.get(load) or curve.get(max((x for x in curve if x <= load), default=0), 0.0)


def _summary(policy: str, runs: list[Run], curves: Sequence[Mapping[int, float]]) -> Summary:
    mean = statistics.fmean
    at_100 = [run["allocated_at_100"] for run in runs if run["allocated_at_100"] is not None]
    # A run that refused nothing got at least as far as its own load.
    refusals = [
        run["load"] if run["first_refusal"] is None else run["first_refusal"] for run in runs
    ]
    was_refused = any(run["first_refusal"] is not None for run in runs)
    loads = sorted({load for curve in curves for load in curve})
    return Summary(
        policy=policy,
        requests=mean(run["requests"] for run in runs),
        refused=mean(run["refused"] for run in runs),
        load=mean(run["load"] for run in runs),
        allocated=mean(run["allocated"] for run in runs),
        allocated_at_100=mean(at_100) if at_100 else None,
        first_refusal=mean(refusals) if was_refused else None,
        runs=runs,
        curve=[(load, mean(_at(curve, load) for curve in curves)) for load in loads],
    )
