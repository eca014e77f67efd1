"""Each fault is planted in the topics of a real pool, and must be the one new finding."""

import json
import time

import pytest

from slotbus.audit.reading import audit_pool
from tests.audit.histories import Forger, run_a_job, wait_until_announced
from tests.support import new_id


class Scene(Forger):
    def __init__(self, pool, node):
        super().__init__(pool)
        self.pool, self.node = pool, node
        self.first_report = self.report = audit_pool(pool.settings)

    def new_findings(self):
        before, self.report = self.report, audit_pool(self.pool.settings)
        return set(self.report.broken - before.broken)

    def send_request(self, type, request_id, **fields):
        message = {"v": 1, "type": type, "request_id": request_id} | fields
        return {"requests": self.wire.send(message).offset + 1}


@pytest.fixture(scope="module")
def scene(module_pool):
    pool, wire = module_pool, module_pool.wire
    table, allocator = pool.start_core()
    node = pool.add_node("n1", gpu=8, card_memory=16 << 30)
    expiring = wire.request({"gpu": 1}, ttl_s=0.5)
    wire.release(wire.request({"gpu": 2}, secret="s"), secret="s")
    wire.command("revoke", target=wire.request({"gpu": "0.5"})["request_id"])
    wire.ask({"type": "release", "request_id": wire.request({"gpu": 9})["request_id"]})
    wire.ask({"type": "request", "request_id": "misspelt", "profil": {}})
    wire.send({"v": 1, "type": "renew", "request_id": "no-nonce", "token": 1})
    run_a_job(pool, node)
    wire.wait_answer(expiring["request_id"], "ended")
    wait_until_announced(pool)
    node.stop()
    allocator.kill()
    table.kill()
    return Scene(pool, node)


def test_an_honest_history_passes_with_nothing_left_unchecked(scene):
    report = scene.first_report
    assert (report.violations, dict(report.unchecked)) == ([], {})
    counts = {name: report.checked[name] for name in ("grants", "endings", "expiries", "frees")}
    assert counts == {"grants": 4, "endings": 4, "expiries": 1, "frees": 1}
    assert report.checked["exits_and_frees"] == 2


def double_grant(s):
    s.write(s.grant({"gpu": 1}, [(0, {})]), s.grant({"gpu": 1}, [(0, {})]))


def shares_beyond_a_card(s):
    s.write(*(s.grant({"gpu": "0.6"}, [(1, {"share": "0.6"})]) for _ in range(2)))


def memory_beyond_a_card(s):
    s.write(*(s.grant({}, [(2, {"share": "0.1", "memory": 9 << 30})]) for _ in range(2)))


def cores_beyond_a_node(s):
    s.write(s.grant({"cpu": 16}), s.grant({"cpu": "0.001"}))


def invented_capacity(s):
    s.write(s.decision("capacity", node="n1", total={"cpu": 16, "gpu": 16}))


def lost_grant(s):
    s.wire.send(s.answer(s.grant()), "matches")


def grant_announced_from_a_void_batch(s):
    s.write(grant := s.grant(), stands=False)
    s.wire.send(s.answer(grant), "matches")


def answer_with_another_card(s):
    s.write(grant := s.grant({}, [(3, {})]))
    s.wire.send(s.answer(grant | {"slots": s.grant({}, [(4, {})])["slots"]}), "matches")


def second_lease_for_an_id(s):
    s.write(first := s.grant(terms={"max_runtime_s": 0.001}), s.end(first, "max_runtime"))
    s.write(s.grant(id=first["id"]))


def another_body_accepted(s):
    s.write(grant := s.grant())
    for cpu in (1, 2):
        s.send_request("request", grant["id"], profile={"cpu": cpu}, nonce=cpu)
        s.wire.send(s.answer(grant, nonce=cpu), "matches")


def batch_missing_from_the_ledger(s):
    s.write(stands=False, number=s.header["number"] + 2)


def unanswered_message(s):
    read = s.header["offsets"] | s.send_request("renew", new_id(), token=1, nonce="n")
    s.write(offsets=read, announced_offsets=read)


def unanswered_message_with_no_nonce(s):
    read = s.header["offsets"] | s.send_request("renew", "no-nonce", token=1)
    s.write(offsets=read, announced_offsets=read)


def falling_token(s):
    s.write(s.grant(seq=2))


def release_with_a_stale_token(s):
    s.write(grant := s.grant())
    s.send_request("release", grant["id"], token=grant["seq"] - 1)
    s.write(s.end(grant, "released"))


def release_without_the_secret(s):
    s.write(grant := s.grant(secret=b"0" * 16))
    s.send_request("release", grant["id"], token=grant["seq"], secret="a guess")
    s.write(s.end(grant, "released"))


def renewal_with_a_stale_token(s):
    s.write(grant := s.grant())
    s.send_request("renew", grant["id"], token=1, nonce=1)
    s.wire.send(s.answer(grant, type="renewed", nonce=1), "matches")


def _ended_job(s):
    grant = s.grant(terms={"max_runtime_s": 0.001})
    s.write(grant, s.attach(grant), s.end(grant, "max_runtime"))
    return grant, {"request_id": grant["id"], "token": grant["seq"], "slot": 0, "state": "running"}


def free_before_the_node_heard_of_the_ending(s):
    s.write(s.free(_ended_job(s)[0], applied=s.seq - 1))


def free_while_the_job_runs(s):
    grant, report = _ended_job(s)
    s.node.update(applied=s.seq, slots=[report])
    s.write(s.free(grant, applied=s.seq))


def free_with_no_heartbeat_or_order(s):
    s.write(s.free(_ended_job(s)[0], applied=None))


def process_that_was_never_attached(s):
    s.write(grant := s.grant())
    report = {"request_id": grant["id"], "token": grant["seq"], "slot": 0, "state": "running"}
    s.node.update(slots=[report])


def expiry_of_a_running_job(s):
    grant = s.grant(terms={"ttl_s": 0.001})
    s.write(grant, s.attach(grant), s.end(grant, "expired"))


def exit_that_no_node_reported(s):
    s.write(grant := s.grant(), s.attach(grant), s.end(grant, "exited"))


def job_left_out_of_attachments(s):
    s.write(grant := s.grant(), s.attach(grant))
    s.wire.send({"v": 1, "type": "attachments", "node": "n1", "version": s.seq}, "attachments")


def revocation_that_nobody_ordered(s):
    s.write(grant := s.grant(), s.end(grant, "revoked"))


def preemption_with_no_grace(s):
    grant = s.grant(terms={"preemptible": True})
    notice = {"reason": "preempted", "detail": "", "end_at": time.time() + 300, "for_id": None}
    s.write(grant, s.decision("warn", id=grant["id"], **notice), s.end(grant, "preempted"))


def early_expiry(s):
    s.write(grant := s.grant(terms={"ttl_s": 600.0}), s.end(grant, "expired"))


def expiry_despite_a_renewal(s):
    s.write(grant := s.grant(terms={"ttl_s": 600.0}, at=time.time() - 601))
    s.write(offsets=s.header["offsets"] | s.send_request("renew", grant["id"], token=grant["seq"]))
    s.write(s.end(grant, "expired"))


def expiry_right_after_a_takeover(s):
    s.write(grant := s.grant(terms={"ttl_s": 600.0}, at=time.time() - 601))
    s.write(leader="the standby")
    s.write(s.end(grant, "expired"))


def grant_that_nobody_is_told_of(s):
    s.write(s.grant())
    s.write(announced=s.header["number"])


FAULTS = {
    (1, "over_capacity"): [
        double_grant,
        shares_beyond_a_card,
        memory_beyond_a_card,
        cores_beyond_a_node,
    ],
    (1, "false_capacity"): [invented_capacity],
    (2, "lost_grant"): [lost_grant, grant_announced_from_a_void_batch],
    (2, "changed_grant"): [answer_with_another_card],
    (2, "id_reused"): [second_lease_for_an_id],
    (2, "conflict_accepted"): [another_body_accepted],
    (2, "ledger_gap"): [batch_missing_from_the_ledger],
    (3, "unanswered"): [unanswered_message, unanswered_message_with_no_nonce],
    (4, "falling_token"): [falling_token],
    (4, "no_cause"): [release_with_a_stale_token, release_without_the_secret],
    (4, "stale_token"): [renewal_with_a_stale_token],
    (5, "early_free"): [free_before_the_node_heard_of_the_ending, free_while_the_job_runs],
    (5, "no_cause"): [free_with_no_heartbeat_or_order],
    (5, "unattached_process"): [process_that_was_never_attached],
    (6, "attached_expired"): [expiry_of_a_running_job],
    (6, "no_cause"): [exit_that_no_node_reported, revocation_that_nobody_ordered],
    (6, "wrong_attachments"): [job_left_out_of_attachments],
    (6, "early_end"): [preemption_with_no_grace],
    (7, "early_expiry"): [early_expiry, expiry_despite_a_renewal, expiry_right_after_a_takeover],
    # Last, since it also calls every grant that was forged before it announced.
    (3, "unannounced"): [grant_that_nobody_is_told_of],
}


def test_a_void_batch_and_junk_in_any_topic_break_nothing(scene):
    scene.write(*(scene.grant({"gpu": 1}, [(7, {})]) for _ in range(2)), stands=False)
    for topic in ("ledger", "matches", "requests", "commands", "heartbeats", "attachments"):
        scene.wire.send_many([b"\xc1", {"v": 1, "type": [], "request_id": [], "node": {}}], topic)
    assert scene.new_findings() == set()


def test_a_grant_that_only_a_client_saw_is_a_violation(scene, tmp_path):
    honest = [scene.wire.wait_answer("misspelt", "error"), scene.wire.wait_answer("job", "ended")]
    files = [tmp_path / "honest.jsonl", tmp_path / "wronged.jsonl"]
    files[0].write_text("\r\n\r\n".join(map(json.dumps, honest)), encoding="utf-16")
    files[1].write_text("\n" + json.dumps(scene.answer(scene.grant(id="\x1b[2Jjob"))))
    done = scene.pool.cli("audit", "--observed", *files, check=False)
    (line,) = [line for line in done.stdout.splitlines() if str(tmp_path) in line]
    assert done.returncode == 1
    assert line.startswith(f"Violation of 2 (lost_grant): {files[1]} line 2 says granted to \\x1b")


@pytest.mark.parametrize(
    ("plant", "finding"),
    [pytest.param(f, finding, id=f.__name__) for finding, some in FAULTS.items() for f in some],
)
def test_the_audit_notices(scene, plant, finding):
    plant(scene)
    assert scene.new_findings() == {finding}
