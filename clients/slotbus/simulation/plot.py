"""Pictures of simulations. matplotlib is optional, and loaded only for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from slotbus.runtime.errors import SlotbusError
from slotbus.simulation.comparison import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def new_figure(path: Path) -> "Figure":
    """Call it before a long run: it fails if no plot could be saved at `path`."""
    if path.suffix.lower() not in _FORMATS:
        raise SlotbusError(f"{path}: a plot's name ends in {', '.join(_FORMATS)}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SlotbusError("a plot needs matplotlib: install slotbus[plot]") from None
    return Figure(layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise SlotbusError(f"cannot write {path}: {error.strerror}") from None


def draw_fills(figure: "Figure", panels: Mapping[str, Sequence[Summary]]) -> None:
    """One panel for each title: the GPUs that are idle though asked for, as the load rises."""
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure.set_size_inches(1.5 + 4.5 * columns, 0.5 + 3.5 * rows)
    for place, (title, summaries) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for summary in summaries:
            loads = [load for load, _ in summary["curve"]]
            lost = [max(0, min(load, 100) - allocated) for load, allocated in summary["curve"]]
            axes.plot(loads, lost, label=summary["policy"])
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("GPU demand that has arrived (% of capacity)")
        axes.set_ylabel("GPUs idle though asked for (%)")
        axes.grid(alpha=0.3)
        if place == 1:
            axes.legend()
