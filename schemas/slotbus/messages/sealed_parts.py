"""The parts of a job that only its account and the machine that runs it can read."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, FailFast, Field

from slotbus.messages import limits
from slotbus.messages.codec import Message
from slotbus.messages.fields import Name
from slotbus.messages.jobs import TaskIndex

# An error for each of many wrong items would take seconds to describe.
Words = Annotated[list[bytes], FailFast()]


_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@+-]{0,511}", re.ASCII)


def check_image(reference: str) -> str:
    if not _IMAGE.fullmatch(reference):
        raise ValueError(f"{reference[:80]!r} is not an image, such as docker.io/library/python:3")
    return reference


Image = Annotated[str, AfterValidator(check_image)]


class Paths(Message):
    """Sealed. The pool keeps it for as long as it knows the job, so that `logs` can find them."""

    max_bytes: ClassVar[int] = limits.MAX_PATHS_BYTES

    type: Literal["paths"] = "paths"
    folder: bytes
    output: bytes = Field(description="A pattern, which `log_names` fills in")
    error: bytes | None = Field(None, description="The same for standard error; None: with output")


class Program(Message):
    """Sealed: what to run."""

    type: Literal["program"] = "program"
    argv: Words = Field(description="With a script: its file's name, then its arguments")
    script: bytes | None = None
    env: dict[bytes, bytes] = Field({}, description="Laid over the account's own basic variables")
    aliases: dict[Name, Name] = Field(
        {}, description="More variables, each a copy of one that the machine sets for the attempt"
    )
    umask: int = Field(0o022, ge=0, le=0o777)
    index_mode: bool = False
    image: Image | None = Field(None, description="Run it in a container of this image")


class Lines(Message):
    """Sealed: more arguments for some of an array's tasks."""

    type: Literal["lines"] = "lines"
    indexes: list[TaskIndex] = Field(fail_fast=True)
    arguments: list[Words] = Field(fail_fast=True, description="For each of the indexes")
