"""Running `slotbus top`: one frame, or a live screen."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from slotbus.bus import BusSettings, DirectBus
from slotbus.cli.output import is_styled_terminal, print_json
from slotbus.cli.top_frame import as_text, frame
from slotbus.gateway.cards import DEFAULT_IDLE_AFTER_S
from slotbus.gateway.live_pool import LivePool
from slotbus.gateway.queue_reasons import QueueReasons
from slotbus.gateway.search import Search, card_facts
from slotbus.gateway.summary import summary_of
from slotbus.view import CardStatus

_SHORTEST_INTERVAL_S = 0.1
_SECOND_LOOK_S = 2.0


class TopOptions(NamedTuple):
    query: str
    once: bool
    as_json: bool
    summary: bool | None
    interval_s: float | None
    idle_after_s: float | None


async def run_top(settings: BusSettings, options: TopOptions) -> None:
    async with DirectBus(settings) as bus:
        pool = LivePool(bus, options.idle_after_s or DEFAULT_IDLE_AFTER_S, needs_past=False)
        await pool.load()
        if options.once or options.as_json or not is_styled_terminal():
            await _print_once(pool, options)
        else:
            await _show_live(pool, options)


def _look(
    pool: LivePool, reasons: QueueReasons, query: str
) -> tuple[dict[str, Any], list[CardStatus]]:
    reasons.refresh()
    search = Search(query)
    cards = [
        card for node in pool.nodes() for card in node.gpus if search.finds(card_facts(node, card))
    ]
    return summary_of(pool, reasons), cards


async def _print_once(pool: LivePool, options: TopOptions) -> None:
    if pool.warnings():
        # It may be only that our clock is ahead of the broker's.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pool.follow(), _SECOND_LOOK_S)
    summary, cards = _look(pool, QueueReasons(pool), options.query)
    if options.as_json:
        print_json(summary | {"devices": [card.to_json() for card in cards]})
        return
    is_styled = is_styled_terminal() or bool(os.environ.get("FORCE_COLOR"))
    for line in frame(summary, cards, by_model=options.summary):
        print(as_text(line, is_styled=is_styled))


async def _show_live(pool: LivePool, options: TopOptions) -> None:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    console = Console()
    reasons = QueueReasons(pool)
    leaving = asyncio.Event()
    interval_s = max(1 if options.interval_s is None else options.interval_s, _SHORTEST_INTERVAL_S)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leaving.set)
    following = asyncio.create_task(pool.follow())
    following.add_done_callback(lambda _: leaving.set())
    try:
        with (
            _on_quit_key(leaving.set),
            Live(console=console, screen=True, auto_refresh=False) as on,
        ):
            while not leaving.is_set():
                summary, cards = _look(pool, reasons, options.query)
                cells = frame(summary, cards, by_model=options.summary, height=console.height)
                lines = [Text.assemble(*line, no_wrap=True) for line in cells]
                for line in lines:
                    line.truncate(console.width, overflow="ellipsis")
                on.update(Group(*lines), refresh=True)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(leaving.wait(), interval_s)
    finally:
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following


@contextlib.contextmanager
def _on_quit_key(leave: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    keyboard = sys.stdin.fileno()
    loop = asyncio.get_running_loop()

    def on_keys() -> None:
        keys = os.read(keyboard, 64)
        if not keys or b"q" in keys.lower():
            leave()

    before = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, on_keys)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        termios.tcsetattr(keyboard, termios.TCSADRAIN, before)
