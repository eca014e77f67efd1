"""Validators for typed maps of plain values, made in a tenth of the time that pydantic takes.

A verb meets a dozen kinds of decision, and making their validators would outlast reading them.
"""

import functools
from types import NoneType, UnionType
from typing import Any, Literal, NotRequired, TypeVar, Union, cast, get_args, get_origin

from pydantic_core import CoreSchema, SchemaValidator, core_schema
from typing_extensions import is_typeddict

T = TypeVar("T")

_SCALARS: dict[object, CoreSchema] = {
    Any: core_schema.any_schema(),
    bool: core_schema.bool_schema(),
    bytes: core_schema.bytes_schema(),
    float: core_schema.float_schema(),
    int: core_schema.int_schema(),
    str: core_schema.str_schema(),
}


def checked(body: object, kind: type[T]) -> T:
    """As a strict `TypeAdapter(kind)`, but the `ValidationError` is not worded for people."""
    record: T = _validator(cast("Any", kind)).validate_python(body, strict=True)
    return record


@functools.cache
def _validator(kind: Any) -> SchemaValidator:
    return SchemaValidator(_schema(kind))


def _schema(kind: Any) -> CoreSchema:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        return core_schema.typed_dict_schema(
            {
                name: core_schema.typed_dict_field(
                    _schema(field), required=name in kind.__required_keys__
                )
                for name, field in kind.__annotations__.items()
            }
        )
    if origin is NotRequired:
        return _schema(*arguments)
    if origin is Literal:
        return core_schema.literal_schema(list(arguments))
    if origin in (Union, UnionType):
        choices = [_schema(each) for each in arguments if each is not NoneType]
        either = choices[0] if len(choices) == 1 else core_schema.union_schema([*choices])
        return core_schema.nullable_schema(either) if NoneType in arguments else either
    if origin is list:
        return core_schema.list_schema(_schema(*arguments))
    if origin is dict:
        return core_schema.dict_schema(*map(_schema, arguments))
    return _SCALARS[kind]
