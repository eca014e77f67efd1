"""Work that libraries do as they load, and that a verb has no use for.

These lean on private names. Where a version of Python lacks one, the verb is only slower; aiokafka
is pinned to one minor version.
"""

import dataclasses
import functools
import importlib
import importlib.util
import sys
import typing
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


def load_kafka_clients_on_use() -> None:
    """aiokafka loads its consumer and producer at once, and a verb that looks seldom needs them."""
    if "aiokafka" not in sys.modules:
        _stand_in_for("aiokafka.consumer", "AIOKafkaConsumer")
        _stand_in_for("aiokafka.producer", "AIOKafkaProducer")


def _stand_in_for(module: str, class_name: str) -> None:
    """A package with only that class, which gives way to the real one when the class is called.

    The modules in it can be imported as ever. The class is no good for `isinstance`, or as a base.
    """
    stand_in = sys.modules[module] = ModuleType(module)
    library, _, folder = module.partition(".")
    found = importlib.util.find_spec(library)
    places = found and found.submodule_search_locations
    stand_in.__path__ = [f"{place}/{folder}" for place in places or ()]

    def make_real(_class: type, *arguments: Any, **named: Any) -> Any:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]
        return getattr(importlib.import_module(module), class_name)(*arguments, **named)

    setattr(stand_in, class_name, type(class_name, (), {"__new__": make_real}))


def compile_each_annotation_once() -> None:
    """pydantic has some thousand annotations as text, and `typing` compiles each repeat anew."""
    vars(typing)["compile"] = functools.cache(compile)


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
