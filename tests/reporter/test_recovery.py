"""Who a reporter takes itself for, and which jobs for its own, however it was started."""

import hashlib
import json
import shutil
import socket
from pathlib import Path

import pytest

from slotbus.isolation import processes
from slotbus.reporter import recovery
from tests.reporter.host import CARDS

OTHER_CARDS = ("GPU-cc", "GPU-dd")
POSITIONS = ("gpu-0", "gpu-1")
LOGICAL = ("logical-0", "logical-1")
FIRST_RELEASE_FIELDS = ("format", "reporter", "node", "prefix", "boot_id", "applied", "slots")


def rename_host(monkeypatch, name):
    monkeypatch.setattr(socket, "gethostname", lambda: name)


def reboot(monkeypatch, *jobs):
    for job in jobs:
        job.exit()
    monkeypatch.setattr(processes, "boot_id", lambda: "another boot")


def as_first_release_wrote_it(reporter):
    file = reporter.folder.path / "state.json"
    state = json.loads(file.read_text())
    file.write_text(json.dumps({name: state[name] for name in FIRST_RELEASE_FIELDS}))


@pytest.mark.parametrize("release", ["this", "first"])
@pytest.mark.parametrize("is_rebooted", [False, True], ids=["running", "rebooted"])
@pytest.mark.parametrize("named_by", ["option", "host"])
@pytest.mark.parametrize("folder", ["default", "given"])
def test_a_new_name_keeps_the_id_and_the_jobs(
    host, monkeypatch, folder, named_by, is_rebooted, release
):
    path = host.folder / "state" if folder == "given" else None
    rename_host(monkeypatch, "old" if named_by == "host" else "box")
    old = host.start("old", path)
    job = old.run("GPU-aa")
    old.stop()
    if release == "first":
        as_first_release_wrote_it(old)
    if is_rebooted:
        reboot(monkeypatch, job)
    rename_host(monkeypatch, "new" if named_by == "host" else "box")

    new = host.start("new", path)
    assert (new.id, new.state.former_names) == (old.id, ["old"])
    assert new.states() == {job.token: "rebooted" if is_rebooted else "running"}
    new.stop()
    again = host.start("old", path)
    assert (again.id, again.state.former_names) == (old.id, ["new"])


@pytest.mark.parametrize("cards", [POSITIONS, LOGICAL, ()], ids=["positions", "logical", "none"])
@pytest.mark.parametrize("named_by", ["option", "host"])
def test_a_new_name_needs_no_hardware_ids(host, monkeypatch, named_by, cards):
    rename_host(monkeypatch, "old" if named_by == "host" else "box")
    old = host.start("old", cards=cards)
    job = old.run(*cards[:1])
    old.stop()
    rename_host(monkeypatch, "new" if named_by == "host" else "box")
    new = host.start("new", cards=cards)
    assert (new.id, new.states()) == (old.id, {job.token: "running"})


def test_a_listing_for_the_new_name_spares_a_job_until_it_has_been_moved_there(host):
    old = host.start("old")
    job = old.run("GPU-aa")
    old.stop()
    new = host.start("new")
    new.list()
    assert new.supervisor.book.slots[job.token, 0].phase == "running"
    assert new.quarantined() == ["GPU-aa"]
    new.list(job)
    assert new.quarantined() == []
    new.list()
    new.poll_until(job, None)
    assert not job.is_alive


def test_the_former_folder_leads_to_the_socket_only_while_jobs_run(host):
    old = host.start("old")
    job = old.run("GPU-aa")
    old.stop()
    new = host.start("new")
    assert (old.folder.path / "reporter.sock").readlink() == new.folder.path / "forwarded.sock"
    job.exit()
    new.poll_until(job, "exited")
    assert not old.folder.path.exists()


SPLITS = {
    "hardware ids": (CARDS, OTHER_CARDS, 8),
    "positions": (POSITIONS[:1], POSITIONS[1:], 8),
    "another offer": (LOGICAL, LOGICAL, 4),
}


@pytest.mark.parametrize(("first_cards", "second_cards", "cpu"), SPLITS.values(), ids=SPLITS)
def test_a_second_reporter_does_not_take_over_a_stopped_one(host, first_cards, second_cards, cpu):
    first = host.start("a", cards=first_cards)
    job = first.run(first_cards[0])
    first.stop()
    second = host.start("b", cards=second_cards, cpu=cpu)
    assert second.id != first.id
    assert (second.state.former_names, second.states()) == ([], {})
    assert host.start("a", cards=first_cards).states() == {job.token: "running"}


@pytest.mark.parametrize("folders", ["default", "given"])
def test_alike_reporters_on_one_host_stay_distinct(host, folders):
    def start(node):
        return host.start(node, host.folder / node if folders == "given" else None, LOGICAL)

    idle = start("a")
    idle.stop()
    busy = start("b")
    job = busy.run("logical-0")
    busy.stop()
    third = start("c")
    assert len({idle.id, busy.id, third.id}) == 3
    assert (start("a").id, start("b").states()) == (idle.id, {job.token: "running"})


def test_a_new_reporter_under_a_former_name_gets_another_id(host):
    host.start("old").stop()
    renamed = host.start("new")
    assert host.start("old", cards=OTHER_CARDS).id != renamed.id


CLONES_HERE = {
    "other cards": (CARDS, OTHER_CARDS, "runs", "this"),
    "other cards, original stopped": (CARDS, OTHER_CARDS, "stopped", "this"),
    "no hardware ids": (LOGICAL, LOGICAL, "runs", "this"),
    "no hardware ids, original stopped": (LOGICAL, LOGICAL, "stopped", "this"),
    "the same cards": (CARDS, CARDS, "runs", "this"),
    "first release": (LOGICAL, LOGICAL, "runs", "first"),
    "first release, original stopped": (CARDS, OTHER_CARDS, "stopped", "first"),
}


@pytest.mark.parametrize(
    ("cards", "clones_cards", "original_state", "release"), CLONES_HERE.values(), ids=CLONES_HERE
)
def test_a_copy_on_the_same_host_leaves_the_originals_job_alone(
    host, cards, clones_cards, original_state, release
):
    original = host.start("n1", host.folder / "original", cards)
    job = original.run(cards[0])
    if release == "first":
        as_first_release_wrote_it(original)
    if original_state == "stopped":
        original.stop()
    copy = shutil.copytree(original.folder.path, host.folder / "copy")

    clone = host.start("n1", copy, clones_cards)
    assert (clone.state.clone_of, clone.states(), clone.state.applied) == (original.id, {}, 0)
    assert clone.id != original.id
    assert (copy / "state.copied").exists()
    clone.stop()
    assert host.start("n1", copy, clones_cards).id == clone.id
    original.stop()
    restarted = host.start("n1", original.folder.path, cards)
    assert (restarted.id, restarted.states()) == (original.id, {job.token: "running"})


AFTER_A_BOOT = {
    "same cards": (CARDS, CARDS, {}, False),
    "one card lost": (CARDS, CARDS[:1], {}, False),
    "one card replaced": (CARDS, ("GPU-aa", "GPU-cc"), {}, False),
    "no card found": (CARDS, (), {}, False),
    "a new board": (CARDS, CARDS, {"product_uuid": "other"}, False),
    "a new machine id on the same board": (LOGICAL, LOGICAL, {"machine-id": "other"}, False),
    "other cards": (CARDS, OTHER_CARDS, {}, True),
    "no hardware ids, on another board": (LOGICAL, LOGICAL, {"product_uuid": "other"}, True),
    "only a machine id": (LOGICAL, LOGICAL, {"product_uuid": "", "machine-id": "other"}, True),
}


@pytest.mark.parametrize(
    ("cards", "cards_after", "changes", "is_clone"), AFTER_A_BOOT.values(), ids=AFTER_A_BOOT
)
def test_in_another_boot_the_hardware_tells_a_clone_from_a_reboot(
    host, monkeypatch, cards, cards_after, changes, is_clone
):
    facts = {"product_uuid": "board", "machine-id": "machine"}
    monkeypatch.setattr(recovery, "_read", lambda path: facts[Path(path).name])
    before = host.start(cards=cards)
    job = before.run(cards[0])
    before.stop()
    reboot(monkeypatch, job)
    facts |= changes
    after = host.start(cards=cards_after)
    assert (after.id != before.id) == is_clone
    assert after.states() == ({} if is_clone else {job.token: "rebooted"})


def test_a_moved_folder_is_no_copy(host):
    before = host.start("n1", host.folder / "here", LOGICAL)
    job = before.run("logical-0")
    before.stop()
    after = host.start("n1", before.folder.path.rename(host.folder / "there"), LOGICAL)
    assert (after.id, after.states()) == (before.id, {job.token: "running"})


def test_the_first_release_derived_the_same_id(host):
    machine = Path("/etc/machine-id").read_text() if Path("/etc/machine-id").exists() else ""
    text = "\0".join((machine, socket.gethostname(), str(host.folder.resolve() / "state")))
    expected = hashlib.sha256(text.encode()).hexdigest()[:16]
    assert host.start("n1", host.folder / "state").id == expected


def lose(folder, loss):
    file = folder / "state.json"
    if loss == "folder":
        shutil.rmtree(folder)
    else:
        file.write_bytes({"torn": file.read_bytes()[:-50], "junk": b"\xff" * 99}[loss])


LOSSES = {
    "folder": ("folder", "default", "old", "box"),
    "junk, new name": ("junk", "default", "new", "box"),
    "torn, new name": ("torn", "default", "new", "box"),
    "given folder, new name": ("folder", "given", "new", "box"),
    "folder, new host name": ("folder", "default", "new", "new"),
    "given folder, new host name": ("folder", "given", "new", "new"),
}


@pytest.mark.parametrize("release", ["this", "first"])
@pytest.mark.parametrize(("loss", "folder", "node", "host_name"), LOSSES.values(), ids=LOSSES)
def test_jobs_are_found_with_no_state_from_another_cgroup_parent(
    host_in_each_mode, monkeypatch, loss, folder, node, host_name, release
):
    host = host_in_each_mode
    path = host.folder / "state" if folder == "given" else None
    rename_host(monkeypatch, "old" if host_name == "new" else "box")
    old = host.start("old", path)
    job = old.run("GPU-aa", is_labelled=release == "this")
    old.stop()
    lose(old.folder.path, loss)
    rename_host(monkeypatch, host_name)

    new = host.start(node, path)
    assert (new.id, new.state.former_names) == (old.id, ["old"] * (node == "new"))
    (report,) = new.supervisor.book.reports()
    assert (report.request_id, report.state) == (job.start.request_id, "running")
    new.list()
    assert new.quarantined() == list(CARDS)
    new.list(job)
    new.supervisor.poll()
    assert (new.states(), new.quarantined()) == ({job.token: "running"}, [])
    assert job.is_alive
    new.list(job, ended="revoked")
    new.poll_until(job, "exited")
    assert not job.is_alive
    assert not any(Path(place).exists() for place in job.places.values())


def test_jobs_are_found_after_the_host_name_the_node_and_the_folder_have_all_changed(
    host_in_each_mode, monkeypatch
):
    host = host_in_each_mode
    old = host.start("old", host.folder / "one")
    job = old.run("GPU-aa")
    old.stop()
    lose(old.folder.path, "folder")
    rename_host(monkeypatch, "elsewhere")
    new = host.start("new", host.folder / "two")
    assert (new.id, new.states()) == (old.id, {job.token: "running"})


def test_a_job_that_a_restored_older_state_lacks_is_found(confining_host):
    first = confining_host.start()
    file = first.folder.path / "state.json"
    older = file.read_bytes()
    job = first.run("GPU-aa")
    first.stop()
    file.write_bytes(older)
    assert confining_host.start().states() == {job.token: "running"}


def test_a_running_reporters_jobs_are_not_taken_though_its_folder_is_gone(host):
    first = host.start("a")
    first.run("GPU-aa")
    lose(first.folder.path, "folder")
    assert host.start("b").states() == {}
