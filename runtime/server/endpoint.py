"""A private loopback port for an agent, which stays open while the command that asked for it runs.

It works the same whether the socket's server has no port, or one with a key or another address.
"""

import secrets

from aiohttp import web

from fireside.runtime.core.requests import Target
from fireside.runtime.core.status import Endpoint
from fireside.runtime.server.app import network_app, runner_of
from fireside.runtime.server.http.body import read
from fireside.runtime.server.http.guards import Access
from fireside.runtime.server.http.service import DRAIN_SECONDS, SERVICE
from fireside.runtime.server.http.stream import line
from fireside.runtime.server.protocols.control import open_stream

routes = web.RouteTableDef()


@routes.post("/fireside/endpoint")
async def endpoint(request: web.Request) -> web.StreamResponse:
    service, target = request.app[SERVICE], await read(request, Target)
    await service.directory.for_command(target)
    private, key = service.with_default(target), secrets.token_hex(16)
    access = Access("127.0.0.1", 0, key, for_owner=True)
    runner = runner_of(network_app(private, access), DRAIN_SECONDS)
    await runner.setup()
    service.endpoints.add(runner)
    try:
        site = web.TCPSite(runner, access.host, access.port)
        await site.start()
        async with open_stream(request) as stream:
            await stream.send(line(Endpoint(site.name, key, private.directory.default_name)))
            # A command that ends closes its connection, which cancels this wait.
            await service.closing.wait()
        return stream.response
    finally:
        service.endpoints.discard(runner)
        await runner.cleanup()
