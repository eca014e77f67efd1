from pydantic import Field

from slotbus.messages.nodes import NODE_TIMEOUT_S
from slotbus.runtime.service import ServiceSettings


class TableSettings(ServiceSettings):
    section = "table"

    node_timeout_s: float = Field(
        NODE_TIMEOUT_S, ge=1, le=3600, description="A node is silent after this long unheard"
    )
    session_timeout_s: float = Field(
        6.0,  # the least that a stock broker accepts
        ge=1,
        le=300,
        description="Others take a dead worker's partitions after this long",
    )
