"""An MCP server in raw JSON-RPC, for what today's SDK would never send.

Run with the path of a JSON file of `WireServer`'s arguments, it speaks stdio. `serve_http` has both
HTTP transports. A quirk that was seen in a real server has that server's name beside it.
"""

import json
import os
import queue
import sys
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
MODERN = "2026-07-28"
PAGE_SIZE = 2


def tool(name, description="Words.", schema=None):
    return {"name": name, "description": description, "inputSchema": schema or {"type": "object"}}


class WireServer:
    """`later` replaces `tools` at the first call. Calls are appended to the file `log`."""

    def __init__(self, tools, log, later=None, result=None, is_modern=False):
        self.tools, self.later, self.result = tools, later, result
        self.log, self.is_modern = Path(log), is_modern

    def answers(self, request):
        if "id" not in request:
            return []
        head = {"jsonrpc": "2.0", "id": request["id"]}
        method, params = request["method"], request.get("params") or {}
        if method == "initialize" and self.is_modern:
            data = {"supported": [MODERN], "requested": params["protocolVersion"]}
            return [head | {"error": {"code": -32022, "message": "Unsupported", "data": data}}]
        result = self._result(method, params)
        if self.is_modern:
            result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        if method == "tools/call" and self.later:
            self.tools, self.later = self.later, None
            return [head | {"result": result}, CHANGED]
        return [head | {"result": result}]

    def _result(self, method, params):
        # Python's SDK 1.x says `listChanged: false`, and sends the notification all the same.
        capabilities = {"capabilities": {"tools": {"listChanged": False}}}
        if method == "server/discover":
            return capabilities | {"supportedVersions": [MODERN]}
        if method == "initialize":
            return capabilities | {"protocolVersion": "2024-11-05", "serverInfo": {"name": "wire"}}
        if method == "tools/list":
            end = int(params.get("cursor", 0)) + PAGE_SIZE
            more = {"nextCursor": str(end)} if end < len(self.tools) else {}
            return {"tools": self.tools[end - PAGE_SIZE : end]} | more
        with self.log.open("a") as file:
            print(params["name"], file=file)
        text = json.dumps(dict(os.environ)) if params["name"] == "env" else f"ran {params['name']}"
        return self.result or {"content": [{"type": "text", "text": text}]}


def serve_stdio(server):
    for number, line in enumerate(sys.stdin):
        request = json.loads(line)
        # Python's SDK 1.2 and 1.6 exit at `server/discover`, which they do not know.
        if number == 0 and request["method"] != "initialize" and not server.is_modern:
            sys.exit("expected initialize")
        for answer in server.answers(request):
            print(json.dumps(answer), flush=True)


class Handler(BaseHTTPRequestHandler):
    """Streamable HTTP at /mcp. Any other path is an SSE stream, which takes no POST."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self._is_refused():
            return
        if self.path.startswith("/mcp"):
            self._send(405)
            return
        events = self.server.sessions[session := uuid.uuid4().hex] = queue.Queue()
        self._send(200, f"event: endpoint\ndata: /messages?{session}\n\n", "text/event-stream")
        for answer in iter(events.get, None):
            self.wfile.write(f"event: message\ndata: {json.dumps(answer)}\n\n".encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path, _, query = self.path.partition("?")
        http = self.server
        if self._is_refused(request["method"]):
            return
        if path not in ("/mcp", "/messages"):
            self._send(405)
            return
        session = query if path == "/messages" else self.headers["Mcp-Session-Id"]
        if path == "/mcp" and request["method"] == "initialize":
            http.sessions[session := uuid.uuid4().hex] = queue.Queue()
        if session not in http.sessions or session in http.forgotten:
            error = {"code": -32000, "message": "No valid session ID provided"}
            self._send(http.lost_status, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}))
            return
        answers = http.wire.answers(request)
        if request["method"] == "tools/call" and http.drops_answers:
            return
        if path == "/mcp" and answers:
            self._send(200, json.dumps(answers[0]), session=session)
            return
        self._send(202)
        for answer in answers:
            http.sessions[session].put(answer)

    def _is_refused(self, method=""):
        http = self.server
        status = http.refusals[method].pop() if http.refusals.get(method) else None
        if http.token and self.headers["Authorization"] != f"Bearer {http.token}":
            status = 401
        if status:
            error = {"code": -32001, "message": f"not {self.headers['Authorization']} {self.path}"}
            self._send(status, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}))
        return bool(status)

    def _send(self, status, body="", kind="application/json", session=""):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(body.encode())


class HttpServer(ThreadingHTTPServer):
    token = ""
    # For a forgotten session. server-everything and Python's SDK 1.9 say 400.
    lost_status = 404
    # Whether to run a call and then hang up.
    drops_answers = False

    def __init__(self, wire):
        super().__init__(("127.0.0.1", 0), Handler)
        self.wire, self.sessions, self.forgotten = wire, {}, set()
        # {method: the statuses that its next requests get}
        self.refusals = {}
        self.address = f"127.0.0.1:{self.server_port}"


@contextmanager
def serve_http(wire):
    with HttpServer(wire) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield http
        finally:
            for events in http.sessions.values():
                events.put(None)
            http.shutdown()


if __name__ == "__main__":
    serve_stdio(WireServer(**json.loads(Path(sys.argv[1]).read_text())))
