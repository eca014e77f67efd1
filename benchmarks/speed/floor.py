"""The floor: request, synced ledger and answer, in plain aiokafka with no logic between them.

python -m benchmarks.speed.floor KAFKA PREFIX
"""

import logging
import sys

import msgpack
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

_SLOTS = [{"node": "node-0", "devices": [{"id": "node-0-gpu0", "index": 0, "share": 1}]}]
_ANSWER_TO = {"request": "granted", "release": "ended"}


def answer(raw: bytes, offset: int) -> dict[str, object]:
    message = msgpack.unpackb(raw)
    echoed = {name: message[name] for name in ("v", "request_id", "nonce")}
    kind = _ANSWER_TO[message["type"]]
    return echoed | {"type": kind, "seq": offset, "token": offset, "slots": _SLOTS}


async def relay(kafka: str, prefix: str) -> None:
    consumer = AIOKafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest")
    producer = AIOKafkaProducer(bootstrap_servers=kafka, acks="all", max_batch_size=900_000)
    async with consumer, producer:
        consumer.assign([requests := TopicPartition(f"{prefix}.requests", 0)])
        while True:
            polled = await consumer.getmany(timeout_ms=1000, max_records=2000)
            if answers := [answer(r.value, r.offset) for r in polled.get(requests, ())]:
                await producer.send_and_wait(
                    f"{prefix}.ledger", msgpack.packb(answers), partition=0
                )
                batch = producer.create_batch()
                for each in answers:
                    key = each["request_id"].encode()
                    batch.append(key=key, value=msgpack.packb(each), timestamp=None)
                await producer.send_batch(batch, f"{prefix}.matches", partition=0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    uvloop.run(relay(*sys.argv[1:]))
