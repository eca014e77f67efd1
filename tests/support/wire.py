"""A pool as a program in any language sees it: plain aiokafka and msgpack, nothing of ours."""

import asyncio
import collections
import contextlib
import threading
import time
import uuid

import msgpack
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from tests.support.waiting import TIMEOUT_S, wait_for


def new_id(stem="t"):
    return f"{stem}-{uuid.uuid4().hex[:10]}"


class Wire:
    """Blocking calls, safe from any thread and from async tests, over a loop of its own."""

    def __init__(self, prefix, **client_options):
        self.prefix = prefix
        self._options = client_options
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._connecting = asyncio.Lock()
        self._producer = self._probe = self._matches = self._following = None
        self.clock_skew_s = 0  # how wrong the time on its records is
        self._read_to = {}
        self._answers = collections.defaultdict(list)

    def send(self, message, topic="requests", *, key=None, partition=None):
        """Send a map exactly as given, or raw bytes, and wait until Kafka has it."""
        return self.send_many([message], topic, key=key, partition=partition)[0]

    def send_many(self, messages, topic="requests", *, key=None, partition=None):
        values = [msgpack.packb(m) if isinstance(m, dict) else m for m in messages]
        key = key.encode() if isinstance(key, str) else key
        return self._call(self._send(f"{self.prefix}.{topic}", values, key, partition))

    def ask(self, message, topic="requests", timeout=TIMEOUT_S):
        """Send a map, with `v` and a nonce unless it has them, and give the answer to it."""
        message = {"v": 1, "nonce": new_id("n")} | message
        self._call(self._follow_matches())
        self.send(message, topic)
        return self._wait(message["request_id"], timeout, nonce=message["nonce"])

    def request(self, profile, request_id=None, **fields):
        request = {"type": "request", "request_id": request_id or new_id(), "profile": profile}
        return self.ask(request | fields)

    def release(self, grant, **fields):
        lease = {"request_id": grant["request_id"], "token": grant.get("token")}
        return self.ask({"type": "release"} | lease | fields)

    def command(self, type, **fields):
        return self.ask({"type": type, "request_id": new_id("command")} | fields, "commands")

    def answers(self, request_id):
        """Every answer for the request that Kafka holds now, repeats included."""
        self._catch_up()
        return list(self._answers.get(request_id, ()))

    def latest_answers(self):
        """By request id, the answer with the highest `seq`, notices and renewals aside."""
        self._catch_up()
        states = ("granted", "queued", "rejected", "ended")
        return {
            request_id: max(found, key=lambda answer: answer["seq"])
            for request_id, answers in self._answers.copy().items()
            if (found := [answer for answer in answers if answer.get("type") in states])
        }

    def wait_answer(self, request_id, type, timeout=TIMEOUT_S, **fields):
        """The newest answer of that type, and with those fields, once there is one."""
        self._call(self._follow_matches())
        return self._wait(request_id, timeout, type=type, **fields)

    def records(self, topic):
        """The maps that the topic holds now, partition by partition, without tombstones."""
        return [msgpack.unpackb(r.value) for r in self.raw_records(topic) if r.value is not None]

    def raw_records(self, topic):
        """The same as aiokafka's records, with `key`, `value`, `partition` and `offset`."""
        return self._call(self._read_all(topic))

    def topics(self):
        """Partition counts of the pool's topics, by their names after the prefix."""
        return self._call(self._topics())

    def delete_topics(self, *names):
        self._call(self._delete_topics(names), timeout=20)

    def close(self):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine, timeout=TIMEOUT_S):
        bounded = asyncio.wait_for(coroutine, timeout)
        return asyncio.run_coroutine_threadsafe(bounded, self._loop).result()

    def _wait(self, request_id, timeout, **fields):
        def newest():
            answers = self._answers.get(request_id, [])[::-1]
            return next((a for a in answers if fields.items() <= a.items()), None)

        try:
            return wait_for(newest, f"an answer to {request_id} with {fields}", timeout, 0.005)
        except AssertionError as error:
            raise AssertionError(f"{error}; got {self._answers.get(request_id)}") from None

    def _catch_up(self):
        self._call(self._follow_matches())
        ends = self._call(self._probe.end_offsets(list(self._read_to)))
        wait_for(
            lambda: all(self._read_to[partition] >= end for partition, end in ends.items()),
            "matches to be read to its end",
            interval=0.005,
        )

    async def _send(self, topic, values, key, partition):
        async with self._connecting:
            self._producer = self._producer or await _started(
                AIOKafkaProducer(**self._options, acks="all", max_request_size=16 * 1024 * 1024)
            )
        now_ms = int((time.time() + self.clock_skew_s) * 1000)
        pending = [await self._producer.send(topic, v, key, partition, now_ms) for v in values]
        return await asyncio.gather(*pending)

    @contextlib.asynccontextmanager
    async def _admin(self):
        admin = AIOKafkaAdminClient(**self._options)
        try:
            await admin.start()
            yield admin
        finally:
            await admin.close()

    async def _topics(self):
        async with self._admin() as admin:
            described = await admin.describe_topics()
        return {
            topic["topic"].removeprefix(f"{self.prefix}."): len(topic["partitions"])
            for topic in described
            if topic["topic"].startswith(f"{self.prefix}.")
        }

    async def _delete_topics(self, names):
        async with self._admin() as admin:
            await admin.delete_topics([f"{self.prefix}.{name}" for name in names])

    async def _consumer_of(self, topic):
        while True:
            with contextlib.suppress(KafkaError):  # the admin client may pick a dead broker
                if count := (await self._topics()).get(topic):
                    break
            await asyncio.sleep(0.1)
        consumer = AIOKafkaConsumer(**self._options, auto_offset_reset="earliest")
        consumer.assign([TopicPartition(f"{self.prefix}.{topic}", n) for n in range(count)])
        return await _started(consumer)

    async def _read_all(self, topic):
        consumer = await self._consumer_of(topic)
        records = []
        try:
            ends = await self._probe_ends(consumer.assignment())
            for partition, end in sorted(ends.items()):
                while await consumer.position(partition) < end:
                    polled = await consumer.getmany(partition, timeout_ms=100)
                    records += polled.get(partition, [])
        finally:
            await _stop(consumer)
        return records

    async def _probe_ends(self, partitions):
        """On a connection of its own, which no long poll holds up."""
        self._probe = self._probe or await _started(AIOKafkaConsumer(**self._options))
        return await self._probe.end_offsets(list(partitions))

    async def _follow_matches(self):
        async with self._connecting:
            if self._following is None:
                self._matches = await self._consumer_of("matches")
                self._read_to = dict.fromkeys(await self._probe_ends(self._matches.assignment()), 0)
                self._following = asyncio.create_task(self._collect_answers())

    async def _collect_answers(self):
        while True:
            with contextlib.suppress(KafkaError):  # some tests take Kafka away
                for partition, records in (await self._matches.getmany(timeout_ms=1000)).items():
                    for record in records:
                        with contextlib.suppress(ValueError, TypeError, KeyError):  # or send junk
                            answer = msgpack.unpackb(record.value)
                            self._answers[answer["request_id"]].append(answer)
                        self._read_to[partition] = record.offset + 1
            await asyncio.sleep(0)

    async def _close(self):
        if self._following:
            self._following.cancel()
        await asyncio.gather(
            *map(_stop, filter(None, [self._producer, self._probe, self._matches]))
        )
        for task in asyncio.all_tasks():
            if "aiokafka" in task.get_coro().cr_code.co_filename:
                task.cancel()


async def _started(client):
    try:
        await client.start()
    except BaseException:
        await _stop(client)
        raise
    return client


async def _stop(client):
    """`stop()` can wait for ever on a broker that is gone, or raise another task's cancellation."""
    stopping = asyncio.ensure_future(client.stop())
    await asyncio.wait([stopping], timeout=2)
    stopping.cancel()
