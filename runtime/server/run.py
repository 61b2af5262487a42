"""A server's life, in front or in the background: listen, serve, drain and stop."""

import asyncio
import errno
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from fireside.runtime import background
from fireside.runtime.errors import FiresideError
from fireside.runtime.server.app import network_app, socket_app
from fireside.runtime.server.guards import Access, is_loopback
from fireside.runtime.server.service import Options, Service, log

DRAIN_SECONDS = 30
TICK = 0.1


async def serve(options: Options, access: Access) -> None:
    """Serve the network, and the socket too unless another server needs it."""
    service = Service(options)
    async with _serving(service) as start:
        url = await _listen(await start.runner(network_app(service, access)), access)
        if listener := background.take_over():
            await start.on_socket(listener)
        else:
            log.info("another server is using this home's socket, so commands will go to that one")
        if access.key is None and not is_loopback(access.host):
            log.warning("warning: anyone who can reach %s can use it; set --api-key", url)
        if options.model:
            await _preload(service)
        if not service.closing.is_set():
            log.info("listening on %s", url)
        await service.closing.wait()


async def serve_in_background(listener: socket.socket) -> None:
    service = Service(Options(), in_background=True)
    async with _serving(service) as start:
        runner = await start.on_socket(listener)
        assert runner.server
        keep_alive, used, requests = background.keep_alive(), time.monotonic(), 0
        while not service.closing.is_set() and time.monotonic() - used <= max(keep_alive, TICK):
            await _wait(service.closing, min(1, max(keep_alive, TICK)))
            if runner.server.connections or runner.server.requests_count != requests:
                used, requests = time.monotonic(), runner.server.requests_count
        service.close()
        # A command may have connected just before the socket went.
        await asyncio.sleep(TICK)


class _Sites:
    def __init__(self, service: Service, stack: AsyncExitStack) -> None:
        self._service = service
        self._stack = stack
        self.runners: list[web.AppRunner] = []

    async def runner(self, app: web.Application) -> web.AppRunner:
        # With handler_cancellation, a client that leaves stops its work even if nothing is sent.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        self.runners.append(runner)
        return runner

    async def on_socket(self, listener: socket.socket) -> web.AppRunner:
        self._service.owns_socket = True
        runner = await self.runner(socket_app(self._service))
        await web.SockSite(runner, listener, backlog=background.BACKLOG).start()
        return runner


@asynccontextmanager
async def _serving(service: Service) -> AsyncIterator[_Sites]:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    # aiohttp answers malformed HTTP itself, and would log it with a traceback and the bytes.
    logging.getLogger("aiohttp.server").disabled = True
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, _drain, service)
    loop.add_signal_handler(signal.SIGINT, service.stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, service.stop)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.pool.unload)
        stack.callback(service.release_socket)
        sites = _Sites(service, stack)
        yield sites
        for runner in sites.runners:
            for site in runner.sites:
                await site.stop()
            assert runner.server
            runner.server.pre_shutdown()
        while service.running:
            await asyncio.sleep(TICK)


def _drain(service: Service) -> None:
    if service.closing.is_set():
        service.stop()
        return
    if service.running:
        log.info("stopping; %d requests have %d s to finish", len(service.running), DRAIN_SECONDS)
    service.close()
    asyncio.get_running_loop().call_later(DRAIN_SECONDS, service.stop)


async def _listen(runner: web.AppRunner, access: Access) -> str:
    site = web.TCPSite(runner, access.host, access.port, backlog=background.BACKLOG)
    try:
        await site.start()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise FiresideError(
                f"port {access.port} is in use", "stop what listens there, or pass another --port"
            ) from None
        raise FiresideError(
            f"cannot listen on {access.host}, port {access.port}: {error}",
            "give --host an address of this machine, and --port a number above 1023",
        ) from None
    return site.name


async def _preload(service: Service) -> None:
    try:
        async with service.admit(), service.pool.use(service.target("")):
            pass
    except FiresideError:
        if not service.closing.is_set():
            raise


async def _wait(event: asyncio.Event, seconds: float) -> None:
    waiting = asyncio.ensure_future(event.wait())
    await asyncio.wait([waiting], timeout=seconds)
    waiting.cancel()
