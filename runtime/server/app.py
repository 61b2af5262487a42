"""The two applications, one for the network and one for the socket, and what wraps each request."""

from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from fireside.runtime.core.errors import Failure, FiresideError
from fireside.runtime.server.http import guards
from fireside.runtime.server.http.body import MAX_BYTES
from fireside.runtime.server.http.causes import cause
from fireside.runtime.server.http.errors import explained, status_of, without_paths
from fireside.runtime.server.http.metrics import RECORD, Record
from fireside.runtime.server.http.routes import no_route, unversioned, with_aliases
from fireside.runtime.server.http.service import SERVICE, Service, log
from fireside.runtime.server.http.stream import STREAM, json_response
from fireside.runtime.server.protocols import (
    anthropic,
    capacity,
    control,
    infill,
    rerank,
    utilities,
)
from fireside.runtime.server.protocols.ollama import chat as ollama_chat
from fireside.runtime.server.protocols.ollama import embed as ollama_embed
from fireside.runtime.server.protocols.ollama import lines
from fireside.runtime.server.protocols.ollama import models as ollama_models
from fireside.runtime.server.protocols.openai import (
    chat,
    completions,
    embeddings,
    errors,
    models,
    responses,
)

OPENAI = [models, embeddings, chat, completions, responses]
OLLAMA = [ollama_chat, ollama_embed, ollama_models]
PROTOCOLS = [*OPENAI, anthropic, *OLLAMA, infill, rerank, utilities, capacity]

# The first prefix that fits a path, less its /v1, gives the shape of its errors.
ERROR_BODIES: dict[str, Callable[[FiresideError], object]] = {
    "/fireside/": Failure.of,
    "/messages": anthropic.error_body,
    "/api/": lines.error_body,
    "": errors.error_body,
}

# Polled by monitors and routers, which would fill the log. Their errors are logged.
UNLOGGED = ("/health", "/metrics", "/loads", "/props", "/server_info", "/model_info")

CLIENT_LEFT = 499


def network_app(service: Service, access: guards.Access) -> web.Application:
    app = web.Application(middlewares=[attend, guards.guard], client_max_size=MAX_BYTES)
    app[SERVICE] = service
    app[guards.ACCESS] = access
    app.on_startup.append(guards.read_secret)
    app.on_response_prepare.append(guards.add_cors)
    for protocol in PROTOCOLS:
        app.add_routes(with_aliases(protocol.routes))
    return app


def socket_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[attend], client_max_size=MAX_BYTES)
    app[SERVICE] = service
    app.add_routes(control.routes)
    return app


def runner_of(app: web.Application, shutdown_seconds: float = 1) -> web.AppRunner:
    # With handler_cancellation, a client that leaves stops its work even if nothing is being sent.
    return web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=shutdown_seconds
    )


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
        outcome = f" ({cause(error)})"
        return await _fail(request, error)
    finally:
        resource = request.match_info.route.resource
        service.metrics.observe(resource.canonical if resource else "unknown", status, record)
        if status != 200 or unversioned(request.path) not in UNLOGGED:
            path = ascii(request.rel_url.raw_path)[1:-1]
            log.info("%s %s %d%s: %s", request.method, path, status, outcome, record.summary())


def _explain(request: web.Request, error: Exception) -> FiresideError:
    if isinstance(error, FiresideError):
        return error
    if isinstance(error, web.HTTPNotFound):
        return no_route(request)
    if isinstance(error, web.HTTPException):
        return explained(request, error)
    log.error("a fault in fireside", exc_info=error)
    return FiresideError(
        f"a fault in fireside ({type(error).__name__})", "please report it, with the server's log"
    )


async def _fail(request: web.Request, error: FiresideError) -> web.StreamResponse:
    if guards.ACCESS in request.app:
        error = without_paths(error)
    if STREAM in request:
        stream = request[STREAM]
        with suppress(ConnectionError):
            await stream.send(stream.failure(error))
        return stream.response
    path = unversioned(request.path)
    body = next(body for start, body in ERROR_BODIES.items() if path.startswith(start))
    response = json_response(body(error), status_of(error))
    if response.status == 429:
        response.headers["Retry-After"] = "1"
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
