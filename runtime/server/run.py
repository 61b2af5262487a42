"""A server's life, in front or in the background: listen, serve, drain and stop."""

import asyncio
import errno
import logging
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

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
    network, commands = _runner(network_app(service, access)), _runner(socket_app(service))
    async with _serving(service, [network, commands]):
        if access.key is None and not is_loopback(access.host):
            log.warning("warning: anyone who can reach %s can use it; set --api-key", access.host)
        url = await _listen(network, access)
        if listener := background.take_over():
            await _listen_on_socket(service, commands, listener)
        else:
            log.info("another server has this home's socket, so commands will go to that one")
        if options.model:
            await _preload(service)
        if not service.closing.is_set():
            log.info("listening on %s", url)
        await service.closing.wait()


async def serve_in_background(listener: socket.socket) -> None:
    service = Service(Options(), in_background=True)
    commands = _runner(socket_app(service))
    async with _serving(service, [commands]):
        await _listen_on_socket(service, commands, listener)
        watch = asyncio.create_task(_close_when_idle(service))
        await service.closing.wait()
        watch.cancel()
        # A command may have connected just before the socket went.
        await asyncio.sleep(TICK)


async def _close_when_idle(service: Service) -> None:
    # Never less than a second, which the command that started the server has to ask something.
    patience = max(background.keep_alive(), 1)
    while service.running or time.monotonic() - service.last_used < patience:
        await asyncio.sleep(1)
    service.close()


def _runner(app: web.Application) -> web.AppRunner:
    # With handler_cancellation, a client that leaves stops its work even if nothing is being sent.
    return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)


@asynccontextmanager
async def _serving(service: Service, runners: list[web.AppRunner]) -> AsyncIterator[None]:
    """Set the process up. On leaving, let the running requests finish and unload the models."""
    _prepare_process(service)
    for runner in runners:
        await runner.setup()
    try:
        yield
        for site in [site for runner in runners for site in runner.sites]:
            await site.stop()
        while service.running:
            await asyncio.sleep(TICK)
    finally:
        service.release_socket()
        for runner in runners:
            await runner.cleanup()
        await service.pool.unload()


def _prepare_process(service: Service) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    # aiohttp answers malformed HTTP itself, and would log it with a traceback and the bytes.
    logging.getLogger("aiohttp.server").disabled = True
    # macOS starts a process with 256 open files, fewer than a full queue has connections.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, _drain, service)
    loop.add_signal_handler(signal.SIGINT, service.stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, service.stop)


def _drain(service: Service) -> None:
    if service.closing.is_set():
        service.stop()
        return
    if service.running:
        log.info("stopping; running requests have %d s to finish", DRAIN_SECONDS)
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


async def _listen_on_socket(
    service: Service, runner: web.AppRunner, listener: socket.socket
) -> None:
    service.owns_socket = True
    await web.SockSite(runner, listener, backlog=background.BACKLOG).start()


async def _preload(service: Service) -> None:
    try:
        async with service.admit(), service.pool.use(service.target("")):
            pass
    except FiresideError:
        if not service.closing.is_set():
            raise
