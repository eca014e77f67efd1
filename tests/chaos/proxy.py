"""A TCP proxy on loopback, with which a test cuts one process off from Kafka."""

import asyncio
import contextlib
import functools
import threading


class CuttableProxy:
    """Forwards each of its ports to another. While it is cut, bytes wait, as on a dead link."""

    def __init__(self, targets):
        self._loop = asyncio.new_event_loop()
        self._is_whole = asyncio.Event()
        self._stopping = asyncio.Event()
        self._is_whole.set()
        self._thread = threading.Thread(target=self._run, args=[targets], daemon=True)
        self._thread.start()

    def cut(self):
        self._loop.call_soon_threadsafe(self._is_whole.clear)

    def mend(self):
        self._loop.call_soon_threadsafe(self._is_whole.set)

    def close(self):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self, targets):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(targets))

    async def _serve(self, targets):
        servers = [
            await asyncio.start_server(functools.partial(self._join, target), "127.0.0.1", port)
            for port, target in targets.items()
        ]
        await self._stopping.wait()
        for server in servers:
            server.close()

    async def _join(self, target, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65_536):
                await self._is_whole.wait()
                writer.write(data)
                await writer.drain()
