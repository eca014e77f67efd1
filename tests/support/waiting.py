"""Waiting on conditions. Deadlines are generous: they end a broken test, and time nothing."""

import time

TIMEOUT_S = 60.0


def wait_for(condition, what, timeout=TIMEOUT_S, interval=0.05):
    """The first true value that `condition()` gives."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise AssertionError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(interval)
    return value
