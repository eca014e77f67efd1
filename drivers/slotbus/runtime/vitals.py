"""A service's health, readiness and metrics."""

import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest

# This many failures of one activity, all this recent, make a service unhealthy.
REPEATED_FAILURES = 3
FAILURES_WITHIN_S = 60.0


class Vitals:
    """Healthy while each watched activity makes progress and none keeps failing.

    Ready once the service says so.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.ready = False
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._clock = clock
        self._watched: dict[str, tuple[float, float]] = {}
        self._failed_at: dict[str, deque[float]] = {}
        self._failures = Counter(
            "slotbus_failures",
            "Errors that the service caught and went on from",
            ["activity"],
            registry=self.registry,
        )

    def progress(self, activity: str, within_s: float = 30.0) -> None:
        """Note that `activity` (such as "reading requests") advanced, and must again in time."""
        self._watched[activity] = (self._clock(), within_s)

    def unwatch(self, activity: str) -> None:
        self._watched.pop(activity, None)

    def failed(self, activity: str) -> None:
        """Note an error that was caught. `activity` is a metric's label, so name no id in it."""
        self._failures.labels(activity).inc()
        times = self._failed_at.setdefault(activity, deque(maxlen=REPEATED_FAILURES))
        times.append(self._clock())

    def problems(self) -> list[str]:
        now = self._clock()
        stalled = [
            f"no progress {activity} for {now - last:.0f} s"
            for activity, (last, within_s) in self._watched.items()
            if now - last > within_s
        ]
        failing = [
            f"{activity} keeps failing; the log has the cause"
            for activity, times in self._failed_at.items()
            if len(times) == REPEATED_FAILURES and now - times[0] < FAILURES_WITHIN_S
        ]
        return stalled + failing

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
