"""The roles' documentation, and the mistakes that are caught before any connection."""

import os
import re
import shlex
from pathlib import Path

import pytest

from slotbus.bus import BusSettings
from slotbus.bus.roles import ROLES, rights_of
from slotbus.bus.topic_specs import SPECS
from slotbus.membership.addresses import Address
from slotbus.membership.invitation import Invitation
from slotbus.membership.roster import Roster
from slotbus.membership.saved_settings import save
from slotbus.runtime.errors import SlotbusError
from tests.support import run_slotbus

DOCS = Path(__file__).parents[2] / "docs"
INVITATION = Invitation("user", "users.1", "p" * 26, "b" * 32, Address("::1", 9092), "a.b")
WORD = shlex.split(INVITATION.command)[2]


def row_of(name, role):
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    more = [f"Delete on {listed(role.trims)}"] * bool(role.trims)
    more += [f"Read on group {listed(role.groups)}"] * bool(role.groups)
    more += ["Create, Describe and DescribeConfigs on every topic"] * role.makes_topics
    cells = (listed([name]), role.purpose, *map(listed, (role.includes, role.reads, role.writes)))
    return f"| {' | '.join((*cells, '; '.join(more)))} |".replace("  ", " ")


def test_the_docs_show_exactly_the_roles():
    section = (DOCS / "security.md").read_text().partition("## Roles")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `.*", section) == [row_of(*item) for item in ROLES.items()]


def test_who_may_write_each_topic_and_who_may_read_secrets():
    def holders(operation, topic):
        roles = ROLES.keys() - {"owner"}
        return {r for r in roles if (operation, "topic", f"p.{topic}") in rights_of(r, "p")}

    for topic in ("ledger", "snapshots", "matches", "assignments", "attachments"):
        assert holders("Write", topic) == {"allocator"}
    assert holders("Write", "commands") == {"operator"}
    assert holders("Write", "heartbeats") == {"reporter", "server", "table"}
    assert holders("Read", "requests") == {"allocator", "auditor"}
    assert all(holders("Write", topic) and holders("Read", topic) for topic in SPECS)


@pytest.mark.parametrize(
    "pasted", [WORD, INVITATION.command, f"\ufeff {WORD}\r\n", f"{WORD[:40]}\n  {WORD[40:]}"]
)
def test_an_invitation_survives_pasting(pasted):
    assert Invitation.parse(pasted) == INVITATION
    assert INVITATION.password not in repr(INVITATION)


@pytest.mark.parametrize(
    "text", ["", WORD[:70], WORD[1:], WORD.replace("b" * 32, "b" * 31), f"{WORD};reboot"]
)
def test_a_damaged_invitation_is_refused_and_not_quoted(text):
    with pytest.raises(SlotbusError, match="not a whole invitation") as caught:
        Invitation.parse(text)
    assert INVITATION.password not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.5", "10.0.0.5:9092"),
        (" GPU-1.lab:7000 ", "gpu-1.lab:7000"),
        ("fd00::5", "[fd00::5]:9092"),
        ("[fd00::5]:1", "[fd00::5]:1"),
    ],
)
def test_addresses(text, address):
    assert str(Address.parse(text, 9092)) == address


@pytest.mark.parametrize(
    "text", ["", ":1", "a:0", "a:65536", "10.0.0", "a,b", "x://a", "-a", "a b"]
)
def test_what_is_no_address(text):
    with pytest.raises(SlotbusError, match="not a host name"):
        Address.parse(text, 9092)


def test_the_roster_refuses_what_would_confuse_two_holders():
    roster = Roster(listen="a:1", address="a:1", prefix="p", admin_port=2)
    roster.own("table")
    first = roster.issue("alice", "user")
    for name in ("", "up.table", "a b", "a,b=c", "*", "x" * 65, "alice"):
        with pytest.raises(SlotbusError, match=r"cannot name|has a credential"):
            roster.issue(name, "user")
    for name, cause in (("up.table", "needs it"), ("bob", "never issued")):
        with pytest.raises(SlotbusError, match=cause):
            roster.withdraw(name)
    assert roster.withdraw("alice").password is None
    assert roster.issue("alice", "user").username != first.username


def test_saving_follows_a_link_and_leaves_a_broken_file_alone(tmp_path):
    real = tmp_path / "dotfiles.toml"
    link = tmp_path / "config.toml"
    real.write_text("[reporter]\nnode = 'n1'\n", encoding="utf-16")
    link.symlink_to(real)
    os.environ["SLOTBUS_CONFIG"] = str(link)
    assert save({"kafka": "gpu-1:9092"}).backup is None
    assert link.is_symlink() and "node = 'n1'" in real.read_text()
    assert BusSettings.load().kafka == "gpu-1:9092"
    real.write_text("[reporter\n")
    with pytest.raises(SlotbusError, match="not valid TOML"):
        save({"kafka": "gpu-1:9092"})
    assert real.read_text() == "[reporter\n"


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["up", "--listen", "127.0.0.1", "--kafka", "127.0.0.1:1"], 2, "for a local Kafka"),
        (["up", "--listen", "127.0.0.1:1", "--port", "2"], 1, "--port is 2"),
        (["join", WORD, "--node", "n1"], 2, "starts none"),
        (["credentials", "issue", "a", "--role", "root"], 2, "the roles are client"),
        (["credentials", "withdraw", "a"], 1, "holds no pool"),
    ],
)
def test_mistakes_on_the_command_line(words, status, cause):
    done = run_slotbus(*words, env=os.environ | {"COLUMNS": "200"}, check=False)
    assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
