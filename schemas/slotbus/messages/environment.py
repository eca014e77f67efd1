"""The variables that show a process its slot's devices and no others."""

from slotbus.messages.ledger import DeviceRecord, SlotRecord
from slotbus.resources import GPU

_UUID_PREFIXES = ("GPU-", "MIG-")


def slot_environment(slot: SlotRecord) -> dict[str, str]:
    """With no card the masks are empty, since an unset mask means every card."""
    cuda: list[str] = []
    rocm: list[str] = []
    others: dict[str, list[str]] = {}
    for device in slot["devices"]:
        resource = device.get("resource", GPU)
        api = device.get("api", "cuda" if resource == GPU else None)
        if api == "cuda":
            cuda.append(selector(device))
        elif api == "rocm":
            rocm.append(selector(device))
        else:
            others.setdefault(f"{api or resource}_devices", []).append(selector(device))
    mask = ",".join(cuda)
    env = {
        "CUDA_VISIBLE_DEVICES": mask,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NVIDIA_VISIBLE_DEVICES": mask or "none",
        "ROCR_VISIBLE_DEVICES": ",".join(rocm),
    }
    if rocm:
        # HIP numbers from 0 the cards that ROCR lets through, and also obeys CUDA's mask.
        env["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(rocm))))
        env["CUDA_VISIBLE_DEVICES"] = mask or env["HIP_VISIBLE_DEVICES"]
    if others or "items" in slot:
        for name, values in (others | slot.get("items", {})).items():
            env[variable_name(name)] = ",".join(map(str, values))
    return env


def docker_gpus(env: dict[str, str]) -> str | None:
    """Docker reads the value as CSV, so a list of cards needs its own quotes."""
    cards = env["NVIDIA_VISIBLE_DEVICES"]
    return None if cards == "none" else f'"device={cards}"'


def selector(device: DeviceRecord) -> str:
    """What the vendor's runtime calls the device: a UUID where it has one, which never moves."""
    if "selector" in device:
        return device["selector"]
    if device["index"] is None or device["id"].startswith(_UUID_PREFIXES):
        return device["id"]
    return str(device["index"])


def variable_name(name: str) -> str:
    return (
        "SLOTBUS_SLOT_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in name).upper()
    )
