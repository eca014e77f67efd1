"""The keys in Flink's two file formats."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from slotbus.devices.config.spec import ResourceEntry
from slotbus.runtime.errors import ConfigError
from slotbus.runtime.text_files import read_text

_OURS = ("taskmanager.", "external-resource", "mesos.resourcemanager.tasks.")
_MAX_DEPTH = 16


def read_entries(path: Path) -> list[ResourceEntry]:
    """`flink-conf.yaml` is not YAML. Under another name, a file is read as whichever it is."""
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    is_nested = re.search(r"^[^\s#:][^#:]*:\s*(#.*)?\n(\s*(#.*)?\n)*\s+[^\s#]", text, re.MULTILINE)
    if path.name == "flink-conf.yaml" and not is_nested:
        return list(_flat_entries(text, path))
    try:
        root = yaml.compose(re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if not is_nested or (path.name == "flink-conf.yaml" and not _nests_ours(text)):
            return list(_flat_entries(text, path))
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise ConfigError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        list(_flat_entries(text, path))
        raise ConfigError(f"{path}:{root.start_mark.line + 1}: expected lines of `key: value`")
    return list(_nested_entries(root, "", path, 0)) if root else []


def _nests_ours(text: str) -> bool:
    return bool(re.search(r"^\s*(taskmanager|external-resource):\s*$", text, re.MULTILINE))


def _flat_entries(text: str, path: Path) -> Iterator[ResourceEntry]:
    for number, raw in enumerate(text.split("\n"), start=1):
        line = raw.partition("#")[0].strip()
        match = re.fullmatch(r"([^\s:=]+)\s*:(?:\s+(.*))?", line)
        if match:
            value = match[2] or ""
            is_quoted = re.fullmatch(r"""(["'])[^"']*\1""", value)
            yield ResourceEntry(
                match[1], value[1:-1].strip() if is_quoted else value, f"{path}:{number}"
            )
        elif line.startswith(_OURS):  # Flink would skip it, and start with the wrong resources
            raise ConfigError(f"{path}:{number}: {line!r} is not `key: value`, with the space")


def _nested_entries(node: yaml.Node, key: str, path: Path, depth: int) -> Iterator[ResourceEntry]:
    where = f"{path}:{node.start_mark.line + 1}"
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{where}: nested more than {_MAX_DEPTH} levels deep")
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                continue
            inner = key if name.value == "<<" else f"{key}.{name.value.strip()}".lstrip(".")
            yield from _nested_entries(child, inner, path, depth + 1)
    elif isinstance(node, yaml.SequenceNode):
        items = (item.value for item in node.value if isinstance(item, yaml.ScalarNode))
        yield ResourceEntry(key, ";".join(items), where)
    elif (
        re.fullmatch(r"[\w.-]+[:=]\S+", node.value)
        and f"{key}.".startswith(_OURS)
        and _starts_line(node)
    ):
        raise ConfigError(f"{where}: {node.value!r} is not `key: value`, with the space")
    else:
        yield ResourceEntry(key, "" if node.tag.endswith(":null") else node.value.strip(), where)


def _starts_line(node: yaml.Node) -> bool:
    """There, a key was more likely meant than a value."""
    mark = node.start_mark
    return not (mark.buffer or "")[mark.pointer - mark.column : mark.pointer].strip()
