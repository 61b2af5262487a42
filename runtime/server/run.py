"""A server's life, in front or in the background: listen, serve, drain and stop."""

import asyncio
import errno
import gc
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.engine.cache import disk
from fireside.runtime.ipc import background
from fireside.runtime.ipc.logfile import LogFile, PlainFormatter
from fireside.runtime.server import endpoint
from fireside.runtime.server.app import network_app, runner_of, socket_app
from fireside.runtime.server.http.directory import ServeOptions
from fireside.runtime.server.http.guards import Access
from fireside.runtime.server.http.service import DRAIN_SECONDS, Service, log

TICK = 0.1
EXPIRY_INTERVAL_S = 3600
# How long a thread may keep the GIL from the event loop, which asks for it several times a token.
# Python's own 5 ms would add up to a visible pause.
SWITCH_SECONDS = 0.0005


async def serve(options: ServeOptions, access: Access) -> None:
    """Serve the network, and the socket too unless another server needs it."""
    service = Service(options)
    network, commands = runner_of(network_app(service, access)), _socket_runner(service)
    async with _serving(service, [network, commands]):
        if access.key is None and access.is_exposed():
            log.warning("warning: anyone who can reach %s can use it, with no key", access.host)
        url = await _listen(network, access)
        heir = None
        if listener := background.take_over():
            await _listen_on_socket(service, commands, listener)
        else:
            log.info("another server has this home's socket, so commands go there until it ends")
            heir = asyncio.create_task(_inherit_socket(service, commands))
        if options.model:
            await _preload(service)
        with background.announced(url):
            if not service.closing.is_set():
                log.info("listening on %s", url)
            await service.closing.wait()
        if heir:
            heir.cancel()


async def _inherit_socket(service: Service, runner: web.AppRunner) -> None:
    """Or commands would start a server beside this one for good, with their own copy of a model."""
    while not (listener := await asyncio.to_thread(background.take_over, ask=False)):
        await asyncio.sleep(1)
    await _listen_on_socket(service, runner, listener)
    log.info("commands now come to this server")


async def serve_in_background(listener: socket.socket) -> None:
    service = Service(ServeOptions(), in_background=True)
    commands = _socket_runner(service)
    async with _serving(service, [commands]):
        await _listen_on_socket(service, commands, listener)
        watch = asyncio.create_task(_close_when_idle(service))
        await service.closing.wait()
        watch.cancel()
        # A command may have connected just before the socket went.
        await asyncio.sleep(TICK)


async def _close_when_idle(service: Service) -> None:
    # At least a second, so that the command that started the server has time to send its request.
    patience = max(background.keep_alive(), 1)
    while service.running or time.monotonic() - service.last_used < patience:
        await asyncio.sleep(1)
    service.close()


def _socket_runner(service: Service) -> web.AppRunner:
    app = socket_app(service)
    app.add_routes(endpoint.routes)
    return runner_of(app)


@asynccontextmanager
async def _serving(service: Service, runners: list[web.AppRunner]) -> AsyncIterator[None]:
    """Set the process up. On leaving, let the running requests finish and unload the models."""
    _prepare_process(service)
    for runner in runners:
        await runner.setup()
    expiry = asyncio.create_task(_expire_prompts())
    try:
        yield
        for site in [site for runner in runners for site in runner.sites]:
            await site.stop()
        while service.running:
            # A client that is slow to read its reply must not keep the memory from the next server.
            await service.registry.unload_idle()
            await asyncio.sleep(TICK)
    finally:
        expiry.cancel()
        service.release_socket()
        for runner in runners:
            await runner.cleanup()
        await service.registry.unload()


def _prepare_process(service: Service) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    # A full collection stops every thread. This spares it all that the imports have made.
    gc.freeze()
    stderr = logging.StreamHandler()
    stderr.setFormatter(PlainFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[LogFile()] if service.in_background else [LogFile(), stderr])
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
        async with service.admit(), service.registry.hold(await service.directory.for_client("")):
            pass
    except FiresideError:
        if not service.closing.is_set():
            raise


async def _expire_prompts() -> None:
    """Remove old entries from the disk cache, also those of models that are never loaded again."""
    while True:
        with suppress(OSError):
            await asyncio.to_thread(disk.remove_expired)
        await asyncio.sleep(EXPIRY_INTERVAL_S)
