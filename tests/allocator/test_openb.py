"""The main job: a real cluster's nodes and requests, while every service is killed in turn."""

import csv
from collections import Counter, defaultdict
from decimal import Decimal

import pytest

from tests.support import data_path, wait_for

pytestmark = pytest.mark.slow

MIB = 1024 * 1024


def rows_of(name):
    with data_path("openb", name).open() as file:
        return list(csv.DictReader(file))


def profile_of(row):
    gpu = (
        int(row["gpu"]) if "gpu" in row else int(row["num_gpu"]) * Decimal(row["gpu_milli"]) / 1000
    )
    memory = int(row["memory_mib"]) * MIB
    return {"cpu": Decimal(row["cpu_milli"]) / 1000, "memory": memory, "gpu": gpu}


def request_of(request_id, profile):
    amounts = {name: str(amount) for name, amount in profile.items()}
    terms = {"profile": amounts, "ttl_s": 3600, "wait_s": 3600}
    return {"v": 1, "type": "request", "request_id": request_id} | terms


class Books:
    """What the answers alone say is in use."""

    def __init__(self, totals):
        self.totals = totals
        self.used = defaultdict(Counter)
        self.shares = defaultdict(Counter)

    def add(self, profile, grant):
        (slot,) = grant["slots"]
        self.used[slot["node"]].update(profile)
        assert sum(Decimal(device["share"]) for device in slot["devices"]) == profile["gpu"]
        for device in slot["devices"]:
            assert device["index"] < self.totals[slot["node"]]["gpu"]
            self.shares[slot["node"]][device["index"]] += Decimal(device["share"])

    def free(self, node):
        return {name: total - self.used[node][name] for name, total in self.totals[node].items()}

    def fits(self, profile, node):
        cards = [1 - self.shares[node][index] for index in range(self.totals[node]["gpu"])]
        gpu = profile["gpu"]
        has_cards = cards.count(1) >= gpu if gpu >= 1 else max(cards) >= gpu
        return has_cards and all(profile[name] <= left for name, left in self.free(node).items())


def table_of(pool):
    def amounts(profile):
        return {name: Decimal(profile.get(name, 0)) for name in ("cpu", "memory", "gpu")}

    rows = pool.json("nodes")
    return {row["node"]: (row["state"], amounts(row["free"])) for row in rows}


@pytest.mark.timeout(400)
def test_openb_is_granted_or_queued_exactly_while_each_service_is_killed(pool):
    totals = {row["sn"]: profile_of(row) for row in rows_of("openb_node_list_gpu_node.csv")}
    asked = {row["name"]: profile_of(row) for row in rows_of("openb_pod_list_default.csv")}
    assert (len(totals), len(asked)) == (1213, 8152)
    table, allocator = pool.start_core()
    fleet = pool.start("fleet", data_path("openb", "openb_node_list_gpu_node.csv"))
    idle = {node: ("alive", total) for node, total in totals.items()}
    wait_for(lambda: table_of(pool) == idle, "every node to be alive", 60, interval=1)

    requests = [request_of(*pair) for pair in asked.items()]
    for part, victim in enumerate([allocator, table, fleet, allocator]):
        sent = requests[part * 2038 : (part + 1) * 2038]
        pool.wire.send_many(sent)
        wait_for(lambda sent=sent: pool.wire.answers(sent[0]["request_id"]), "a first answer", 60)
        victim.kill()
        victim.restart()

    def settled_books():
        answers, books = pool.wire.latest_answers(), Books(totals)
        if answers.keys() != asked.keys():
            return None
        assert {answer["type"] for answer in answers.values()} <= {"granted", "queued"}
        for request_id, answer in answers.items():
            if answer["type"] == "granted":
                books.add(asked[request_id], answer)
        waiting = {tuple(asked[r].items()) for r, a in answers.items() if a["type"] == "queued"}
        if any(books.fits(dict(shape), node) for shape in waiting for node in totals):
            return None
        agrees = table_of(pool) == {node: ("alive", books.free(node)) for node in totals}
        return (books, answers) if agrees else None

    books, answers = wait_for(
        settled_books, "nothing queued to fit, and the table to agree", 120, interval=1
    )
    assert all(left >= 0 for node in totals for left in books.free(node).values())
    assert all(share <= 1 for cards in books.shares.values() for share in cards.values())
    grants = [answer for answer in pool.wire.records("matches") if answer["type"] == "granted"]
    assert all(grant == answers[grant["request_id"]] for grant in grants)
    granted = {r for r, answer in answers.items() if answer["type"] == "granted"}
    assert len({answers[request_id]["token"] for request_id in granted}) == len(granted)
    assert {lease["request_id"] for lease in pool.json("leases")} == granted
    assert {waiting["request_id"] for waiting in pool.json("queue")} == asked.keys() - granted
    print(f"{len(granted)} granted, {len(asked) - len(granted)} queued")
