"""Kafka's jars: fetched through jgo on first use, and checked against pinned sums at each use."""

import fcntl
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from platformdirs import user_cache_path

from slotbus.local_kafka.errors import LocalKafkaError, extra_missing

if TYPE_CHECKING:
    from jgo.maven import MavenContext

_PARALLEL_DOWNLOADS = 4


class Jar(NamedTuple):
    sha256: str
    group: str
    artifact: str
    version: str

    @property
    def filename(self) -> str:
        return f"{self.artifact}-{self.version}.jar"


def pinned_jars() -> list[Jar]:
    """Listed whole, which also spares the first start from resolving dependencies."""
    lines = files(__package__).joinpath("jars.sha256").read_text().splitlines()
    return [Jar(*line.replace(":", " ").split()) for line in lines if not line.startswith("#")]


def fetch_jars() -> list[Path]:
    """The class path. A jar enters the cache only whole and checked."""
    cache = user_cache_path("slotbus") / "jars"
    jars = pinned_jars()
    try:
        if _missing(jars, cache):
            cache.mkdir(parents=True, exist_ok=True)
            with (cache / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if missing := _missing(jars, cache):  # unless the lock's last holder got them
                    _download_all(missing, cache)
    except OSError as error:
        raise LocalKafkaError(
            f"cannot keep Kafka's jars in {cache}: {error.strerror}; XDG_CACHE_HOME moves it"
        ) from None
    return [cache / jar.filename for jar in jars]


def _missing(jars: list[Jar], cache: Path) -> list[Jar]:
    return [jar for jar in jars if _sha256(cache / jar.filename) != jar.sha256]


def _sha256(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def _download_all(jars: list[Jar], cache: Path) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    try:
        from jgo.constants import MAVEN_CENTRAL_URL
        from jgo.maven import MavenContext
    except ImportError:
        raise extra_missing("the jgo package to fetch it") from None

    staging = cache / ".staging"
    shutil.rmtree(staging, ignore_errors=True)
    url = (os.environ.get("SLOTBUS_MAVEN_URL") or MAVEN_CENTRAL_URL).rstrip("/")
    maven = MavenContext(
        repo_cache=staging, local_repos=[], remote_repos={"central": url}, timeout=30
    )
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Fetching Apache Kafka into {cache} (first use only)")
    progress = Progress(
        BarColumn(), MofNCompleteColumn(), "jars", TimeElapsedColumn(), console=console
    )
    workers = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        with progress:
            task = progress.add_task("", total=len(jars))
            for _ in workers.map(lambda jar: _download(jar, maven, cache), jars):
                progress.advance(task)
    finally:
        workers.shutdown(cancel_futures=True)
        shutil.rmtree(staging, ignore_errors=True)


def _download(jar: Jar, maven: "MavenContext", cache: Path) -> None:
    artifact = maven.project(jar.group, jar.artifact).at_version(jar.version).artifact()
    try:
        path = artifact.resolve()
    except (OSError, RuntimeError, ValueError) as error:
        # Not the error's own text, which quotes an address that may hold a mirror's password.
        cause = "it is not there" if isinstance(error, RuntimeError) else type(error).__name__
        source = "SLOTBUS_MAVEN_URL" if os.environ.get("SLOTBUS_MAVEN_URL") else "Maven Central"
        raise LocalKafkaError(
            f"cannot fetch {jar.filename} from {source} ({cause}). Check the network, or name a "
            "mirror with SLOTBUS_MAVEN_URL"
        ) from None
    if (found := _sha256(path)) != jar.sha256:
        raise LocalKafkaError(
            f"{jar.filename} has SHA-256 {found}, not the pinned {jar.sha256}, so it was "
            "discarded. Check the proxy or mirror that served it"
        )
    path.replace(cache / jar.filename)
