"""Writes the reference of verbs and of settings from the code: `make docs`."""

import json
import re
from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin

from typer.main import get_command

from slotbus.allocator.settings import AllocatorSettings
from slotbus.bus import BusSettings
from slotbus.cli import options
from slotbus.cli.app import build_app
from slotbus.client.identity import ClientSettings
from slotbus.gateway.settings import GatewaySettings
from slotbus.messages import PoolSettings
from slotbus.reporter.settings import ReporterSettings
from slotbus.runtime.service import ServiceSettings
from slotbus.table.settings import TableSettings

DOCS = Path(__file__).parents[2] / "docs"
_NOTICE = "<!-- Written by `make docs` from the code. Change that, and not this page. -->\n\n"
_SHARED_FLAGS = ("--kafka", "--prefix", "--config", "--json")
_MIB = 1024 * 1024

SECTIONS = {
    ClientSettings: "For the command line and the Python and JVM clients.",
    ReporterSettings: "For `reporter`, and the one that `up` or `join` runs. [Drivers](drivers.md) "
    "explains what a machine offers, and [The reporter](reporter.md) how it runs jobs.",
    AllocatorSettings: "See [Disk](operations.md#disk) and [Backup](operations.md#backup).",
    TableSettings: "See [The slot table](slot-table.md).",
    GatewaySettings: "See [Gateway](gateway.md).",
}
# These are read from the environment alone.
VARIABLES = {
    "SLOTBUS_CONFIG": ("`~/.config/slotbus/config.toml`", "The settings file"),
    "SLOTBUS_LOG_LEVEL": ("`info`", "What services log: `debug`, `info`, `warning` or `error`"),
    "SLOTBUS_LOG_FORMAT": ("`logfmt`", "How services log: `logfmt` or `json`"),
    "SLOTBUS_MAVEN_URL": ("Maven Central", "Where the local Kafka's jars are fetched from"),
    "SLOTBUS_CONTAINER_ENGINE": ("Podman, or else Docker", "What runs a job that has `--image`"),
    "SLOTBUS_INDEX_MODE": ("", "`1` is the same as `--index-mode`"),
}


def pages():
    return {DOCS / "verbs.md": _NOTICE + _verbs(), DOCS / "settings.md": _NOTICE + _settings()}


def _verbs():
    root = get_command(build_app())
    panels = {panel: {} for panel in options.PANELS}
    for name, verb in _subcommands(root).items():
        panels[verb.rich_help_panel][name] = verb
    parts = [
        "# Reference of verbs",
        "Every verb of `slotbus`, with every option. `slotbus VERB --help` prints the same. "
        "[The command line](command-line.md) explains sizes, times and exit statuses.",
    ]
    for panel, verbs in panels.items():
        rows = [(f"[`{name}`](#{name})", _summary(verb)) for name, verb in verbs.items()]
        parts.append(_table((panel, "Does"), rows))
    shared = {p.opts[0]: p for p in root.commands["nodes"].params if p.opts[0] in _SHARED_FLAGS}
    parts += ["## Common options", _options_table(shared.values())]
    for panel, verbs in panels.items():
        parts.append(f"## {panel}")
        for name, verb in verbs.items():
            parts += _verb(name, verb, {(flag, p.help) for flag, p in shared.items()})
    return "\n\n".join(parts) + "\n"


def _subcommands(group):
    commands = getattr(group, "commands", {})
    return {name: verb for name, verb in sorted(commands.items()) if not verb.hidden}


def _summary(verb):
    return _prose(verb.help.partition("\n\n")[0])


def _verb(name, verb, shared):
    params = [param for param in verb.params if not param.hidden]
    common = [param for param in params if (param.opts[0], param.help) in shared]
    own = [param for param in params if param not in common]
    usage = ["slotbus", name]
    usage += ["[OPTIONS]"] * any(not _is_argument(param) for param in params)
    usage += [_spelling(param) for param in params if _is_argument(param)]
    parts = [f"### {name}", f"    {' '.join(usage)}", *map(_prose, verb.help.split("\n\n"))]
    if described := [param for param in own if param.help or not _is_argument(param)]:
        parts.append(_options_table(described))
    if common:
        flags = ", ".join(f"`{param.opts[0]}`" for param in common)
        parts.append(f"[Common options](#common-options): {flags}.")
    for word, subcommand in _subcommands(verb).items():
        parts += _verb(f"{name} {word}", subcommand, shared)
    return parts


def _is_argument(param):
    return param.param_type_name == "argument"


def _spelling(param):
    if _is_argument(param):
        word = param.metavar or param.name.upper() + "..." * (param.nargs == -1)
        return word if param.required or word.startswith("[") else f"[{word}]"
    flags = ", ".join([*param.opts, *param.secondary_opts])
    if param.is_flag:
        return flags
    return f"{flags} {param.metavar or _value_name(param.type_descriptor.annotation)}"


def _value_name(kind):
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if isinstance(kind, EnumType):
        return "|".join(choice.value for choice in kind)
    return {int: "N", float: "N", Path: "PATH"}.get(kind, "TEXT")


def _options_table(params):
    return _table(("Option", "Meaning"), [(f"`{_spelling(p)}`", _meaning(p)) for p in params])


def _meaning(param):
    sentences = [_prose(param.help or "")]
    said = sentences[0].lower()
    if param.required and not _is_argument(param):
        sentences.append("Required.")
    if getattr(param, "multiple", False) and "repeat" not in said:
        sentences.append("May be repeated.")
    if param.default is True:
        sentences.append(f"Default: `{param.opts[0]}`.")
    elif str(param.default) not in ("None", "False", "") and "default" not in said:
        sentences.append(f"Default: `{param.default}`.")
    if param.envvar and param.envvar.lower() not in said:
        sentences.append(f"Variable: `{param.envvar}`.")
    return " ".join(filter(None, sentences))


def _settings():
    parts = [
        "# Reference of settings",
        "Every setting, with its default. [Configuration](configuration.md) explains where to put "
        "them. Each but the pool's is also a variable: `gpu_count` is `SLOTBUS_GPU_COUNT`. A name "
        "that ends in `_s` takes seconds. An empty default means that it is not set.",
        "## The connection",
        "At the top of the file, for every service, verb and client. "
        "[Security](security.md#connecting) explains TLS and SASL.",
        _fields_table(BusSettings.model_fields),
    ]
    of_any_service = ServiceSettings.model_fields
    for model, introduction in SECTIONS.items():
        own = {name: f for name, f in model.model_fields.items() if name not in of_any_service}
        parts += [f"## [{model.section}]", introduction, _fields_table(own)]
    variables = [(f"`{name}`", *row) for name, row in VARIABLES.items()]
    parts += [
        "## Every service",
        "In the section of the reporter, allocator, table or gateway. "
        "See [Monitoring](monitoring.md).",
        _fields_table(of_any_service),
        "## The pool",
        "These are in no file. `slotbus pool` shows them, and `slotbus pool NAME=VALUE` sets one.",
        _fields_table(PoolSettings.model_fields),
        "## Other variables",
        "These have no place in the file. "
        "[The variables that a job gets](running-jobs.md#the-jobs-environment) are listed apart.",
        _table(("Variable", "Default", "Meaning"), variables),
    ]
    return "\n\n".join(parts) + "\n"


def _fields_table(fields):
    rows = [(f"`{name}`", _default(name, f), _description(f)) for name, f in fields.items()]
    return _table(("Setting", "Default", "Meaning"), rows)


def _default(name, field):
    value = field.default
    if field.default_factory or value in (None, "", [], {}):
        return ""
    if isinstance(value, int) and value and value % _MIB == 0 and not name.endswith("_s"):
        return f"`{value // _MIB}m`"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def _description(field):
    text = _prose(field.description or "")
    if get_origin(field.annotation) is Literal:
        text += f". One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}"
    return text


def _prose(text):
    """Help is plain text, apart from what it puts in backquotes."""
    parts = " ".join(text.replace("\\[", "[").split()).split("`")
    parts[::2] = [re.sub(r"([<*\[$])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _table(headings, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headings, *rows)]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
