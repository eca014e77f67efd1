"""On a machine with NVIDIA or AMD cards: `pytest -m gpu`."""

import shutil
import subprocess

import pytest

from tests.devices.machines import MIB, discover

pytestmark = pytest.mark.gpu


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs a GPU and {tool}")


def cards_by(driver):
    found = discover("--driver", driver)
    return {one["id"]: one for one in found["devices"] + found["unavailable"]}


@needs("nvidia-smi")
def test_nvml_agrees_with_nvidia_smis_own_list():
    query = ["nvidia-smi", "--query-gpu=uuid,index,name", "--format=csv,noheader"]
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    cards = [card for card in cards_by("nvml").values() if card["kind"] != "mig"]
    assert rows
    assert [[card["id"], str(card["index"]), card["model"]] for card in cards] == rows


@needs("nvidia-smi")
def test_nvml_and_the_xml_describe_the_same_cards():
    ours = cards_by("nvml")
    theirs = cards_by("nvidia-smi")
    assert ours
    assert ours.keys() == theirs.keys()
    for name, card in ours.items():
        for field in ("minor", "pci", "state", "links", "files"):
            assert card[field] == theirs[name][field], field
        assert abs((card["memory"] or 0) - (theirs[name]["memory"] or 0)) <= MIB


@needs("rocm-smi")
def test_amd_cards_have_memory_and_a_render_node():
    cards = cards_by("rocm-smi").values()
    assert cards
    for card in cards:
        assert card["memory"] > 0
        assert card["files"][0][0] == 226
