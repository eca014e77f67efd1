"""AMD cards from the JSON of `rocm-smi`, run now or saved earlier."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from slotbus.devices.drivers.tools import Params, pci_folder, run_tool
from slotbus.devices.framework import DriverError, ExternalResourceDriverFactory
from slotbus.devices.host import text_or_empty
from slotbus.devices.readings import (
    DeviceFile,
    ProcessReading,
    Reading,
    SurveyingDriver,
    known,
    pci_address,
    present,
    whole,
)
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.text_files import read_text

DRM_MAJOR = 226
_QUERIES = (
    *("--showid", "--showuniqueid", "--showproductname", "--showbus", "--showuse", "--showtemp"),
    *("--showdriverversion", "--showtoponuma", "--showmeminfo", "vram", "--json"),
)


def find_tool() -> str | None:
    return shutil.which("rocm-smi") or shutil.which("rocm-smi", path=_rocm_home() / "bin")


class RocmSmiDriver(SurveyingDriver):
    interval_s = 30.0

    def __init__(self, params: Params) -> None:
        self._tool = str(params.path("path") or find_tool() or "rocm-smi")
        self._file = params.path("json-file")
        self._root = params.path("root") if self._file else params.root

    def survey(self, resource: str, amount: int | None) -> list[Reading]:
        if self._file:
            try:
                return parse_json(read_text(self._file), None, self._root)
            except DriverError as error:
                raise ConfigError(f"{self._file}: {error}") from None
        output = run_tool([self._tool, *_QUERIES])
        if "{" not in output.text:  # one unsupported query fails it, yet the rest is printed
            raise DriverError(output.complaint)
        version = re.match(r"\d+(\.\d+)*", text_or_empty(_rocm_home() / ".info/version"))
        return parse_json(output.text, version[0] if version else None, self._root)


def parse_json(text: str, rocm_version: str | None, root: Path | None) -> list[Reading]:
    document = _document(text)
    system = _facts(document.get("system"))
    cards = {
        int(name[4:]): _facts(facts)
        for name, facts in document.items()
        if re.fullmatch(r"card\d{1,6}", name)
    }
    if not cards and document and not system:
        raise DriverError("not the output of `rocm-smi --json`: it has no card0")
    # The runtime counts cards in the kernel's node order, which rocm-smi's numbers need not follow.
    order = sorted(cards, key=lambda index: (whole(cards[index].get("node id")) or 0, index))
    readings = [_card(index, system | cards[index], rocm_version, root) for index in order]
    ids = [reading.id for reading in readings]
    for position, (index, reading) in enumerate(zip(order, readings, strict=True)):
        if ids.count(reading.id) > 1:  # the partitions of one card
            reading = replace(reading, id=f"amd-card{index}", files=())
        has_uuid = reading.id.startswith("GPU-")
        readings[position] = replace(reading, selector=None if has_uuid else str(position))
    return readings


def _document(text: str) -> dict[str, Any]:
    """Warnings may come around the JSON."""
    start = re.search(r'\{\s*["}]', text)
    if not start:
        first = " ".join(text.split())[:120] or "nothing"
        raise DriverError(f"not the output of `rocm-smi --json`; it has: {first}")
    try:
        document: dict[str, Any] = json.JSONDecoder(strict=False).raw_decode(text, start.start())[0]
    except (ValueError, RecursionError) as error:
        raise DriverError(f"the JSON of rocm-smi is broken or cut short: {error}") from None
    return document


def _facts(section: object) -> dict[str, str]:
    """Releases differ in the case of their keys."""
    pairs = section.items() if isinstance(section, dict) else ()
    return {key.strip().lower(): text for key, value in pairs if (text := known(value))}


def _card(index: int, facts: Mapping[str, str], version: str | None, root: Path | None) -> Reading:
    names = (facts.get(key, "") for key in ("card series", "device name", "card model"))
    model = next((name for name in names if name and not name.startswith("0x")), None)
    pci = pci_address(facts.get("pci bus", "").partition(" ")[0])
    unique = re.fullmatch(r"(?:0x)?0*([1-9a-f][\da-f]{0,15})", facts.get("unique id", "").lower())
    render = _render_minor(root, pci)
    heat = (whole(value) for key, value in facts.items() if key.startswith("temperature"))
    return Reading(
        id=f"GPU-{unique[1]:0>16}" if unique else f"amd-{pci or f'card{index}'}",
        index=index,
        minor=render,
        model=model,
        memory=whole(facts.get("vram total memory (b)")) or None,
        pci=pci,
        numa=whole(facts.get("(topology) numa node")),
        api="rocm",
        attributes=present(
            vendor="AMD",
            model=model and _short_model(model),
            pci_device=facts.get("device id") or facts.get("gpu id"),
            architecture=facts.get("gfx version"),
            driver_version=facts.get("driver version"),
            api="ROCm",
            api_version=version,
        ),
        files=() if render is None else (DeviceFile(DRM_MAJOR, render),),
        utilization=whole(facts.get("gpu use (%)")),
        memory_used=whole(facts.get("vram total used memory (b)")),
        temperature=next(heat, None),
        processes=_processes(root, whole(facts.get("guid"))),
    )


def _short_model(name: str) -> str:
    """`MI100` for "Arcturus GL-XL [Instinct MI100]"."""
    found = re.search(r"\b(MI\d+[A-Z]?)\b", name) or re.search(r"\[(.+)\]", name)
    return re.sub(r"^((AMD|Radeon) +)+(?=.*\d)", "", found[1] if found else name)


def _render_minor(root: Path | None, pci: str | None) -> int | None:
    nodes = sorted(pci_folder(root, pci).glob("drm/renderD*")) if root and pci else []
    return whole(nodes[0].name.removeprefix("renderD")) if nodes else None


def _processes(root: Path | None, guid: int | None) -> tuple[ProcessReading, ...] | None:
    """rocm-smi lists processes without their cards; the kernel's own table has both."""
    if root is None or guid is None or not (table := root / "sys/class/kfd/kfd/proc").is_dir():
        return None
    return tuple(
        ProcessReading(int(path.parent.name), held)
        for path in sorted(table.glob(f"*/vram_{guid}"))
        if path.parent.name.isdecimal() and (held := whole(text_or_empty(path)))
    )


def _rocm_home() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


class RocmSmiDriverFactory(ExternalResourceDriverFactory):
    def create_external_resource_driver(self, config: Mapping[str, str]) -> RocmSmiDriver:
        return RocmSmiDriver(Params(config, "path", "json-file", "root"))
