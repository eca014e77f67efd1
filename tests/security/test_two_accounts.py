"""What one account can do to another's job, on a Kafka with ACLs and a reporter that is root.

Bob has a user's credential, his own key, and a login on the node. Alice's job runs throughout.
"""

import contextlib
import dataclasses
import secrets
import zlib

import msgpack
import psutil
import pytest

from slotbus.messages.credentials import hash_secret
from slotbus.messages.jobs import FINAL_STATES, JobSpec
from slotbus.messages.sealed_parts import Program
from slotbus.sealing import BadSealError
from tests.security.secured import RolePool, secured_kafka
from tests.support import new_id, wait_for
from tests.support.jobs import JobSite, sealed_job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

TOKEN = secrets.token_hex(16)
SCRIPT = f"""#!/bin/sh
# {TOKEN}
echo started >>starts
echo $$ >pid
exec sleep 600
"""


class Scene:
    def __init__(self, site, wire):
        self.site = site
        self.pool = site.pool
        self.wire = wire
        self.alice = site.account("alice")
        self.bob = site.account("bob")
        for user in (self.alice, self.bob):
            user.env |= self.pool.env_of("user")
        (self.alice.home / "job.sh").write_text(SCRIPT)
        submitted = self.alice.cli("submit", "--cpu", 1, "job.sh", env={"TOKEN": TOKEN})
        self.job = int(submitted.stdout)
        pid = self.alice.home / "pid"
        self.process = psutil.Process(int(wait_for(lambda: pid.exists() and pid.read_text(), "it")))
        # A viewer can read the ledger, so Bob has every byte of her job but for its secret.
        batches = wire.records("ledger")
        self.decisions = [d for batch in batches for d in batch["decisions"]]
        self.raw_spec = next(d["spec"] for d in self.decisions if d["op"] == "submit")
        self.spec = JobSpec.decode(self.raw_spec)
        self.sealed = [blob for blob in blobs_in(self.decisions) if blob != self.raw_spec]

    def submit(self, raw_spec, sealed, secret):
        submission = JobSpec.decode(raw_spec).id
        fields = {"request_id": submission, "spec": raw_spec, "sealed": sealed, "secret": secret}
        return self.wire.ask({"type": "submit"} | fields)

    def submit_with(self, key, name, **fields):
        """A job that makes a file of this name in Alice's home folder."""
        spec, raw, sealed = sealed_job(key, ["touch", name], self.alice.home, **fields)
        return self.submit(raw, sealed, key.secret_for(spec.id))

    def status(self, job):
        return self.wire.ask({"type": "inspect", "request_id": new_id(), "job": job})

    def ending(self, job):
        def ended():
            return (status := self.status(job))["state"] in FINAL_STATES and status

        status = wait_for(ended, f"job {job} to end", interval=0.2)
        return status["state"], status["cause"]


@pytest.fixture(scope="module")
def scene():
    with secured_kafka() as kafka, RolePool(kafka) as pool, JobSite(pool) as site:
        pool.start_roles(log_level="debug")
        with pool.wire_of("user") as wire:
            made = Scene(site, wire)
            yield made
        assert made.process.is_running()
        assert (made.alice.home / "starts").read_text() == "started\n"


def blobs_in(value):
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from blobs_in(item)


def readings_of(record):
    """The record, and whatever in it is only compressed."""
    yield record.value or b""
    for blob in blobs_in(msgpack.unpackb(record.value)) if record.value else ():
        with contextlib.suppress(zlib.error):
            yield zlib.decompress(blob)


def test_her_job_runs_as_her_and_has_the_environment_that_he_looks_for(scene):
    assert set(scene.process.uids()) == {scene.alice.uid}
    assert scene.process.environ()["TOKEN"] == TOKEN
    _, program = scene.sealed
    opened = scene.alice.key().unseal(scene.raw_spec, 1, program, Program)
    assert opened.env[b"TOKEN"] == TOKEN.encode()


def test_no_topic_shows_it_even_to_kafkas_administrator_and_his_key_opens_nothing(scene):
    everything = scene.pool.wire
    records = {topic: everything.raw_records(topic) for topic in everything.topics()}
    assert all(records[topic] for topic in ("requests", "ledger", "payloads", "heartbeats"))
    hidden = (TOKEN.encode(), scene.alice.key().material)
    for record in (record for found in records.values() for record in found):
        assert not any(text in reading for text in hidden for reading in readings_of(record))
    with pytest.raises(BadSealError):
        scene.bob.key().unseal(scene.raw_spec, 1, scene.sealed[1], Program)


def test_no_file_or_process_on_the_node_shows_him_it_or_the_job_key(scene):
    reporter = psutil.Process(scene.pool.reporter.pid)
    family = {reporter, *reporter.children(recursive=True), scene.process, scene.process.parent()}
    entries = [f"/proc/{p.pid}/{name}" for p in family for name in ("environ", "cmdline", "fd/200")]
    files = [path for path in scene.pool.dir.rglob("*") if path.is_file()]
    job_key = scene.site.key_file.path.read_text().split(":")[-1].strip()

    def seen_by(user):
        command = user.command("cat", *entries, *files)
        return user.run(command, check=False, errors="replace").stdout

    assert TOKEN in seen_by(scene.alice)
    his_view = seen_by(scene.bob)
    assert "sleep" in his_view
    assert TOKEN not in his_view
    assert job_key not in his_view + seen_by(scene.alice)
    kept = [path for path in scene.pool.reporter.state_dir.iterdir() if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in kept)


def test_he_cannot_forge_a_job_of_hers(scene):
    alice = scene.alice
    his = scene.bob.key()
    for name, uid in ((alice.name, alice.uid), (his.account, alice.uid), ("root", 0)):
        answer = scene.submit_with(dataclasses.replace(his, account=name, uid=uid), "forged")
        state, cause = scene.ending(answer["id"])
        assert (state, cause in ("bad_seal", "could_not_start")) == ("failed", True)
    assert not (alice.home / "forged").exists()
    genuine = scene.submit_with(alice.key(), "genuine")
    assert scene.ending(genuine["id"])[0] == "succeeded"
    assert (alice.home / "genuine").stat().st_uid == alice.uid


def test_he_cannot_replay_it_as_it_is_or_under_an_id_of_his_own(scene):
    his_secret = scene.bob.key().secret_for(scene.spec.id)
    assert scene.submit(scene.raw_spec, scene.sealed, his_secret)["reason"] == "wrong_secret"
    again = new_id("job")
    changes = {"id": again, "secret_hash": hash_secret(again, his_secret).hex()}
    copy = scene.submit(scene.spec.model_copy(update=changes).encode(), scene.sealed, his_secret)
    assert scene.ending(copy["id"]) == ("failed", "bad_seal")


def test_even_her_own_message_sent_again_by_one_who_saw_it_starts_nothing(scene):
    sent = scene.pool.wire.records("requests")
    message = next(each for each in sent if each.get("spec") == scene.raw_spec)
    assert scene.wire.ask(message | {"nonce": new_id()})["id"] == scene.job


def test_he_cannot_alter_its_terms_or_its_command(scene):
    key = scene.alice.key()
    his_secret = scene.bob.key().secret_for(scene.spec.id)
    changes = {"retries": 5, "secret_hash": hash_secret(scene.spec.id, his_secret).hex()}
    altered = scene.submit(scene.spec.model_copy(update=changes).encode(), scene.sealed, his_secret)
    assert altered["reason"] == "conflict"
    # As if he could change her messages on their way, secrets and all.
    spec, raw, sealed = sealed_job(key, ["touch", "altered"], scene.alice.home)
    bigger = spec.model_copy(update={"terms": {"profile": {"gpu": 2}}}).encode()
    answer = scene.submit(bigger, sealed, key.secret_for(spec.id))
    assert scene.ending(answer["id"]) == ("failed", "bad_seal")
    spec, raw, sealed = sealed_job(key, ["true"], scene.alice.home)
    answer = scene.submit(raw, [sealed[0], scene.sealed[1]], key.secret_for(spec.id))
    assert scene.ending(answer["id"]) == ("failed", "bad_seal")
    assert not (scene.alice.home / "altered").exists()


def test_he_cannot_cancel_it_end_its_lease_or_enter_its_slot(scene):
    lease = f"@{scene.job}.1"
    token = int(scene.process.environ()["SLOTBUS_LEASE_TOKEN"])
    secret = scene.bob.key().secret_for(scene.spec.id)
    cancel = {"type": "cancel", "request_id": new_id(), "job": scene.job, "secret": secret}
    assert scene.wire.ask(cancel)["reason"] == "wrong_secret"
    assert scene.wire.release({"request_id": lease, "token": token})["type"] == "error"
    for verb in (("cancel", scene.job), ("revoke", lease), ("exec", lease, "--", "true")):
        assert scene.bob.cli(*verb, check=False).returncode == 1
    assert scene.status(scene.job)["state"] == "running"


def test_a_withdrawn_key_starts_nothing_whatever_generation_it_claims(scene):
    pool = scene.pool
    old = scene.alice.key()
    pool.wire.command("cordon", node="n1")
    waiting = scene.submit_with(old, "withdrawn")
    pool.cli("job-key", "withdraw", old.account, env=pool.env_of("operator"))
    pool.wire.command("uncordon", node="n1")
    assert scene.ending(waiting["id"]) == ("cancelled", "key_withdrawn")
    assert scene.submit_with(old, "withdrawn")["reason"] == "stale_key"
    claimed = scene.submit_with(dataclasses.replace(old, generation=1), "withdrawn")
    assert scene.ending(claimed["id"]) == ("failed", "bad_seal")
    assert not (scene.alice.home / "withdrawn").exists()
    again = scene.alice.cli("submit", "--cpu", 1, "--", "true").stdout
    assert scene.ending(int(again))[0] == "succeeded"
