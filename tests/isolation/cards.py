"""A driver whose cards a test lists in a JSON file, which it may change at any time."""

import json
from pathlib import Path

from slotbus.devices.framework import ExternalResourceDriver, GPUInfo


class Cards(ExternalResourceDriver):
    interval_s = 0.2

    def __init__(self, path):
        self._path = Path(path)

    def retrieve_resource_info(self, amount):
        return [GPUInfo(card) for card in json.loads(self._path.read_text())]


class Factory:
    def create_external_resource_driver(self, config):
        return Cards(config["file"])
