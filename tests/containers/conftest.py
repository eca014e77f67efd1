import os
import subprocess
from pathlib import Path

import pytest

from tests.support.brokers import KAFKA_IMAGE, engine_has


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def image(root):
    """The image that SLOTBUS_IMAGE names, or else one built now."""
    if not engine_has(KAFKA_IMAGE):
        pytest.skip(f"needs a container engine that has the image {KAFKA_IMAGE}")
    if name := os.environ.get("SLOTBUS_IMAGE"):
        return name
    base = [f"--build-arg=BASE={name}"] if (name := os.environ.get("BASE_IMAGE")) else []
    build = ["docker", "build", *base, "--tag=slotbus:test", "--file=deploy/Dockerfile", "."]
    subprocess.run(build, cwd=root, check=True)
    return "slotbus:test"
