"""An exclusive machine, with real accounts."""

import os
import stat

import psutil
import pytest

from slotbus.isolation.device_locks import is_locked
from tests.enforcement.machine import opens, script_for
from tests.isolation.machine import is_alive
from tests.support import wait_for
from tests.support.nvml import GIB, MIB, Card
from tests.support.processes import only_child

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def wait_opens(user, machine, cards):
    wait_for(lambda: opens(user, machine) == cards, f"{user.name} to open {cards!r}", interval=0.2)


def permissions(machine):
    return {
        path.name: (
            path.stat().st_mode,
            {name: os.getxattr(path, name) for name in os.listxattr(path)},
        )
        for path in machine.devices.iterdir()
    }


def outsider(site, user):
    process = site.pool.spawn(user.command("sleep", "600"))
    wait_for(lambda: psutil.Process(process.pid).uids().real == user.uid, "it to be the user's")
    return process


def test_only_a_lease_opens_a_card_and_only_while_it_lasts(site, machine_with):
    alice, bob = site.account("alice"), site.account("bob")
    machine = machine_with(Card(), Card())
    machine.make_file(9)
    assert opens(alice, machine) == "019"
    machine.start("--exclusive")
    assert opens(alice, machine) == "9"
    wait_opens(site.account("daemon", "--system"), machine, "019")

    script = f"{script_for(machine)}; exec sleep 600"
    run, _ = machine.begin(alice, "run", "--gpu", 1, script=script)
    run.wait_log("09\n")
    assert opens(bob, machine) == "9"
    job, _ = machine.begin(bob, "submit", "--gpu", 1, script=script)
    log = bob.home / f"slotbus-{job}.out"
    assert wait_for(log.read_text, "his job to try the cards") == "19\n"
    assert machine.node in bob.cli("top", "--once").stdout
    checks = bob.json("doctor", env={"SLOTBUS_DEVICE_FOLDER": machine.devices}, check=False)
    said = " ".join(one["detail"] for one in checks["checks"] if one["check"] == "exclusive")
    assert "nvidia0, nvidia1." in said and "nodes close their cards" in said
    assert [one["status"] for one in checks["checks"] if one["check"] == "devices"] == ["skipped"]

    machine.reporter.restart()
    machine.reporter.wait_ready()
    assert (opens(alice, machine), opens(bob, machine)) == ("09", "19")
    run.terminate()
    bob.cli("cancel", job)
    wait_opens(alice, machine, "9")
    wait_opens(bob, machine, "9")


def test_an_outsider_and_a_display_keep_their_cards_and_a_reset_is_repaired(site, machine_with):
    alice, bob = site.account("alice"), site.account("bob")
    training = outsider(site, alice)
    desktop = outsider(site, bob)
    machine = machine_with(
        Card(processes={training.pid: 8 * GIB}),
        Card(graphics={desktop.pid: 300 * MIB}),
        Card(),
        Card(has_display=True),
    )
    machine.start("--exclusive")
    assert (opens(alice, machine), opens(bob, machine)) == ("013", "13")
    said = site.pool.cli("doctor", check=False).stdout
    assert "it drives a display" in said and f"process {training.pid}" in said
    assert is_alive(training.pid)
    training.kill()
    wait_opens(alice, machine, "13")

    machine.reporter.pause()
    card = machine.devices / "nvidia2"
    card.chmod(0o666)  # as NVIDIA's libraries do
    assert opens(bob, machine) == "13"
    (machine.devices / "nvidia0").unlink()
    machine.make_file(0)  # as udev does
    assert opens(bob, machine) == "013"
    machine.reporter.resume()
    wait_opens(bob, machine, "13")
    assert not card.stat().st_mode & stat.S_IRWXO
    desktop.kill()


def test_every_way_out_leaves_the_files_as_they_were(site, machine_with):
    machine = machine_with(Card(), Card())
    os.chown(machine.devices / "nvidia1", 0, site.account("alice").gid)
    (machine.devices / "nvidia1").chmod(0o660)
    before = permissions(machine)

    def kill_with_its_guard():
        machine.reporter.pause()
        only_child(machine.reporter.pid, "sh").kill()
        machine.reporter.kill()
        assert all(map(is_locked, machine.devices.iterdir()))

    machine.start("--exclusive")
    assert permissions(machine) != before
    machine.reporter.terminate()
    assert permissions(machine) == before

    machine.start("--exclusive")
    machine.reporter.kill()
    wait_for(lambda: permissions(machine) == before, "the crashed reporter's guard")

    machine.start("--exclusive")
    kill_with_its_guard()
    assert "opened" in site.pool.cli("uninstall", "--root", machine.dir).stdout
    assert permissions(machine) == before

    machine.start("--exclusive")
    kill_with_its_guard()
    machine.start("--exclusive")
    kill_with_its_guard()
    machine.start()
    assert permissions(machine) == before
