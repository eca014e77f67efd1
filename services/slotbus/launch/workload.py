"""Makes the requests of the demo's made-up users."""

import concurrent.futures
import contextlib
import itertools
import random
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from slotbus.client import Client, SlotbusError, Terms
from slotbus.launch.demo import DemoPool
from slotbus.messages import Answer, Granted

_ARRIVAL_S = 1.5
_RUNTIME_S = (10, 40)
_WAIT_S = 45
_GPU_QUOTAS = {"vision": 16, "speech": 12, "search": 12}


class DemoJob(NamedTuple):
    name: str
    story: str
    terms: Terms
    frequency: int = 1


def _on(model: str, gpu: float, cpu: int, memory: str, count: int = 1) -> Terms:
    return Terms(gpu=gpu, cpu=cpu, memory=memory, count=count, constraints=[f"gpu.model={model}"])


_TRAIN = DemoJob("train", "A training run wants 8 H100s", _on("H100", 8, 64, "512g"))
_TUNE = DemoJob("tune", "A fine-tune wants 2 A100s", _on("A100", 2, 16, "64g"), frequency=8)
_SERVE = DemoJob("serve", "A model server wants half a T4", _on("T4", 0.5, 2, "8g"), frequency=6)
_GANG = DemoJob(
    "gang", "A gang wants two machines with 4 A10s each", _on("A10", 4, 16, "64g", count=2)
)
_NOTEBOOK = DemoJob("notebook", "A notebook wants any card", Terms(gpu=1, cpu=4, memory="16g"), 6)
_EVALUATE = DemoJob(
    "evaluate", "An evaluation wants 2 H100s", _on("H100", 2, 8, "64g"), frequency=2
)
_JOBS = (_TRAIN, _TUNE, _SERVE, _GANG, _NOTEBOOK, _EVALUATE)


def tour(client: Client) -> Iterator[tuple[str, Answer]]:
    """One of each thing that a pool does, as what happens and the pool's answer."""

    def ask(job: DemoJob, number: int = 1, *, wait: bool = True) -> Answer:
        terms = job.terms | Terms(request_id=f"{job.name}-{number}")
        return client.request(wait=wait, **terms)

    training = _granted(ask(_TRAIN))
    yield _TRAIN.story, training
    for job in (_TUNE, _SERVE):
        yield job.story, _granted(ask(job))
    yield "So does another", _granted(ask(_SERVE, 2))
    yield _GANG.story, _granted(ask(_GANG))
    yield _EVALUATE.story, ask(_EVALUATE, wait=False)
    yield "The training run ends", client.release(training.request_id, training.token)
    yield "The evaluation has its turn", _granted(ask(_EVALUATE))


def _granted(answer: Answer) -> Granted:
    if not isinstance(answer, Granted):
        raise SlotbusError(f"the demo's {answer.request_id} was not granted: {answer.to_wire()}")
    return answer


def keep_busy(pool: DemoPool) -> NoReturn:
    """Jobs come at random, wait their turn, hold a lease for a while and go."""
    for tenant, gpus in _GPU_QUOTAS.items():
        pool.client.set_quota(tenant, limit={"gpu": gpus})
    numbers = itertools.count(100)
    while True:
        (job,) = random.choices(_JOBS, [job.frequency for job in _JOBS])
        terms = job.terms | Terms(
            request_id=f"{job.name}-{next(numbers)}",
            tenant=random.choice(list(_GPU_QUOTAS)),
            wait_s=_WAIT_S,
        )
        threading.Thread(target=_hold, args=(pool.client, terms), daemon=True).start()
        pool.supervisor.tend_for(random.expovariate(1 / _ARRIVAL_S))


def _hold(client: Client, terms: Terms) -> None:
    # Whoever tries the demo may revoke a lease, drain its machine or press Ctrl-C.
    with (
        contextlib.suppress(SlotbusError, concurrent.futures.CancelledError),
        client.lease(**terms),
    ):
        time.sleep(random.uniform(*_RUNTIME_S))
