"""Which rank's ending decides a gang, when the agents' frames race. The agents are scripted."""

import asyncio
import types

import pytest

from slotbus.jobs.frames import Failure, FrameKind
from slotbus.jobs.link import MachineError
from slotbus.jobs.log_files import Place
from slotbus.jobs.ranks import Ranks, Task
from slotbus.jobs.streams import Streams

READY = (FrameKind.READY, None)
STARTED = (FrameKind.STARTED, None)


class ScriptedLink:
    def __init__(self, steps):
        self._steps = iter(steps)

    def send(self, kind, body=None):
        pass

    async def receive(self):
        """A step is a frame, an error, or None to let the other rank go first."""
        for step in self._steps:
            if isinstance(step, Exception):
                raise step
            if step is not None:
                return step
            await asyncio.sleep(0)
        raise AssertionError("the script has ended")


async def run_gang(*scripts, is_lease_lost):
    async def wait_lost(timeout_s):
        return is_lease_lost

    async def connect(place, links):
        return ScriptedLink(scripts[int(place.node)])

    lease = types.SimpleNamespace(
        request_id="gang", token=1, on_change=lambda callback: None, wait_lost=wait_lost
    )
    machines = types.SimpleNamespace(prefix="pool", state_dir=None, connect=connect)
    places = [Place(str(rank), "host") for rank in range(len(scripts))]
    return await Ranks(Task(["job"], "/", {}), lease, places, machines, Streams(print)).run()


async def test_a_rank_refused_because_another_failed_does_not_hide_that_failure():
    refused = [READY, MachineError("0", Failure("in any words"))]
    failed = [READY, STARTED, None, None, (FrameKind.EXITED, 9)]
    ending = await run_gang(refused, failed, is_lease_lost=True)
    assert (ending.rank, ending.exit_status) == (1, 9)


@pytest.mark.parametrize("is_lease_lost", [False, True])
async def test_a_rank_that_cannot_start_is_the_cause_when_the_others_are_only_stopped(
    is_lease_lost,
):
    broken = [READY, None, MachineError("0", Failure("lease has ended, says a folder's name"))]
    evicted = [(FrameKind.EVICTED, None)] if is_lease_lost else [None, None, None]
    stopped = [READY, STARTED, *evicted, (FrameKind.EXITED, 143)]
    with pytest.raises(MachineError, match="a folder's name"):
        await run_gang(broken, stopped, is_lease_lost=is_lease_lost)
