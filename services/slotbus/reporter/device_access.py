"""Works out, with no I/O, which device files a slot is denied and which variables it gets."""

from collections.abc import Iterable

from slotbus.devices.framework import ExternalResourceInfo
from slotbus.devices.job_info import encode_infos
from slotbus.devices.monitor import MachineSnapshot
from slotbus.isolation import MARKER_VARIABLE, DeviceNumber
from slotbus.messages import Attachment, Device
from slotbus.messages.environment import selector, slot_environment
from slotbus.messages.ledger import DeviceRecord
from slotbus.resources import GPU


class DeviceAccess:
    """Remembers every device seen, so that one stays denied while its driver fails to list it."""

    def __init__(self) -> None:
        self._devices: dict[str, Device] = {}
        self._files: dict[str, frozenset[DeviceNumber]] = {}
        self._infos: dict[str, ExternalResourceInfo] = {}

    def update(self, snapshot: MachineSnapshot) -> None:
        self._devices |= {device.id: device for device in snapshot.inventory.devices}
        self._files |= {one: frozenset(fs) for one, fs in snapshot.device_files.items() if fs}
        self._infos |= snapshot.infos

    def knows(self, attachment: Attachment) -> bool:
        return all(device["id"] in self._devices for device in attachment.held["devices"])

    def allowed(self, attachment: Attachment) -> set[DeviceNumber]:
        return self._files_of(device["id"] for device in attachment.held["devices"])

    def denied(self, attachment: Attachment) -> set[DeviceNumber]:
        return self._files_of(self._files) - self.allowed(attachment)

    def environment(
        self, attachment: Attachment, job_name: str, *, is_confined: bool, index_mode: bool
    ) -> dict[str, str]:
        held = attachment.held
        hidden = self._hidden(attachment) if is_confined else []
        as_seen = held.copy()
        as_seen["devices"] = [self._as_seen(d, hidden, index_mode) for d in held["devices"]]
        infos: dict[str, list[ExternalResourceInfo]] = {}
        for device in held["devices"]:
            if info := self._infos.get(device["id"]):
                infos.setdefault(device.get("resource", GPU), []).append(info)
        return {
            **slot_environment(as_seen),
            # A container engine reads this one from outside the cgroup.
            "NVIDIA_VISIBLE_DEVICES": slot_environment(held)["NVIDIA_VISIBLE_DEVICES"],
            **encode_infos(infos),
            "SLOTBUS_LEASE_ID": attachment.request_id,
            "SLOTBUS_LEASE_TOKEN": str(attachment.token),
            "SLOTBUS_LEASE_NODE": held["node"],
            "SLOTBUS_LEASE_SLOT": str(attachment.slot),
            "SLOTBUS_LEASE_SLOTS": str(attachment.count),
            MARKER_VARIABLE: job_name,
        }

    def _files_of(self, ids: Iterable[str]) -> set[DeviceNumber]:
        return {file for one in ids for file in self._files.get(one, ())}

    def _hidden(self, attachment: Attachment) -> list[Device]:
        denied = self.denied(attachment)
        return [self._devices[one] for one, files in self._files.items() if files & denied]

    def _as_seen(self, held: DeviceRecord, hidden: list[Device], index_mode: bool) -> DeviceRecord:
        """A runtime numbers only the cards that it can open, those that nobody manages included."""
        device = self._devices.get(held["id"])
        # A MIG slice has its card's index, which does not name it.
        if device is None or device.kind == "mig" or (number := _number(device)) is None:
            return held
        api = _api(device)
        is_numbered = selector(held).isdecimal() or (index_mode and api == "cuda")
        if api not in ("cuda", "rocm") or not is_numbered:
            return held
        others = {_number(other) for other in hidden if _api(other) == api}
        skipped = sum(other is not None and other < number for other in others)
        return {**held, "selector": str(number - skipped)}


def _number(device: Device) -> int | None:
    """Its place in its runtime's order, which for AMD cards need not be the index."""
    return int(device.selector) if device.selector and device.selector.isdecimal() else device.index


def _api(device: Device) -> str | None:
    return device.api or ("cuda" if device.resource == GPU else None)
