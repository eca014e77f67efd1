"""Which cards a node offers: masks, counts, lists and models."""

import pytest

from slotbus.runtime.errors import ConfigError
from tests.devices.machines import look, node, saved_cards, smi_card, smi_xml, through, write


def indexes(inventory):
    return [device.index for device in inventory.devices]


@pytest.mark.parametrize(
    ("mask", "offered"),
    [
        (None, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("4,5,6", [4, 5, 6]),
        ("0,1,0", [0, 1]),
        (" 2, 0,-1,1", [0, 2]),
        ("GPU-3abc-3", [3]),
        ("GPU-5a,1", [1, 5]),
    ],
)
def test_no_card_outside_the_mask_is_offered(tmp_path, monkeypatch, mask, offered):
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    found = node(**saved_cards(tmp_path, 8))
    assert (indexes(found), found.total.gpu) == (offered, len(offered))
    left_out = ", ".join(f"card {index}" for index in range(8) if index not in offered)
    said = [f"gpu: left out {left_out}: outside CUDA_VISIBLE_DEVICES={mask!r}"]
    assert found.problems == (said if left_out else [])


@pytest.mark.parametrize(("mask", "offered"), [("4,5,6,7", [4, 5, 6]), ("5", [5]), ("", [])])
def test_logical_devices_keep_to_the_mask_too(monkeypatch, mask, offered):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    found = node(gpu_count=3)
    assert indexes(found) == offered
    assert bool(found.problems) == (len(offered) < 3)


def test_a_count_beyond_the_mask_names_the_mask(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigError, match=r"asks for 2 gpu.*finds 1.*CUDA_VISIBLE_DEVICES"):
        node(gpu_count=2, **saved_cards(tmp_path, 2))


@pytest.mark.parametrize(("count", "offered"), [(None, [0, 1, 2]), (0, []), (2, [0, 1])])
def test_a_count_unset_discovers_and_zero_means_none(tmp_path, count, offered):
    assert indexes(node(gpu_count=count, **saved_cards(tmp_path, 3))) == offered


def test_with_no_driver_a_count_gives_logical_devices():
    snapshot = look(resources="gpus:2")
    assert [(d.id, d.kind, d.memory) for d in snapshot.inventory.devices] == [
        ("gpu-0", "logical", None),
        ("gpu-1", "logical", None),
    ]
    assert snapshot.device_files == {"gpu-0": (), "gpu-1": ()}
    assert node().devices == []


def test_a_list_names_cards_by_index_minor_or_uuid(tmp_path):
    assert indexes(node(gpu_devices="3, 0:0,GPU-2abc-2,", **saved_cards(tmp_path, 4))) == [0, 2, 3]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("0,1,2", "3 gpu are listed and the driver finds 2"),
        ("0:1", "card 0 has minor 0"),
        ("0:0,1:0", "0:0 and 1:0 name the same card"),
        ("0:x", "'0:x' is not an index"),
    ],
)
def test_a_list_that_does_not_fit_the_machine(tmp_path, listed, cause):
    with pytest.raises(ConfigError, match=cause):
        node(gpu_devices=listed, **saved_cards(tmp_path, 2))


def test_two_kinds_of_gpu_are_two_resources_and_no_card_is_in_both(tmp_path):
    models = ["Tesla T4", "NVIDIA A100-SXM4-40GB", "Tesla T4"]
    cards = [smi_card(index, model=model) for index, model in enumerate(models)]
    path = write(tmp_path / "smi.xml", smi_xml(*cards))
    every = through("nvidia-smi", xml_file=path)["external_resources"]
    small = through("nvidia-smi", "t4", xml_file=path, models="T4")["external_resources"]
    found = node(external_resources=every | small)
    assert {device.index: device.resource for device in found.devices} == {
        0: "t4",
        1: "gpu",
        2: "t4",
    }
    assert found.total.extended == {"gpu": 1, "t4": 2}
    assert (found.attributes["t4.model"], found.attributes["gpu.model"]) == ("T4", "A100")


def test_an_operators_attribute_wins(tmp_path):
    found = node(attributes="gpu.model:mine", **saved_cards(tmp_path, 1))
    assert found.attributes["gpu.model"] == "mine"
    assert "gpu.model" not in found.devices[0].attributes
