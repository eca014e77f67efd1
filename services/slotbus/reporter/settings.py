"""The reporter's settings, beside those that describe the machine."""

import socket
from pathlib import Path

from pydantic import Field

from slotbus.devices.settings import MachineSettings
from slotbus.isolation import Mode
from slotbus.messages.limits import MAX_NAME_LENGTH
from slotbus.runtime.service import ServiceSettings


class ReporterSettings(MachineSettings, ServiceSettings):
    section = "reporter"

    node: str = Field(default_factory=socket.gethostname, min_length=1, max_length=MAX_NAME_LENGTH)
    state_dir: Path | None = Field(None, description="None: one for each pool and node name")
    isolation: Mode = "auto"
    cgroup_parent: Path | None = Field(None, description="None: the reporter's own cgroup")
    kill_grace_s: float = Field(10, ge=0, le=86_400, description="From SIGTERM to SIGKILL")
    stuck_after_s: float = Field(10, gt=0, le=86_400, description="From SIGKILL to quarantine")
