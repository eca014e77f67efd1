"""Gathers the verbs into one command."""

import importlib
import os
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from slotbus.cli import options, startup, verbs


class _Verbs(TyperGroup):
    """Lists the verbs as plain text, since loading typer's panels doubles the time of --help."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        markup = self.rich_markup_mode
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)
        self.rich_markup_mode = markup

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, verb, rest = super().resolve_command(ctx, args)
        if verb:
            _hide_types_of_flags(ctx, verb)
        return name, verb, rest

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {panel: [] for panel in options.PANELS}
        for name, verb in self.commands.items():
            if not verb.hidden:
                summary = (verb.help or "").partition("\n\n")[0]
                panel = getattr(verb, "rich_help_panel", None)
                panels.setdefault(panel if isinstance(panel, str) else "Other", []).append(
                    (name, summary)
                )
        for panel, rows in panels.items():
            with formatter.section(panel):
                formatter.write_dl(rows)


def _hide_types_of_flags(ctx: Any, verb: Any) -> None:
    """Typer's help puts `<bool>` after a flag, which reads as if it took a value."""
    for option in verb.get_params(ctx):
        if getattr(option, "is_flag", False):
            option.metavar = ""
    for inner in getattr(verb, "commands", {}).values():
        _hide_types_of_flags(ctx, inner)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"slotbus {version('slotbus')}")
        raise typer.Exit


def _before_any_verb(
    kafka: options.Kafka = None,
    prefix: options.Prefix = None,
    config: options.Config = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Slotbus hands out GPUs: leases on exact devices, over Apache Kafka."""
    for name, value in (("SLOTBUS_KAFKA", kafka), ("SLOTBUS_PREFIX", prefix)):
        if value is not None:
            os.environ[name] = value


def build_app(quick_verb: str | None = None) -> typer.Typer:
    """With every verb, or with only the module of this one."""
    app = typer.Typer(
        name="slotbus",
        cls=_Verbs,
        callback=_before_any_verb,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [startup.QUICK_VERBS[quick_verb]] if quick_verb else _verb_modules():
        app.add_typer(importlib.import_module(f"{verbs.__name__}.{name}").app)
    return app


def _verb_modules() -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(verbs.__path__)]
