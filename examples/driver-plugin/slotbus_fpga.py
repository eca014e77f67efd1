"""A Slotbus driver for the boards of Linux's FPGA manager.

pip install ./examples/driver-plugin      # where slotbus is installed
slotbus reporter --driver fpga=fpga-manager
slotbus run --resource fpga=1 -- python -m slotbus_fpga
"""

from collections.abc import Mapping
from pathlib import Path

from slotbus.devices import (
    DriverError,
    ExternalResourceDriver,
    ExternalResourceDriverFactory,
    ExternalResourceInfo,
    get_external_resource_infos,
)


class FpgaInfo(ExternalResourceInfo):
    @property
    def folder(self) -> Path:
        return Path(self.properties["folder"])


class FpgaDriver(ExternalResourceDriver):
    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs

    def retrieve_resource_info(self, amount: int | None) -> list[FpgaInfo]:
        if not self._sysfs.is_dir():
            raise DriverError(f"{self._sysfs} is missing; is the kernel module loaded?")
        return [_board(folder) for folder in sorted(self._sysfs.glob("fpga*"))[:amount]]


def _board(folder: Path) -> FpgaInfo:
    state = (folder / "state").read_text().strip()
    health = {"state": "unhealthy", "reason": state} if "error" in state else {}
    model = (folder / "name").read_text().strip()
    return FpgaInfo(health, id=folder.name, model=model, folder=folder)


class FpgaDriverFactory(ExternalResourceDriverFactory):
    def create_external_resource_driver(self, config: Mapping[str, str]) -> FpgaDriver:
        return FpgaDriver(Path(config.get("sysfs", "/sys/class/fpga_manager")))


if __name__ == "__main__":
    for board in get_external_resource_infos("fpga", FpgaInfo):
        print(board.get_property("model"), "at", board.folder)
