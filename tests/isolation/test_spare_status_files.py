"""A status file may be used again for another job, which must see nothing of the last."""

import os
from types import SimpleNamespace

import pytest

from slotbus.isolation import status_files
from slotbus.reporter.attempt import StatusFiles


@pytest.fixture
def files(tmp_path):
    return StatusFiles(tmp_path, SimpleNamespace(reporter="r", former_folders=[]))


def end_one(files, name):
    descriptor = files.create(name, is_of_sweep=True)
    os.write(descriptor, b"shepherd 1 2\ncommand 3 4\nalone\nexit 0 5.0\n")
    return descriptor


def test_the_next_job_gets_the_same_file_with_none_of_its_lines(files, tmp_path):
    os.close(end_one(files, "first"))
    assert files.read("first").exit_code == 0
    with (tmp_path / "first.status").open() as first:  # so that a new file has another inode
        files.keep_only(set())
        os.close(files.create("second", is_of_sweep=False))
        assert os.path.samestat(os.fstat(first.fileno()), (tmp_path / "second.status").stat())
    assert files.read("second") == status_files.CommandStatus(is_of_this_boot=True)
    assert files.read("first") is None


def test_a_file_that_its_shepherd_still_has_is_not_given_to_another(files, tmp_path):
    shepherds = end_one(files, "first")
    files.keep_only(set())
    os.close(files.create("second", is_of_sweep=False))
    os.write(shepherds, b"exit 9 6.0\n")
    os.close(shepherds)
    assert files.read("second").exit_code is None
    assert [path.name for path in tmp_path.iterdir()] == ["second.status"]


def test_spares_go_once_no_job_starts(files, tmp_path):
    os.close(end_one(files, "first"))
    files.keep_only(set())
    files.keep_only(set())
    assert not list(tmp_path.iterdir())


def test_a_new_name_that_outlasts_a_power_cut_does_not_get_the_old_result(files, tmp_path):
    os.close(end_one(files, "first"))
    renamed = (tmp_path / "first.status").rename(tmp_path / "second.status")
    assert status_files.read(renamed) == status_files.CommandStatus()


def test_a_file_from_before_they_named_themselves_is_read_and_never_used_again(tmp_path):
    (tmp_path / "slotbus-r-1-0.status").write_text("boot x\nexit 3 5.0\n")
    files = StatusFiles(tmp_path, SimpleNamespace(reporter="r", former_folders=[]))
    assert files.read("slotbus-r-1-0").exit_code == 3
    os.close(files.create("next", is_of_sweep=False))
    files.keep_only({"next"})
    assert [path.name for path in tmp_path.iterdir()] == ["next.status"]


@pytest.mark.parametrize("again", ["first", "second"])
def test_a_name_that_comes_again_is_no_longer_a_spare(files, again):
    for name in ("first", "second"):
        os.close(end_one(files, name))
    files.keep_only(set())
    os.close(files.create(again, is_of_sweep=False))
    files.keep_only({again})
    assert files.read(again) == status_files.CommandStatus(is_of_this_boot=True)
