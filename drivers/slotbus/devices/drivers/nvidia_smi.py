"""NVIDIA cards from `nvidia-smi -q -x`, `topo -m` and `-L`, run now or saved earlier."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from slotbus.devices.drivers import nvidia
from slotbus.devices.drivers.tools import Params, numa_node, run_tool
from slotbus.devices.drivers.topology import Topology, parse_topology
from slotbus.devices.framework import DriverError, ExternalResourceDriverFactory
from slotbus.devices.readings import (
    BlindError,
    ProcessReading,
    Reading,
    SurveyingDriver,
    known,
    pci_address,
    present,
    size,
    whole,
)
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.text_files import read_text

_START = "<nvidia_smi_log"
_END = "</nvidia_smi_log>"
_LISTED = re.compile(r"(?:MIG (\S+)\s+Device\s+(\d+)|GPU \d+):.*\(UUID: ([^)]+)\)")
_AMPERE_PROCESSORS_PER_SLICE = 14

# The profile and UUID of each slice, by its card's UUID and its own index.
SliceNames = Mapping[tuple[str, int | None], tuple[str, str]]


class NvidiaSmiDriver(SurveyingDriver):
    interval_s = 15.0

    def __init__(self, params: Params) -> None:
        path = params.path("path") or Path("nvidia-smi")
        self._tool = str(path / "nvidia-smi" if params.text("path") and path.is_dir() else path)
        self._xml_file = params.path("xml-file")
        self._topo_file = params.path("topo-file")
        self._is_saved = bool(self._xml_file or self._topo_file)
        # Saved output may be another machine's, so this one's files say nothing about it.
        self._root = params.path("root") if self._is_saved else params.root
        self._topology: tuple[list[str], Topology] = ([], Topology())

    def survey(self, resource: str, amount: int | None) -> list[Reading]:
        return self._saved() if self._is_saved else self._live()

    def _saved(self) -> list[Reading]:
        topology = Topology()
        try:
            if path := self._topo_file:
                topology = parse_topology(read_text(path))
            if path := self._xml_file:
                return topology.applied_to(parse_xml(read_text(path), {}, self._root))
        except DriverError as error:
            raise ConfigError(f"{path}: {error}") from None
        cards = [Reading(f"gpu-{index}", index=index, api="cuda") for index in topology.links]
        return topology.applied_to(cards)

    def _live(self) -> list[Reading]:
        output = run_tool([self._tool, "-q", "-x"])
        if _START not in output.text:  # with one card lost it fails, yet lists the others
            if "No devices were found" in output.text:
                return []
            raise BlindError(output.complaint, nvidia.kernel_cards(self._root or Path("/")))
        names = self._slice_names() if "<mig_device>" in output.text else {}
        readings = parse_xml(output.text, names, self._root)
        ids = [one.id for one in readings if one.kind != "mig"]
        if len(ids) > 1 and ids != self._topology[0]:
            self._topology = ids, Topology()
            with contextlib.suppress(DriverError):  # the cards can be offered without their links
                self._topology = ids, parse_topology(run_tool([self._tool, "topo", "-m"]).text)
        return self._topology[1].applied_to(readings) if len(ids) > 1 else readings

    def _slice_names(self) -> SliceNames:
        output = run_tool([self._tool, "-L"])
        if output.status and not output.text.startswith("GPU"):  # else slices would change ids
            raise DriverError(output.complaint)
        names: dict[tuple[str, int | None], tuple[str, str]] = {}
        card = ""
        for profile, position, uuid in _LISTED.findall(output.text):
            if profile:
                names[card, int(position)] = profile, uuid
            else:
                card = uuid
        return names


def parse_xml(text: str, names: SliceNames, root: Path | None) -> list[Reading]:
    log = _document(text)
    shared = present(
        driver_version=_text(log, "driver_version", "kmd_version"),
        api_version=_text(log, "cuda_version", "cuda_umd_version"),
    )
    readings: list[Reading] = []
    for index, element in enumerate(log.findall("gpu")):
        card = _card(element, index, shared, root)
        if not nvidia.is_gpu(card.id):
            continue
        if any(card.id == other.id for other in readings):  # as in anonymised output
            card = replace(card, id=f"gpu-{index}")
        slices = [
            _slice(one, position, element, card, names, root)
            for position, one in enumerate(element.findall("mig_devices/mig_device"))
        ]
        is_mig = slices or _text(element, "mig_mode/current_mig") == "Enabled"
        readings += nvidia.mig_family(card, slices) if is_mig else [card]
    return readings


def _document(text: str) -> Element:
    """Warnings or a shell's prompt may come before and after the document."""
    start = text.find(_START)
    if start < 0:
        first = " ".join(text.split())[:120] or "nothing"
        raise DriverError(f"not the output of `nvidia-smi -q -x`; it has: {first}")
    body = "".join(text[start:].partition(_END)[:2])
    # nvidia-smi does not escape what it prints of a process's command line.
    body = re.sub(
        r"(?<=<process_name>).*?(?=</process_name>)",
        lambda name: re.sub(r"[<>]", " ", name[0]),
        body,
        flags=re.DOTALL,
    )
    body = re.sub(r"&(?!(amp|lt|gt|quot|apos);)", "&amp;", body)
    body = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", body)
    try:
        return ElementTree.fromstring("\n" * text.count("\n", 0, start) + body)
    except (ParseError, DefusedXmlException) as error:
        raise DriverError(f"the XML of nvidia-smi is broken or cut short: {error}") from None


def _card(element: Element, index: int, shared: Mapping[str, str], root: Path | None) -> Reading:
    model = _text(element, "product_name")
    minor = whole(_text(element, "minor_number"))
    pci = pci_address(_text(element, "pci/pci_bus_id") or element.get("id"))
    architecture = _text(element, "product_architecture")
    card = Reading(
        id=(_text(element, "uuid") or f"gpu-{index}"),
        index=index,
        minor=minor,
        model=model,
        pci=pci,
        numa=numa_node(root, pci) if root else None,
        api="cuda",
        attributes=nvidia.card_attributes(model, architecture=architecture, **shared),
        files=nvidia.card_files(minor),
        utilization=whole(_text(element, "utilization/gpu_util")),
        temperature=whole(_text(element, "temperature/gpu_temp")),
        processes=_processes(element),
    )
    card = _with_memory(card, element)
    if _says(element, "GPU is lost"):
        return replace(card, state="lost", reason="nvidia-smi: GPU is lost")
    fault = _fault(element)
    return replace(card, state="unhealthy", reason=fault) if fault else card


def _with_memory(device: Reading, element: Element) -> Reading:
    # Early drivers had one memory_usage; bar1_memory_usage is never the card's memory.
    total, used = (
        size(_text(element, f"fb_memory_usage/{name}", f"memory_usage/{name}"))
        for name in ("total", "used")
    )
    return replace(device, memory=total or None, memory_used=used)


def _fault(element: Element) -> str | None:
    def is_yes(*paths: str) -> bool:
        return any(_text(element, path) == "Yes" for path in paths)

    action = _text(element, "gpu_recovery_action") or ""
    if re.search("Reset|Reboot|Drain", action):
        return f"the driver asks for: {action}"
    if is_yes("gpu_reset_status/reset_required") or _says(element, "GPU requires reset"):
        return "the card needs a reset"
    if _text(element, "compute_mode") == "Prohibited":
        return "its compute mode is Prohibited"
    counters = [one for one in element.findall("ecc_errors/volatile/*") if "uncorr" in one.tag]
    counters += element.findall("ecc_errors/volatile/double_bit/total")
    return nvidia.memory_fault(
        uncorrected=sum(whole(counter.text) or 0 for counter in counters),
        remap_failed=is_yes("remapped_rows/remapped_row_failure", "ecc_errors/unrepairable_memory"),
        repair_pending=is_yes(
            "remapped_rows/remapped_row_pending",
            "retired_pages/pending_retirement",
            "retired_pages/pending_blacklist",
            "ecc_errors/channel_repair_pending",
            "ecc_errors/tpc_repair_pending",
        ),
    )


def _slice(
    element: Element,
    position: int,
    parent: Element,
    card: Reading,
    names: SliceNames,
    root: Path | None,
) -> Reading:
    instances = _instances(element)
    unlisted = (_profile(element, card), None if None not in instances else f"{card.id}/{position}")
    profile, uuid = names.get((card.id, whole(_text(element, "index"))), unlisted)
    found = _with_memory(nvidia.mig_slice(card, uuid, instances, profile, root), element)
    return replace(found, processes=_processes(parent, instances))


def _profile(element: Element, card: Reading) -> str | None:
    """The XML names no profile. On Ampere it follows from the slice's size."""
    processors = whole(_text(element, "device_attributes/shared/multiprocessor_count"))
    memory = size(_text(element, "fb_memory_usage/total"))
    is_ampere = card.attributes.get("model") in ("A100", "A800", "A30")
    if not (is_ampere and processors and memory and card.memory):
        return None
    eighths = math.ceil(8 * memory / card.memory)
    gigabytes = round(eighths * math.ceil(card.memory / 2**30) / 8)
    return f"{processors // _AMPERE_PROCESSORS_PER_SLICE}g.{gigabytes}gb"


def _processes(
    card: Element, instances: tuple[int | None, int | None] | None = None
) -> tuple[ProcessReading, ...] | None:
    table = card.find("processes")
    table = card.find("compute_processes") if table is None else table
    if table is None or (table.text or "").strip() not in ("", "None"):
        return None
    return tuple(
        ProcessReading(pid, size(_text(one, "used_memory")), _text(one, "process_name") or "")
        for one in table.findall("process_info")
        if (pid := whole(_text(one, "pid"))) is not None and instances in (None, _instances(one))
    )


def _instances(element: Element) -> tuple[int | None, int | None]:
    return whole(_text(element, "gpu_instance_id")), whole(_text(element, "compute_instance_id"))


def _says(card: Element, words: str) -> bool:
    return any(words in (one.text or "") for one in card.iter() if one.tag != "process_name")


def _text(element: Element, *paths: str) -> str | None:
    return next(filter(None, (known(element.findtext(path, "")) for path in paths)), None)


class NvidiaSmiDriverFactory(ExternalResourceDriverFactory):
    def create_external_resource_driver(self, config: Mapping[str, str]) -> NvidiaSmiDriver:
        return NvidiaSmiDriver(Params(config, "path", "xml-file", "topo-file", "root"))
