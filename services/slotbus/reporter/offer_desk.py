"""The I/O around the offer book: payloads from Kafka, accounts and keys, and the launcher.

Trouble with any of them costs this machine its submitted jobs, and never its leases.
"""

import asyncio
import collections
import time
from collections.abc import Callable, Iterable

from slotbus.isolation import IsolationError
from slotbus.isolation.launcher import Launcher
from slotbus.messages import Attachments, Inventory, MessageError
from slotbus.messages.attachments import Payload
from slotbus.messages.inventory import ADDRESS_ATTRIBUTE
from slotbus.messages.limits import MAX_NAME_LENGTH
from slotbus.messages.nodes import ReadyArray
from slotbus.reporter.account_keys import AccountError, AccountKeys
from slotbus.reporter.offers import Check, Declined, OfferBook, Ready
from slotbus.reporter.payload_feed import PayloadFeed
from slotbus.reporter.sealed_jobs import OpenedJob, open_job, read_spec, why_not_as_submitted
from slotbus.reporter.slot_events import SlotKey
from slotbus.runtime.failures import Failures
from slotbus.runtime.logs import get_logger
from slotbus.runtime.rendezvous import rendezvous_port
from slotbus.runtime.tasks import task_group
from slotbus.sealing import BadSealError

_TEND_EVERY_S = 1.0
_KEEP_SHEPHERDS_S = 1.0
_TRY_LAUNCHER_EVERY_S = 10.0

log = get_logger()


class OfferDesk:
    def __init__(
        self,
        keys: AccountKeys,
        launcher: Launcher,
        feed: PayloadFeed,
        inventory: Callable[[], Inventory],
        failures: Failures,
        on_change: Callable[[], None],
    ) -> None:
        self.book = OfferBook()
        self.answers: collections.Counter[str] = collections.Counter()
        self._keys = keys
        self._launcher = launcher
        self._feed = feed
        self._inventory = inventory
        self._failures = failures
        self._on_change = on_change
        self._checks: set[asyncio.Task[None]] = set()
        self._launcher_problem: str | None = "the launcher of jobs is starting"
        self._try_launcher_at = 0.0
        self._starting_launcher = asyncio.Lock()

    @property
    def problem(self) -> str | None:
        """Why no submitted job can start here."""
        return self._keys.problem or self._launcher_problem or self._feed.problem

    @property
    def jobs_for(self) -> str | None:
        return None if self.problem else self._keys.jobs_for

    def ready_for(self) -> list[ReadyArray]:
        is_able = self._launcher.is_running and not self.problem
        return self.book.ready_for(time.monotonic()) if is_able else []

    async def open(self) -> None:
        """Before the first heartbeat, so that a restart does not withdraw the machine's offer."""
        await self._tend()
        if not (self._keys.problem or self._launcher_problem):
            await self._feed.open()

    async def run(self) -> None:
        async with task_group() as tasks:
            tasks.create_task(self._read_payloads())
            while True:
                await asyncio.sleep(_TEND_EVERY_S)
                with self._failures.contained("tending the launcher"):
                    await self._tend()

    def on_attachments(self, attachments: Attachments) -> dict[SlotKey, OpenedJob]:
        """For a current listing. Gives the jobs that may start now."""
        with self._failures.contained("reading offers"):
            started = self.book.take_started(attachments)
            self._begin(self.book.on_listed(attachments, time.monotonic()))
            return started
        return {}

    async def _read_payloads(self) -> None:
        # A machine with no job key needs no connection for them.
        while self._keys.problem or self._launcher_problem:  # noqa: ASYNC110
            await asyncio.sleep(_TEND_EVERY_S / 4)
        await self._feed.follow(self._on_payload)

    def _on_payload(self, payload: Payload) -> None:
        with self._failures.contained("reading offers", job=payload.job):
            self._begin(self.book.on_payload(payload, time.monotonic()))

    async def _tend(self) -> None:
        self.book.on_time_passed(time.monotonic())
        self._launcher.dismiss_idle(_KEEP_SHEPHERDS_S)
        await self._keep_launcher_running()

    async def _keep_launcher_running(self) -> None:
        async with self._starting_launcher:
            is_due = time.monotonic() >= self._try_launcher_at
            if is_due and not (self._keys.problem or self._launcher.is_running):
                await self._start_launcher()

    async def _start_launcher(self) -> None:
        problem = None
        try:
            await asyncio.to_thread(self._launcher.start)
        except IsolationError as error:
            problem = str(error)
            self._try_launcher_at = time.monotonic() + _TRY_LAUNCHER_EVERY_S
        if problem != self._launcher_problem:
            if problem:
                log.warning("starting no submitted jobs", cause=problem)
            self._launcher_problem = problem
            self._on_change()

    def _begin(self, checks: Iterable[Check]) -> None:
        for check in checks:
            task = asyncio.create_task(self._answer(check))
            self._checks.add(task)
            task.add_done_callback(self._checks.discard)

    async def _answer(self, check: Check) -> None:
        verdict: Ready | Declined
        try:
            verdict = await self._judge(check)
        except AccountError as error:
            verdict = Declined("refused", str(error))
        except (BadSealError, MessageError) as error:
            verdict = Declined("bad_seal", str(error))
        except Exception as error:
            self._failures.note("checking an offer", error, job=check.offer.job)
            verdict = Declined("refused", "the reporter failed; its log has the details")
        if isinstance(verdict, Declined):
            log.warning(verdict.state, lease=check.offer.request_id, cause=verdict.detail)
        self.answers[verdict.state if isinstance(verdict, Declined) else "ready"] += 1
        self.book.on_checked(check, verdict, time.monotonic())
        self._on_change()

    async def _judge(self, check: Check) -> Ready | Declined:
        # Saying `ready` with no launcher would use up a task's requeues within a second.
        await self._keep_launcher_running()
        offer = check.offer
        inventory = self._inventory()
        if problem := self.problem or inventory.refusal:
            return Declined("refused", problem)
        spec = read_spec(check.spec)
        if mismatch := why_not_as_submitted(
            offer, spec, [self._feed.node, *inventory.former_names]
        ):
            return Declined("refused", mismatch)
        account = await self._keys.account(spec.account, spec.uid)
        key = self._keys.key_for(spec.account, spec.uid, spec.generation, spec.key_id)
        job = open_job(offer, check.spec, check.sealed, key, account)
        if offer.count == 1 or offer.slot:
            return Ready(job)
        address = inventory.attributes.get(ADDRESS_ATTRIBUTE) or self._feed.node
        address = "127.0.0.1" if check.is_whole_gang else address[:MAX_NAME_LENGTH]
        return Ready(job, address, rendezvous_port())
