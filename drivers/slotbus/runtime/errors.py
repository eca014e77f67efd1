"""Errors that are shown to people as one line, with no traceback."""


class SlotbusError(Exception):
    """A failure whose text tells a person what happened and what to do; no traceback is needed."""


class ConfigError(SlotbusError):
    """A setting or a file that a user wrote is not valid."""
