"""Contains an error to the one row or job that it is about: it is counted, logged and survived."""

import contextlib
import time
from collections.abc import Iterator

from slotbus.runtime.logs import get_logger
from slotbus.runtime.vitals import Vitals

_LOG_AGAIN_S = 60.0

log = get_logger()


class Failures:
    """Counts every error in `Vitals`, and logs one that repeats only once a minute."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals
        self._logged: set[tuple[object, ...]] = set()
        self._log_again_at = 0.0

    def note(self, activity: str, error: Exception, **subject: str | int) -> None:
        """`activity` is a metric's label. `subject` tells the log which row or job it was."""
        self._vitals.failed(activity)
        if time.monotonic() >= self._log_again_at:
            self._logged.clear()
            self._log_again_at = time.monotonic() + _LOG_AGAIN_S
        signature = (activity, type(error), *subject.values())
        if signature not in self._logged:
            self._logged.add(signature)
            log.error(f"failed {activity}", exc_info=error, **subject)

    @contextlib.contextmanager
    def contained(self, activity: str, **subject: str | int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(activity, error, **subject)
