"""What needs no pool: sweep files, labels, and finding slotbus on the far side."""

import os
import subprocess
import sys

import pytest

from slotbus.jobs.ssh import REMOTE_COMMAND, is_host_name
from slotbus.jobs.streams import Labels
from slotbus.jobs.sweep_file import SweepFolder, read_lines
from slotbus.runtime.errors import ConfigError
from tests.support import run_slotbus


def lines_of(tmp_path, text, command=(), encoding="utf-8"):
    (tmp_path / "jobs").write_bytes(text.encode(encoding))
    return read_lines(tmp_path / "jobs", command)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_holds_the_same_jobs(tmp_path, encoding):
    clean = lines_of(tmp_path, "echo é\n\n# no\necho b\n")
    assert [line.number for line in clean] == [1, 4]
    assert lines_of(tmp_path, " echo é \r\n\t\r\n # no\r\necho b", encoding=encoding) == clean


def test_after_a_command_a_line_is_split_and_nothing_is_expanded(tmp_path):
    (line,) = lines_of(tmp_path, """--tag a#b "c d" '#e' $HOME * '' # why's that""", ["train"])
    assert line.arguments == ["train", "--tag", "a#b", "c d", "#e", "$HOME", "*", ""]
    assert lines_of(tmp_path, "1", ["train"])[0].key != lines_of(tmp_path, "1", ["test"])[0].key


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a\n'b\n", "line 2: no closing quotation"),
        ("a \\\nb\n", "line 1: a job cannot go on"),
        ("# nothing\n", "has no jobs"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        lines_of(tmp_path, text, ["train"])


def test_the_record_has_one_writer_and_survives_a_torn_line(tmp_path):
    first, second = lines_of(tmp_path, "a\na\n")
    (tmp_path / "succeeded").write_text(second.key[:7])
    with SweepFolder(tmp_path) as folder:
        folder.note_success(first)
        with pytest.raises(ConfigError, match="another sweep"):
            SweepFolder(tmp_path)
    with SweepFolder(tmp_path) as folder:
        assert folder.has_succeeded(first) and not folder.has_succeeded(second)


@pytest.mark.parametrize("step", [1, 2, 3, 100])
def test_labels_do_not_depend_on_how_output_is_cut(step):
    labels = Labels(3)
    data = b"one\r\n\n10%\r20%\r\xff\nrest"
    shown = b"".join(labels.add(data[at : at + step]) for at in range(0, len(data), step))
    assert shown + labels.finish() == b"[3] one\r\n[3] \n[3] 10%\r[3] 20%\r[3] \xff\n[3] rest\n"


def test_only_plain_names_reach_ssh():
    assert all(map(is_host_name, ["gpu-1.lab", "10.0.0.2", "fd00::2", "node_7"]))
    assert not any(map(is_host_name, ["-v", "a b", "a;b", "$(a)", "a\n", "root@a", "%h", "é", ""]))


def test_slotbus_is_found_by_interpreter_then_path(tmp_path):
    def start(python):
        env = {"HOME": str(tmp_path), "PATH": os.defpath}
        return subprocess.run(
            ["sh", "-c", REMOTE_COMMAND],
            input=f"\n{python}\n",
            env=env,
            capture_output=True,
            text=True,
        )

    assert "set SLOTBUS_REMOTE_PROGRAM" in start("/no/python").stderr
    (program := tmp_path / ".local/bin/slotbus").parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "from the path: $1"\n')
    program.chmod(0o755)
    assert "from the path: agent" in start("/no/python").stdout
    assert "\0slotbus agent\0" in start(sys.executable).stdout


@pytest.mark.parametrize("words", ["", "--each jobs --detach", "--log-dir logs -- true"])
def test_options_that_do_not_go_together_are_bad_usage(words):
    assert run_slotbus("run", *words.split(), check=False).returncode == 2
