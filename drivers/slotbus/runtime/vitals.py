"""A service's health, readiness and metrics."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest


class Vitals:
    """Healthy while each watched activity makes progress; ready once the service says so."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.ready = False
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._clock = clock
        self._watched: dict[str, tuple[float, float]] = {}

    def progress(self, activity: str, within_s: float = 30.0) -> None:
        """Note that `activity` (such as "reading requests") advanced, and must again in time."""
        self._watched[activity] = (self._clock(), within_s)

    def unwatch(self, activity: str) -> None:
        self._watched.pop(activity, None)

    def problems(self) -> list[str]:
        now = self._clock()
        return [
            f"no progress {activity} for {now - last:.0f} s"
            for activity, (last, within_s) in self._watched.items()
            if now - last > within_s
        ]

    def respond(self, path: str) -> tuple[int, bytes]:
        """The status and text for /healthz, /readyz or /metrics."""
        if path == "/metrics":
            return 200, generate_latest(self.registry)
        if path not in ("/healthz", "/readyz"):
            return 404, b"try /healthz, /readyz or /metrics\n"
        problems = self.problems()
        if path == "/readyz" and not self.ready:
            problems.append("not ready")
        return (503, "\n".join([*problems, ""]).encode()) if problems else (200, b"ok\n")
