"""What a broker that is away, or only just back, must not make a service believe."""

import asyncio
import gc

import pytest

from slotbus.bus import Bus, BusError
from slotbus.ledger import store
from tests.support import Pool
from tests.support.brokers import own_broker


async def test_an_end_offset_that_is_briefly_behind_is_not_lost_data(pool):
    pool.create_topics()
    async with Bus(pool.settings) as bus:
        assert await store.end_of(bus, store.LEDGER, 0) == 0
        asking = asyncio.create_task(store.end_of(bus, store.LEDGER, 1))
        await asyncio.sleep(0)
        assert await store.end_of(bus, store.LEDGER, 0) == 0  # it waits for the first to be asked
        await bus.writer().send("ledger", b"late")
        assert await asking == 1


@pytest.mark.slow
async def test_with_kafka_gone_no_poll_succeeds_and_no_write_logs_a_traceback(caplog):
    with own_broker() as broker, Pool(broker.address) as pool:
        pool.create_topics()
        async with Bus(pool.settings) as bus:
            reader, writer = bus.reader({store.LEDGER: 0}), bus.writer()
            await writer.send("ledger", b"first")
            await reader.poll(0.1)
            broker.pause()
            sending = asyncio.create_task(writer.send("ledger", b"second", deadline_s=2))
            await asyncio.wait([sending], timeout=0.5)
            broker.kill()
            with pytest.raises(BusError):
                await sending
            del sending
            with pytest.raises(BusError):
                while True:
                    await reader.poll(0.1)
            with pytest.raises(BusError):
                await reader.poll(0.1)
    gc.collect()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


@pytest.mark.slow
async def test_a_writer_closed_just_before_a_retry_ends_that_send_quietly(caplog):
    with own_broker() as broker, Pool(broker.address) as pool:
        pool.create_topics()
        async with Bus(pool.settings) as bus:
            await (writer := bus.writer()).send("ledger", b"first")
            broker.pause()
            sending = asyncio.create_task(writer.send("ledger", b"second"))
            await asyncio.wait([sending], timeout=0.5)
            (in_flight,) = (t for t in asyncio.all_tasks() if "_send_produce_req" in repr(t))
            caplog.clear()
            broker.kill()
            while "Got error produce response" not in caplog.text:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            await writer.close()
            with pytest.raises(BusError):
                await sending
            await asyncio.wait([in_flight], timeout=30)
            assert in_flight.cancelled(), in_flight
