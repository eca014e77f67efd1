"""Submitted jobs on one machine: real shepherds, accounts and cgroups, driven over the wire."""

import os
import re
import resource
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from slotbus.isolation import hierarchies
from slotbus.isolation.processes import boot_id
from slotbus.messages.sealed_parts import Lines
from tests.isolation.machine import cgroup_parent, is_alive, needs_root
from tests.reporter.stand_in import WAIT, StandInNode, text_of
from tests.support import wait_for
from tests.support.jobs import JobSite


@pytest.fixture(scope="module")
def site(module_pool):
    with JobSite(module_pool) as made:
        yield made


@pytest.fixture(scope="module")
def plain(site):
    env = {"REPORTERS_OWN": "secret"}
    with StandInNode(site, "--kill-grace", "1", "--health-port", "0", env=env) as made:
        yield made


@pytest.fixture(scope="module")
def confining(site):
    if os.geteuid() != 0:
        pytest.skip("cgroups need root")
    with (
        cgroup_parent() as (parent, _),
        StandInNode(site, "--isolation", "auto", "--cgroup-parent", parent) as made,
    ):
        yield made


@pytest.fixture
def node(plain):
    yield plain
    plain.clear()


@pytest.fixture(params=["plain", "confining"])
def each_node(request):
    made = request.getfixturevalue(request.param)
    yield made
    made.clear()


def outcome(attempt):
    report = attempt.ending()
    return report.exit_status, report.signal, report.cause, report.stopped_for


def test_a_command_gets_its_folder_umask_variables_and_ordinary_limits(each_node):
    node = each_node
    assert node.heartbeat().inventory.jobs_for
    env = {b"WORDS": b"two words", b"SLOTBUS_TASK": b"9", b"CUDA_VISIBLE_DEVICES": b"0,1,2"}
    line = "pwd; umask; ulimit -n; readlink /proc/$$/fd/0; env >&2; exit 3"
    attempt = node.shell(line, env=env, umask=0o027, paths={"error": "logs/%A.err"}).start()
    assert outcome(attempt) == (3, None, None, None)
    files = min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert attempt.output().split() == [str(node.folder), "0027", str(files), "/dev/null"]
    assert attempt.log.stat().st_mode & 0o777 == 0o640
    lines = text_of(node.folder / f"logs/{attempt.token}.err").splitlines()
    seen = dict(line.split("=", 1) for line in lines)
    expected = {
        "WORDS": "two words",
        "CUDA_VISIBLE_DEVICES": "1",
        "SLOTBUS_JOB_ID": str(attempt.token),
        "SLOTBUS_ATTEMPT": "1",
        "SLOTBUS_KAFKA": node.pool.kafka,
        "SLOTBUS_PREFIX": node.pool.prefix,
        "SLOTBUS_STATE_DIR": str(node.reporter.state_dir),
    }
    assert seen.items() >= expected.items()
    assert seen.keys().isdisjoint({"REPORTERS_OWN", "SLOTBUS_TASK", "RANK", "SLOTBUS_JOB_KEY_FILE"})
    node.clear()
    wait_for(lambda: not list(node.reporter.state_dir.glob("*.status")), "its file to be removed")


def test_a_command_inherits_no_descriptor_and_no_signal_setting(node):
    listing = node.attempt("ls", "/proc/self/fd").start()
    masks = node.attempt("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status").start()
    assert outcome(listing) == outcome(masks) == (0, None, None, None)
    assert listing.output().split() == ["0", "1", "2", "3"]  # the last is the listing's own
    assert [int(line.split()[1], 16) for line in masks.output().splitlines()] == [0, 0]


def test_a_script_runs_by_its_first_line_with_the_arguments_of_its_task(node):
    script = f"\ufeff#!{sys.executable} -S\r\nimport sys\r\nprint(sys.flags.no_site, sys.argv[1:])"
    spec = {"indexes": [[3, 5, 2]], "line_parts": [3]}
    task = node.attempt("train.py", "-v", script=script.encode(), spec=spec, offer={"task": 5})
    lines = Lines(indexes=[3, 5], arguments=[[b"three"], [b"five", b"$x y"]])
    task.sealed.append(node.site.own_key().seal(task.raw, 2, lines))
    bare = node.attempt("job.sh", "a", script=b'exec 3>&1; echo "$1"; sh -c "tail -c 4 $0"\n#end\n')
    assert outcome(task.start()) == outcome(bare.start()) == (0, None, None, None)
    assert task.output() == "1 ['-v', 'five', '$x y']\n"
    assert bare.output() == "a\nend\n"


def test_a_rank_learns_where_its_gang_meets(node):
    spec = {"terms": {"profile": {"gpu": 1}, "count": 2}}
    line = "echo $RANK $WORLD_SIZE $MASTER_ADDR $PET_MASTER_PORT"
    first = node.shell(line, spec=spec, offer={"count": 2})
    answer = first.answer()
    assert (answer.address, answer.port > 0) == (node.name, True)
    assert node.shell(line, spec=spec, offer={"count": 2, "slot": 1}).start().output() == (
        "1 2 head 7\n"
    )


def test_only_a_first_attempt_starts_its_log_afresh(node):
    log = node.folder / "fixed.out"
    log.write_text("another job's\n")
    for number in (1, 2):
        options = {"paths": {"output": log}, "offer": {"attempt": number}}
        node.shell("echo attempt $SLOTBUS_ATTEMPT", **options).start().ending()
    assert log.read_text() == "attempt 1\nattempt 2\n"


def test_what_cannot_start_says_why(node):
    (node.folder / "data").write_text("not a program")
    os.mkfifo(node.folder / "pipe")
    cases = {
        "cannot run 'no-such': no such command": node.attempt("no-such"),
        "cannot run './data': Permission denied": node.attempt("./data"),
        "cannot run '/no/sh': No such file": node.attempt("job", script=b"#!/no/sh\n"),
        "cannot run 'echo': embedded null byte": node.attempt("echo", "a\0b"),
        "cannot enter the folder /no/such: No such file": node.attempt("true", folder="/no/such"),
        "cannot open the log data/x: Not a dir": node.attempt("true", paths={"output": "data/x"}),
        "cannot open the log pipe: No such device": node.attempt("true", paths={"output": "pipe"}),
    }
    for detail, attempt in cases.items():
        report = attempt.start().ending()
        assert (report.cause, report.detail[: len(detail)]) == ("could_not_start", detail)
    assert next(iter(cases.values())).output() == "slotbus: cannot run 'no-such': no such command\n"
    assert outcome(node.shell("exit 127").start()) == (127, None, None, None)


def test_an_offer_that_is_not_what_was_sealed_is_declined_and_never_starts(node):
    altered = node.shell("echo ran")
    altered.raw = altered.spec.model_copy(update={"retries": 5}).encode()
    cases = [
        (altered, "bad_seal", "was not sealed with the key"),
        (node.shell("echo ran", offer={"task": 4}), "refused", "has no task 4"),
        (node.shell("echo ran", spec={"key_id": "0" * 12}), "refused", "has job key"),
        (node.shell("echo ran", spec={"account": "no-such"}), "refused", "no account 'no-such'"),
    ]
    for attempt, state, detail in cases:
        answer = attempt.answer()
        assert answer.state == state
        assert detail in answer.detail
        assert outcome(attempt.attach()) == (None, None, "not_started", None)
        assert not attempt.log.exists()


@needs_root
def test_a_job_has_its_accounts_rights_and_a_link_gives_it_no_others(each_node):
    node = each_node
    alice = node.site.account("alice", "--groups", "users")
    line = "id -un; id -Gn; echo $HOME; grep CapPrm /proc/self/status"
    attempt = node.shell(line, user=alice).start()
    assert attempt.output("CapPrm").split() == [
        *(alice.name, alice.name, "users", str(alice.home), "CapPrm:", "0" * 16)
    ]
    assert attempt.log.stat().st_uid == alice.uid

    roots = node.folder / "roots"
    roots.mkdir(mode=0o700)
    precious = node.folder / "precious"
    precious.write_text("root's\n")
    for target in (precious, node.folder / "new"):
        linked = node.shell("echo mine", user=alice)
        linked.log.symlink_to(target)
        os.lchown(linked.log, alice.uid, alice.gid)
        assert linked.start().ending().detail.endswith(".out: Permission denied")
    assert precious.read_text() == "root's\n"
    assert not (node.folder / "new").exists()
    inside = node.shell("true", user=alice, folder=roots, paths={"output": "/dev/null"})
    assert inside.start().ending().detail == f"cannot enter the folder {roots}: Permission denied"


def test_the_shepherd_is_outside_the_job_and_the_reporter_and_small(confining):
    attempt = confining.shell(f"echo $$; {WAIT}").start()
    command = psutil.Process(int(attempt.output()))
    shepherd = confining.shepherd_of(attempt)
    assert command.parent() == shepherd
    assert shepherd.environ() == {}
    assert shepherd.memory_full_info().uss < 5 * 2**20

    def cgroups(pid):
        return Path(f"/proc/{pid}/cgroup").read_text()

    assert f"/{attempt.name}\n" in cgroups(command.pid)
    assert attempt.name not in cgroups(shepherd.pid)
    assert cgroups(shepherd.pid) != cgroups(confining.reporter.pid)
    attempt.release()
    assert outcome(attempt) == (0, None, None, None)


def test_lack_of_memory_is_a_cause(confining):
    spec = {"terms": {"profile": {"gpu": 1, "memory": 32 * 2**20}}}
    attempt = confining.shell("ulimit -v 500000; exec tail /dev/zero", spec=spec)
    if "no limits on" in confining.reporter.log():
        pytest.skip("the memory controller is not delegated")
    assert outcome(attempt.start()) == (137, signal.SIGKILL, "out_of_memory", None)


def test_what_a_command_leaves_behind_is_cleared_up_and_it_still_succeeds(each_node):
    attempt = each_node.shell("setsid env -i sleep 300 & echo $!").start()
    assert outcome(attempt) == (0, None, None, None)
    assert not is_alive(int(attempt.output()))


def test_a_process_that_was_moved_into_the_slot_does_not_keep_it(confining):
    attempt = confining.shell(f"echo $$; {WAIT}").start()
    origin = Path(f"/proc/{int(attempt.output())}/cgroup").read_text()
    with subprocess.Popen(["sleep", "300"]) as stranger:
        try:
            for hierarchy in hierarchies.mounted():
                if (folder := hierarchy.folder_of(origin)) and folder.name == attempt.name:
                    (folder / "cgroup.procs").write_text(str(stranger.pid))
            attempt.release()
            assert outcome(attempt) == (0, None, None, None)
            assert stranger.poll() == -signal.SIGKILL
        finally:
            stranger.kill()


# It takes the signal for the start of a save, which lasts until the test lets it go.
SAVER = f"""sh -c 'trap "trap \\"\\" TERM; echo saving; stop=1" %s; echo up
until [ "$stop" ]; do sleep 0.05; done; {WAIT}; echo saved'"""


def test_a_child_may_save_for_as_long_as_the_notice_allows_after_its_shell_has_died(node):
    attempt = node.shell(f"echo $$; {SAVER % 'TERM'}; echo next").start()
    shell = int(attempt.output("up").split()[0])
    attempt.change(notice="it is being drained").report()
    assert is_alive(shell)
    attempt.change(warned="preempted").output("saving")
    wait_for(lambda: not is_alive(shell), "the shell to die")
    # Another job's leftover, which only SIGKILL ends, outlasts the time that this one would get.
    node.shell("trap '' TERM; sleep 300 &").start().ending()
    assert attempt.report().state == "running"
    attempt.release()
    assert outcome(attempt) == (143, signal.SIGTERM, None, "preempted")
    assert attempt.output().split()[-1] == "saved"


def test_another_signal_goes_to_its_handler_alone_and_comes_before_the_time_limit(node):
    spec = {"signal": "USR1", "signal_before_s": 600}
    attempt = node.shell(f"{SAVER % 'USR1'} | cat", spec=spec).start(limit_in_s=3600)
    attempt.output("up")
    attempt.change(limit_in_s=600.2).output("saving")
    attempt.release()
    assert outcome(attempt) == (0, None, None, "max_runtime")
    assert attempt.output() == "up\nsaving\nsaved\n"


def test_the_end_of_the_lease_stops_even_a_job_that_ignores_sigterm(node):
    attempt = node.shell("trap '' TERM; echo up; sleep 300").start()
    attempt.output("up")
    assert outcome(attempt.change(ended="cancelled")) == (137, signal.SIGKILL, None, "cancelled")


def test_a_job_outlives_its_shepherd_and_is_then_lost(node):
    attempt = node.shell(f"echo up; {WAIT}").start()
    attempt.output("up")
    shepherd = node.shepherd_of(attempt)
    shepherd.kill()
    wait_for(lambda: not is_alive(shepherd.pid), "the shepherd to die")
    assert attempt.change().report().state == "running"
    attempt.release()
    assert outcome(attempt) == (None, None, "lost", None)


def test_a_job_that_a_shutdown_stops_has_not_succeeded(node):
    attempt = node.shell(f"trap 'exit 0' TERM; echo $$; {WAIT}").start()
    pid = int(attempt.output())
    node.shepherd_of(attempt).terminate()
    os.kill(pid, signal.SIGTERM)
    assert outcome(attempt) == (0, None, "lost", None)


def test_the_metrics_count_answers_and_endings(node):
    node.shell("true").start().ending()
    port = node.reporter.wait_log(re.compile(r"port=(\d+)"))[1]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        metrics = response.read().decode()
    assert "slotbus_reporter_starting_submitted 1" in metrics
    assert re.search(r'slotbus_reporter_offers_total{answer="ready"} [1-9]', metrics)
    assert re.search(r'slotbus_reporter_attempts_total{cause="exit"} [1-9]', metrics)


@pytest.mark.slow
def test_after_a_reboot_only_a_job_that_had_ended_by_itself_has_a_status(node):
    attempts = [node.shell(f"echo $$; {WAIT}; exit 7").start() for _ in range(3)]
    ends, killed, cut_off = attempts
    pids = [int(attempt.output()) for attempt in attempts]
    shepherds = [node.shepherd_of(attempt) for attempt in attempts]
    node.reporter.kill()
    ends.release()
    shepherds[2].kill()
    for pid in pids[1:]:
        os.killpg(pid, signal.SIGKILL)
    wait_for(lambda: not any(is_alive(each.pid) for each in shepherds), "the shepherds to end")
    folder = node.reporter.state_dir
    for file in (folder / "state.json", *folder.glob("*.status")):
        file.write_bytes(file.read_bytes().replace(boot_id().encode(), b"an-earlier-boot"))
    node.restart()
    assert outcome(ends) == (7, None, None, None)
    assert killed.ending().state == cut_off.ending().state == "rebooted"


@pytest.mark.slow
def test_with_its_state_lost_a_reporter_still_starts_nothing_twice(each_node):
    node = each_node
    ends = node.shell(f"echo $$; {WAIT}; exit 7").start()
    goes_on = node.shell(f"echo up; {WAIT}").start()
    pid = int(ends.output())
    goes_on.output()
    missed = node.shell("echo ran")
    missed.answer()
    earlier = node.heartbeat().incarnation
    node.reporter.kill()
    ends.release()
    wait_for(lambda: not is_alive(pid), "the job to end")
    (node.reporter.state_dir / "state.json").unlink()
    node.restart()
    assert outcome(missed.attach(earlier)) == (None, None, "lost", None)
    assert outcome(ends) == (7, None, None, None)
    assert goes_on.report().state == "running"
    goes_on.release()
    assert (outcome(goes_on), goes_on.output()) == ((0, None, None, None), "up\n")


def test_a_restart_loses_no_status_and_repeats_no_start_and_no_signal(node):
    ends = node.shell(f"echo $$; {WAIT}; exit 7").start()
    goes_on = node.shell(f"echo up; {WAIT}").start()
    warned = node.shell(f"trap 'echo told' TERM; echo up; {WAIT} 2>/dev/null").start()
    warned.output("up")
    warned.change(warned="drained").output("told")
    missed = node.shell("echo ran")
    assert missed.answer().state == "ready"
    earlier = node.heartbeat().incarnation
    pid = int(ends.output())

    node.reporter.kill()
    ends.release()
    wait_for(lambda: not is_alive(pid), "the job to end")
    node.restart()
    assert outcome(missed.attach(earlier)) == (None, None, "not_started", None)
    assert outcome(node.shell("echo ran").attach("unknown")) == (None, None, "lost", None)
    assert outcome(ends) == (7, None, None, None)
    assert goes_on.report().state == warned.report().state == "running"
    goes_on.release()
    warned.release()
    assert outcome(goes_on) == (0, None, None, None)
    assert outcome(warned) == (0, None, None, "drained")
    assert (goes_on.output(), warned.output().count("told")) == ("up\n", 1)
    assert not missed.log.exists()
