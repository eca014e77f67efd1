"""A service's health, readiness and metrics.

A stalled activity fails every check. One that keeps raising errors fails only /healthz: its cause
is in the input, so a restart would meet it again, and the service still serves everyone else.
"""

import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest

# This many failures of one activity, all this recent, make a service unhealthy.
REPEATED_FAILURES = 3
FAILURES_WITHIN_S = 60.0
PROBES = ("/healthz", "/livez", "/readyz")


class Vitals:
    """`ready` is the service's to set, once it has started."""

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
        return self._stalls() + self._repeated_failures()

    def respond(self, path: str) -> tuple[int, bytes]:
        """The status and text for one of `PROBES`, or for /metrics."""
        if path == "/metrics":
            return 200, generate_latest(self.registry)
        if path not in PROBES:
            return 404, f"try {', '.join(PROBES)} or /metrics\n".encode()
        problems = self.problems() if path == "/healthz" else self._stalls()
        if path == "/readyz" and not self.ready:
            problems.append("not ready")
        return (503, "\n".join([*problems, ""]).encode()) if problems else (200, b"ok\n")

    def _stalls(self) -> list[str]:
        now = self._clock()
        return [
            f"no progress {activity} for {now - last:.0f} s"
            for activity, (last, within_s) in self._watched.items()
            if now - last > within_s
        ]

    def _repeated_failures(self) -> list[str]:
        now = self._clock()
        return [
            f"{activity} keeps failing; the log has the cause"
            for activity, times in self._failed_at.items()
            if len(times) == REPEATED_FAILURES and now - times[0] < FAILURES_WITHIN_S
        ]
