"""Work that libraries do as they load, and that a verb has no use for.

These lean on private names. Where a version lacks the name, the verb is only slower.
"""

import dataclasses
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_PLUGIN_LOADER = "pydantic.plugin._loader"
_WITH_MANY_DATACLASSES = ("aiokafka", "annotated_types", "pydantic", "typer")


def compile_dataclasses_on_use() -> None:
    """Before 3.13, Python compiles each method of each dataclass apart: a tenth of a verb's time.

    These libraries define some 60, and a verb calls few of their methods.
    """
    if (compile_method := vars(dataclasses).get("_create_fn")) is None:
        return

    def method_for(name: str, *source: Any, **scope: Any) -> Any:
        module = (scope.get("globals") or {}).get("__name__", "")
        if module.partition(".")[0] not in _WITH_MANY_DATACLASSES:
            return compile_method(name, *source, **scope)
        compiled = functools.cache(lambda: compile_method(name, *source, **scope))

        def method(*arguments: Any, **named: Any) -> Any:
            return compiled()(*arguments, **named)

        method.__name__ = name
        return method

    vars(dataclasses)["_create_fn"] = method_for


def skip_pydantic_plugins() -> None:
    """To look for them, pydantic loads importlib.metadata and reads every installed package.

    Its own switch for this is a variable, which jobs would inherit, and it loads that module still.
    """
    if _PLUGIN_LOADER in sys.modules:
        return

    def from_real_loader(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        del sys.modules[_PLUGIN_LOADER]
        return getattr(importlib.import_module(_PLUGIN_LOADER), name)

    loader = sys.modules[_PLUGIN_LOADER] = ModuleType(_PLUGIN_LOADER)
    vars(loader).update(get_plugins=tuple, __getattr__=from_real_loader)
