"""The default for `gpu`."""

from collections.abc import Mapping

from slotbus.devices.framework import ExternalResourceDriverFactory
from slotbus.devices.readings import Reading, SurveyingDriver


class AutoDriver(SurveyingDriver):
    def survey(self, resource: str, amount: int | None) -> list[Reading]:
        return [Reading(f"{resource}-{i}", index=i, kind="logical") for i in range(amount or 0)]


class AutoDriverFactory(ExternalResourceDriverFactory):
    def create_external_resource_driver(self, config: Mapping[str, str]) -> AutoDriver:
        return AutoDriver()
