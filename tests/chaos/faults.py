"""The faults. Each returns once what it broke has been started or let go again."""

import random
import time

from slotbus.local_kafka import start_together
from tests.chaos.rig import keep_up


def _kill(service):
    keep_up(service)
    service.kill()
    time.sleep(random.uniform(0, 3))
    keep_up(service.restart())


def _stop(target, shortest_s, longest_s):
    target.pause()
    time.sleep(random.uniform(shortest_s, longest_s))
    target.resume()


def kill_leader(rig, _):
    _kill(rig.leader())


def stop_leader(rig, _):
    _stop(rig.leader(), 1, 6)


def kill_table(rig, _):
    _kill(random.choice(rig.tables))


def stop_table(rig, _):
    _stop(random.choice(rig.tables), 2, 10)


def kill_reporter(_, reporter):
    _kill(reporter)


def stop_reporter(_, reporter):
    _stop(reporter, 1, 11)


def cut_off_reporter(rig, reporter):
    relay = rig.relays[reporter.node]
    relay.cut()
    time.sleep(random.uniform(2, 12))
    relay.mend()


def kill_ledger_broker(rig, _):
    broker = rig.ledger_broker()
    broker.kill()
    time.sleep(random.uniform(0, 3))
    broker.start()


def stop_ledger_broker(rig, _):
    _stop(rig.ledger_broker(), 2, 8)


def kill_all_brokers(rig, _):
    rig.ledger_broker()
    for broker in rig.brokers:
        broker.kill()
    start_together(rig.brokers)


def lanes(rig, *, short):
    """One round. The lanes run side by side, and each one's faults come in any order."""
    times = 1 if short else 2
    of_reporters = [kill_reporter, stop_reporter, cut_off_reporter]
    return [
        (None, [kill_ledger_broker, stop_ledger_broker, kill_all_brokers]),
        (None, [kill_leader, stop_leader] * times),
        (None, [kill_table, stop_table] * times),
        *((r, of_reporters + of_reporters[1:] * (times - 1)) for r in rig.reporters),
    ]
