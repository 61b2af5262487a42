"""The two applications, one for the network and one for the socket, and what wraps each request."""

from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from fireside.runtime.errors import EngineError, Failure, FiresideError
from fireside.runtime.server import guards
from fireside.runtime.server.body import MAX_BYTES
from fireside.runtime.server.errors import explained, status_of
from fireside.runtime.server.metrics import RECORD, Record
from fireside.runtime.server.protocols import (
    anthropic,
    commands,
    ollama,
    ollama_models,
    openai,
    openai_chat,
    openai_completions,
    openai_responses,
    utilities,
)
from fireside.runtime.server.service import SERVICE, Service, log
from fireside.runtime.server.stream import STREAM, json_response

PROTOCOLS = [
    openai,
    openai_chat,
    openai_completions,
    openai_responses,
    anthropic,
    ollama,
    ollama_models,
    utilities,
]

# The first prefix that fits a path gives the shape of its errors.
ERROR_BODIES: dict[str, Callable[[FiresideError], object]] = {
    "/fireside/": Failure.of,
    "/v1/messages": anthropic.error_body,
    "/api/": ollama.error_body,
    "": openai.error_body,
}

# Polled by monitors, which would fill the log.
UNLOGGED = ("/health", "/metrics")

CLIENT_LEFT = 499


def network_app(service: Service, access: guards.Access) -> web.Application:
    app = web.Application(middlewares=[attend, guards.guard], client_max_size=MAX_BYTES)
    app[SERVICE] = service
    app[guards.ACCESS] = access
    app.on_response_prepare.append(guards.add_cors)
    for protocol in PROTOCOLS:
        app.add_routes(protocol.routes)
    return app


def socket_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[attend], client_max_size=MAX_BYTES)
    app[SERVICE] = service
    app.add_routes(commands.routes)
    return app


@web.middleware
async def attend(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn whatever goes wrong into an answer, and log and count every request."""
    service = request.app[SERVICE]
    record = request[RECORD] = Record()
    status, outcome = CLIENT_LEFT, " (the client left)"
    try:
        async with service.admit():
            response = await handler(request)
        status, outcome = response.status, ""
        return response
    except Exception as raised:
        if request.transport is None or request.transport.is_closing():
            return web.Response(status=CLIENT_LEFT)
        error = _explain(request, raised)
        status = status_of(error)
        # Other errors' messages may quote the request.
        outcome = f" ({error if isinstance(error, EngineError) else type(error).__name__})"
        return await _fail(request, error)
    finally:
        resource = request.match_info.route.resource
        service.metrics.observe(resource.canonical if resource else "unknown", status, record)
        if request.path not in UNLOGGED:
            path = ascii(request.rel_url.raw_path)[1:-1]
            log.info("%s %s %d%s: %s", request.method, path, status, outcome, record.summary())


def _explain(request: web.Request, error: Exception) -> FiresideError:
    if isinstance(error, FiresideError):
        return error
    if isinstance(error, web.HTTPException):
        return explained(request, error)
    log.error("a fault in fireside", exc_info=error)
    return FiresideError(
        f"a fault in fireside ({type(error).__name__})", "please report it, with the server's log"
    )


async def _fail(request: web.Request, error: FiresideError) -> web.StreamResponse:
    if STREAM in request:
        stream = request[STREAM]
        with suppress(ConnectionError):
            await stream.send(stream.failure(error))
        return stream.response
    body = next(body for path, body in ERROR_BODIES.items() if request.path.startswith(path))
    response = json_response(body(error), status_of(error))
    if response.status == 429:
        response.headers["Retry-After"] = "1"
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
