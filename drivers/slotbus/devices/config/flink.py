"""A node from a TaskManager's configuration."""

import re
from collections.abc import Sequence
from pathlib import Path

from slotbus.devices.config.flink_files import read_entries
from slotbus.devices.config.flink_memory import task_memory
from slotbus.devices.config.spec import (
    FLINK_GPU_FACTORY,
    DriverSpec,
    Entries,
    NodeSpec,
    ResourceEntry,
    file_in,
)
from slotbus.resources import GPU, SIZE_FIELDS, UNIT, ResourceError, to_units
from slotbus.runtime.errors import ConfigError

_SLOTS = ("taskmanager.numberOfTaskSlots",)
_CORES = (
    "taskmanager.cpu.cores",
    "kubernetes.taskmanager.cpu.amount",
    "kubernetes.taskmanager.cpu",
    "yarn.containers.vcores",
    "mesos.resourcemanager.tasks.cpus",
)
_GPU_COUNTS = ("taskmanager.resources.gpu.count", "mesos.resourcemanager.tasks.gpus")


def read_flink(path: Path | None, properties: Sequence[str]) -> NodeSpec:
    entries = Entries(read_entries(_file(path)) if path else [])
    for text in properties:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise ConfigError(f"-D {text!r} is not KEY=VALUE")
        entries.override(ResourceEntry(key, value, "-D"))
    spec = NodeSpec()
    if slots := entries.get(*_SLOTS):
        spec.slots = slots.integer(least=1)
    _read_cpu(entries, spec)
    for name, (size, entry) in task_memory(entries).items():
        spec.set_amount(name, size, entry.origin)
    _read_external_resources(entries, spec)
    for driver in spec.drivers.values():
        if path and driver.name == FLINK_GPU_FACTORY:
            # Flink's start scripts set FLINK_HOME to the folder above conf/; nothing does here.
            driver.params.setdefault("flink-home", str(_file(path).absolute().parent.parent))
    return spec


def _file(path: Path) -> Path:
    if all((path / name).exists() for name in ("config.yaml", "flink-conf.yaml")):
        raise ConfigError(
            f"{path} has both config.yaml and flink-conf.yaml, and Flink's releases differ in "
            "which they read; name the file"
        )
    return file_in(path, "config.yaml", "flink-conf.yaml")


def _read_cpu(entries: Entries, spec: NodeSpec) -> None:
    for entry in filter(None, (entries.get(key) for key in (*_CORES, *_SLOTS))):
        if entry.key != _CORES[0] and re.fullmatch(r"-1(\.0)?|0(\.0)?", entry.text):
            continue  # how the container settings say "not set"
        try:
            spec.set_amount("cpu", to_units(entry.text), entry.origin)
        except ResourceError as error:
            raise entry.error(error) from None
        return


def _read_external_resources(entries: Entries, spec: NodeSpec) -> None:
    listing = entries.get("external-resources", "external-resource.list")
    names = _names(listing) if listing else []
    if names == ["none"] and listing:
        names = []
        spec.set_amount(GPU, 0, listing.origin)
    for name in dict.fromkeys([GPU, *names]):
        _read_resource(entries, spec, name, listing if name in names else None)
    for key, entry in entries.under("external-resource.").items():
        if key.endswith(".amount") and ".param." not in key and key[:-7] not in names:
            spec.notes.append(f"{entry.origin}: ignored, as external-resources lacks {key[:-7]}")


def _read_resource(
    entries: Entries, spec: NodeSpec, name: str, listing: ResourceEntry | None
) -> None:
    prefix = f"external-resource.{name}."
    keys = [f"{prefix}amount"] * bool(listing) + list(_GPU_COUNTS) * (name == GPU)
    amounts = [entry for key in keys if (entry := entries.get(key))]
    counts = [max(0, one.integer(None if one.key.startswith(prefix) else 0)) for one in amounts]
    for entry, count in zip(amounts, counts, strict=True):
        if count != counts[0]:
            first = amounts[0]
            raise entry.error(f"{count}, but {first.key} at {first.where} is {first.text}")
        spec.set_amount(name, count * UNIT, entry.origin)
    if listing is None:
        return
    if not amounts:
        spec.notes.append(f"{listing.origin}: {name} is left out, as {prefix}amount is not set")
        spec.set_amount(name, 0, listing.origin)
    elif factory := entries.get(f"{prefix}driver-factory.class"):
        params = {key: entry.text for key, entry in entries.under(f"{prefix}param.").items()}
        spec.drivers[name] = DriverSpec(factory.text, params, factory.origin)


def _names(listing: ResourceEntry) -> list[str]:
    text = listing.text
    if "," in text and not text.startswith("["):
        raise listing.error(f"Flink reads {text!r} as one name; separate names with ';'")
    names = [name.strip(" \t'\"") for name in re.split("[;,]", text.strip("[]"))]
    for name in set(names) & {"cpu", *SIZE_FIELDS}:
        raise listing.error(f"{name} cannot be an external resource")
    return [name for name in names if name]
