"""Reading a node's description from Flink's, YARN's, Mesos's and our own formats."""

from pydantic import ValidationError

from slotbus.devices.config.own import apply_settings
from slotbus.devices.config.spec import DriverSpec, NodeSpec
from slotbus.devices.settings import MachineSettings
from slotbus.messages.codec import describe
from slotbus.runtime.errors import ConfigError

__all__ = ["DriverSpec", "NodeSpec", "load_spec"]


def load_spec(settings: MachineSettings) -> NodeSpec:
    """Resource by resource, our own settings win over Flink's file, and that over YARN's."""
    spec = NodeSpec()
    # A reporter that reads neither format does without their parsers.
    if settings.yarn_site:
        from slotbus.devices.config.yarn import read_yarn

        spec.overlay(read_yarn(settings.yarn_site))
    if settings.flink_conf or settings.flink_properties:
        from slotbus.devices.config.flink import read_flink

        spec.overlay(read_flink(settings.flink_conf, settings.flink_properties))
    try:
        apply_settings(spec, settings)
    except ValidationError as error:
        raise ConfigError(f"resources: {describe(error)}") from None
    return spec
