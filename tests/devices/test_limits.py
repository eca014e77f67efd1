"""A node that the table would refuse is refused where it is described."""

import pytest

from tests.support import run_slotbus


@pytest.mark.parametrize("resources", ["cpus:2000000", "mem:17179869184"])
def test_more_than_a_node_may_have_is_an_error(resources):
    refused = run_slotbus("discover", "--resources", resources, check=False)
    assert refused.returncode == 1
    assert "the limit for one node" in refused.stderr


def test_a_node_list_with_bytes_for_mib_names_the_line(tmp_path):
    (nodes := tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu\nn1,1,17179869184,0")
    refused = run_slotbus("fleet", nodes, check=False)
    assert refused.returncode == 1
    assert "line 2: memory_mib" in refused.stderr
