"""JSON Schema for every message, so that a program in another language needs nothing of ours.

`python -m slotbus.messages.schema DIR` writes them; importing this does no I/O.
"""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from slotbus.messages import topics
from slotbus.messages.answers import ANSWERS
from slotbus.messages.attachments import Attachments, Payload
from slotbus.messages.commands import COMMANDS
from slotbus.messages.dead_letters import DeadLetter
from slotbus.messages.ledger import Batch, SnapshotManifest, SnapshotSlice
from slotbus.messages.nodes import NodeRow, Progress
from slotbus.messages.requests import CLIENT_MESSAGES
from slotbus.messages.table import SavedNode, Tick
from slotbus.messages.table_inputs import Assignment, Heartbeat
from slotbus.resources import ResourceProfile

MESSAGES: dict[str, dict[str, type]] = {
    topics.REQUESTS: {**CLIENT_MESSAGES},
    topics.COMMANDS: {**COMMANDS},
    topics.MATCHES: {**ANSWERS},
    topics.HEARTBEATS: {"heartbeat": Heartbeat, "tick": Tick},
    topics.TABLE_CHANGELOG: {"saved_node": SavedNode},
    topics.SLOT_TABLE: {"node": NodeRow, "progress": Progress},
    topics.ASSIGNMENTS: {"assignment": Assignment},
    topics.ATTACHMENTS: {"attachments": Attachments},
    topics.PAYLOADS: {"payload": Payload},
    topics.LEDGER: {"batch": Batch},
    topics.SNAPSHOTS: {"slice": SnapshotSlice, "manifest": SnapshotManifest},
    topics.DEAD_LETTERS: {"dead_letter": DeadLetter},
}


class _Generator(GenerateJsonSchema):
    def bytes_schema(self, schema: object) -> JsonSchemaValue:
        return {"description": "msgpack bin, which JSON has no type for"}

    def encode_default(self, dft: Any) -> Any:
        return dft.to_wire() if isinstance(dft, ResourceProfile) else super().encode_default(dft)

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schemas() -> dict[str, dict[str, Any]]:
    """By the message's `type`."""
    found = {}
    for topic, models in MESSAGES.items():
        for kind, model in models.items():
            schema = TypeAdapter(model).json_schema(schema_generator=_Generator)
            # The models fill these two in, but a record must have them.
            schema["required"] = list(dict.fromkeys(["v", "type", *schema.get("required", [])]))
            heading = {"$schema": _Generator.schema_dialect, "$comment": f"Topic: {topic}"}
            found[kind] = heading | schema
    return found


def schema_files() -> dict[str, str]:
    return {f"{kind}.json": json.dumps(body, indent=1) + "\n" for kind, body in schemas().items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "docs/schemas")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in schema_files().items():
        (folder / name).write_text(text)
