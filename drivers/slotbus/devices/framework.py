"""The driver interface, after Flink's external resource framework (FLIP-108)."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Self

from slotbus.runtime.errors import SlotbusError


class DriverError(SlotbusError):
    """A driver cannot see its devices now. It will be asked again."""


class ExternalResourceInfo:
    """One device, as text properties. A property that is not known is absent."""

    def __init__(self, properties: Mapping[str, object] | None = None, /, **more: object) -> None:
        given = {**(properties or {}), **more}
        self._properties = {key: str(value) for key, value in given.items() if value is not None}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Self:
        """Builds the typed view in a job. Override it if you change `__init__`."""
        return cls(properties)

    def get_property(self, key: str) -> str | None:
        return self._properties.get(key)

    def get_keys(self) -> Iterable[str]:
        return self._properties.keys()

    @property
    def properties(self) -> dict[str, str]:
        values = {key: self.get_property(key) for key in self.get_keys()}
        return {str(key): str(value) for key, value in values.items() if value is not None}

    def _whole(self, key: str) -> int | None:
        text = self.get_property(key) or ""
        return int(text) if text.isdecimal() else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ExternalResourceInfo):
            return NotImplemented
        return self.properties == other.properties

    def __hash__(self) -> int:
        return hash(frozenset(self.properties.items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.properties!r})"


class GPUInfo(ExternalResourceInfo):
    """A card or a MIG slice."""

    @property
    def id(self) -> str | None:
        return self.get_property("id")

    @property
    def index(self) -> int | None:
        """The machine's number for the card. In a job, CUDA numbers the visible cards from 0."""
        return self._whole("index")

    @property
    def minor(self) -> int | None:
        return self._whole("minor")

    @property
    def model(self) -> str | None:
        return self.get_property("model")

    @property
    def memory(self) -> int | None:
        return self._whole("memory")


class OpenCLInfo(ExternalResourceInfo):
    """An OpenCL device: `get_platforms()[platform_index].get_devices()[device_index]`."""

    @property
    def platform_index(self) -> int | None:
        return self._whole("platform_index")

    @property
    def device_index(self) -> int | None:
        return self._whole("device_index")


class ExternalResourceDriver(ABC):
    """Finds the devices of one resource. Calls come from one thread, under a time limit."""

    interval_s: float | None = 30.0
    """How often to ask again. None means once per start."""

    @abstractmethod
    def retrieve_resource_info(self, amount: int | None) -> Iterable[ExternalResourceInfo]:
        """One info for each device. `amount` is the configured number, or None for all."""


class ExternalResourceDriverFactory(ABC):
    @abstractmethod
    def create_external_resource_driver(self, config: Mapping[str, str]) -> ExternalResourceDriver:
        """`config` holds this resource's own parameters and no others."""
