"""`slotbus simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slotbus.cli import options
from slotbus.cli.output import print_json, print_table

if TYPE_CHECKING:
    from slotbus.messages import PoolSettings

app = typer.Typer()

_DEFAULT_LOAD = 130.0

Nodes = Annotated[Path, typer.Option(help="A CSV of sn, cpu_milli, memory_mib, gpu and model.")]
Requests = Annotated[
    Path,
    typer.Option(help="A CSV of name, cpu_milli, memory_mib, num_gpu, gpu_milli and gpu_spec."),
]
Policy = Annotated[
    list[str] | None,
    typer.Option(help="Repeat it, join names with commas, or say 'all', to compare policies."),
]
Load = Annotated[
    float | None,
    typer.Option(
        metavar="PERCENT",
        help="Shuffle, and top the requests up to this GPU demand (130 if --seeds is given).",
    ),
]
Seeds = Annotated[int | None, typer.Option(min=1, max=1000, help="Average this many shuffles.")]
FirstSeed = Annotated[int, typer.Option(min=0, help="The seed of the first shuffle.")]
Filter = Annotated[
    bool, typer.Option("--filter-gpu-resources", help="Keep other work off GPU machines.")
]
Placements = Annotated[Path | None, typer.Option(help="Write name, node and devices to this CSV.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the outcome in this .png, .svg or .pdf.")]


@app.command(rich_help_panel=options.CHECK)
def simulate(
    nodes: Nodes,
    requests: Requests,
    policy: Policy = None,
    load: Load = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = 1,
    filter_gpu_resources: Filter = False,
    placements: Placements = None,
    plot: Plot = None,
    as_json: options.Json = False,
) -> None:
    """Place a list of requests on a list of nodes with the real allocator, and no Kafka."""
    from slotbus.devices.node_list import read_node_list
    from slotbus.simulation.comparison import HEADERS, compare, table_row, write_placements
    from slotbus.simulation.plot import draw_fills, new_figure, save_figure
    from slotbus.simulation.request_list import read_request_list

    pools = _pools(policy, filter_gpu_resources)
    _check_outputs([placements, plot], [nodes, requests])
    if load is not None and not 5 <= load <= 1000:
        raise typer.BadParameter("give a percentage from 5 to 1000", param_hint="--load")
    if placements and len(pools) * (seeds or 1) > 1:
        raise typer.BadParameter("it takes one policy and one seed", param_hint="--placements")
    figure = new_figure(plot) if plot else None
    summaries, last = compare(
        read_node_list(nodes),
        read_request_list(requests),
        pools,
        load or (_DEFAULT_LOAD if seeds else None),
        range(first_seed, first_seed + (seeds or 1)),
    )
    if as_json:
        print_json(summaries)
    else:
        print_table(HEADERS, map(table_row, summaries))
    if placements:
        write_placements(placements, last)
    if figure and plot:
        draw_fills(figure, {requests.name: summaries})
        save_figure(figure, plot)


def _pools(policies: list[str] | None, filter_gpu_resources: bool) -> "list[PoolSettings]":
    from slotbus.core.placement.policies import policy_names
    from slotbus.messages import PoolSettings

    known = policy_names()
    names = [name.strip() for given in policies or () for name in given.split(",")]
    if unknown := [name for name in names if name not in (*known, "all")]:
        problem = f"there is no policy {unknown[0]!r}; use {', '.join(known)} or all"
        raise typer.BadParameter(problem, param_hint="--policy")
    names = known if "all" in names else names or [PoolSettings().policy]
    return [
        PoolSettings(policy=name, filter_gpu_resources=filter_gpu_resources)
        for name in dict.fromkeys(names)
    ]


def _check_outputs(outputs: list[Path | None], inputs: list[Path]) -> None:
    """Before the run, which may be long."""
    from slotbus.runtime.errors import SlotbusError

    for path in filter(None, outputs):
        if not path.parent.is_dir():
            raise SlotbusError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_file() and any(given.exists() and path.samefile(given) for given in inputs):
            raise SlotbusError(f"{path} is an input, and would be overwritten")
