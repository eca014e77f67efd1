"""The faults. Each returns once what it broke has been started or let go again."""

import contextlib
import random
import time

from aiokafka.errors import KafkaError

from slotbus.local_kafka import start_together
from tests.chaos.cluster import PATIENCE_S, keep_up
from tests.support import wait_for


def _kill(service):
    keep_up(service)
    service.kill()
    time.sleep(random.uniform(0, 3))
    keep_up(service.restart())


def _stop(target, shortest_s, longest_s):
    target.pause()
    time.sleep(random.uniform(shortest_s, longest_s))
    target.resume()


def kill_leader(cluster, _):
    _kill(cluster.leader())


def stop_leader(cluster, _):
    _stop(cluster.leader(), 1, 6)


def kill_table(cluster, _):
    _kill(random.choice(cluster.tables))


def stop_table(cluster, _):
    _stop(random.choice(cluster.tables), 2, 10)


def kill_reporter(_, reporter):
    _kill(reporter)


def stop_reporter(_, reporter):
    _stop(reporter, 1, 11)


def rename_reporter(cluster, reporter):
    """To a new name and back. Each time it must take grants again, with no job harmed."""
    for name in (f"{reporter.node}-renamed", reporter.node):
        keep_up(reporter)
        reporter.command[reporter.command.index("--node") + 1] = name
        random.choice((reporter.kill, reporter.terminate))()
        keep_up(reporter.restart())
        _await_grantable(cluster.pool, name)


def _await_grantable(pool, node):
    def is_grantable():
        with contextlib.suppress(KafkaError, TimeoutError, AssertionError):  # other lanes' faults
            pool.wait_grantable(node)
            return True
        return False

    wait_for(is_grantable, f"{node} to take grants", PATIENCE_S, 1)


def cut_off_reporter(cluster, reporter):
    proxy = cluster.proxies[reporter.node]
    proxy.cut()
    time.sleep(random.uniform(2, 12))
    proxy.mend()


def kill_ledger_broker(cluster, _):
    broker = cluster.ledger_broker()
    broker.kill()
    time.sleep(random.uniform(0, 3))
    broker.start()


def stop_ledger_broker(cluster, _):
    _stop(cluster.ledger_broker(), 2, 8)


def kill_all_brokers(cluster, _):
    cluster.ledger_broker()
    for broker in cluster.brokers:
        broker.kill()
    start_together(cluster.brokers)


def lanes(cluster, *, short):
    """One round. The lanes run side by side, and each one's faults come in any order."""
    times = 1 if short else 2
    of_reporters = [kill_reporter, *[stop_reporter, cut_off_reporter] * times]
    first, second = cluster.reporters
    return [
        (None, [kill_ledger_broker, stop_ledger_broker, kill_all_brokers]),
        (None, [kill_leader, stop_leader] * times),
        (None, [kill_table, stop_table] * times),
        (first, of_reporters),
        (second, [*of_reporters, rename_reporter]),
    ]
