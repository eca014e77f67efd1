"""Public traces and tool output, which are not ours to keep in the repository."""

import os
from pathlib import Path

import pytest


def data_path(*parts):
    """A path under $SLOTBUS_DATA. Skips the test if that is not set."""
    if not (folder := os.environ.get("SLOTBUS_DATA")):
        pytest.skip("SLOTBUS_DATA does not name the folder of public traces and tool output")
    return Path(folder, *parts)
