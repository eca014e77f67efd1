"""Threads that go on using a pool until they are told to stop."""

import threading

from tests.chaos.cluster import PATIENCE_S


class Users:
    def __init__(self):
        self.stopping = threading.Event()
        self._threads = []

    def add(self, work, *arguments):
        """`work` must return soon after `stopping` is set."""
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def stop_and_wait(self):
        """False if one of them never returned."""
        self.stopping.set()
        for thread in self._threads:
            thread.join(PATIENCE_S)
        return not any(thread.is_alive() for thread in self._threads)
