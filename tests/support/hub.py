"""A model hub on loopback, which the real hub client speaks to, with faults to switch on."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(ThreadingHTTPServer):
    """Serves `repos`, a dict of files' bytes by path for each repository. Also acts as a proxy."""

    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        # Each request's method, target and headers.
        self.requests = []
        # Sizes and checksums to claim in place of the true ones, by path.
        self.sizes, self.checksums = {}, {}
        self.lists_sizes = True
        # The revisions at which a file's ETag is no checksum.
        self.opaque = []
        # A status and headers to answer every request with.
        self.refusal = None
        # No byte of a file from this offset on is sent until `release` is set, or ever if `drops`.
        self.stop_at, self.drops = None, True
        self.stopped, self.release = threading.Event(), threading.Event()
        self.ignores_range = False
        # Another Hub, to which downloads are redirected.
        self.storage = None
        # By "listing", "HEAD" or "GET", what happens to the next such requests, in turn: None for
        # nothing, "hang up", a status and headers, or the offset at which a download breaks.
        self.faults = {}
        # The answer to any search, as rows or as bytes, and the queries that came.
        self.found, self.queries = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def downloads(self):
        """List the name and Range header of each file that was requested."""
        return [
            (target.rpartition("/")[2], headers["Range"])
            for method, target, headers in self.requests
            if method == "GET" and "/resolve/" in target
        ]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        words = unquote(urlsplit(self.path).path).split("/")[1:]
        listing = words[0] == "api"
        repo = "/".join(words[2:4] if listing else words[:2])
        faults = hub.faults.get("listing" if listing else self.command)
        self.fault = faults.pop(0) if faults else hub.refusal
        if self.fault == "hang up":
            return
        if isinstance(self.fault, tuple):
            self._head(*self.fault)
        elif words == ["api", "models"]:
            hub.queries.append(parse_qs(urlsplit(self.path).query))
            self._send(hub.found)
        elif repo not in hub.repos:
            self._head(404, {"X-Error-Code": "RepoNotFound"})
        elif listing:
            self._list(repo)
        else:
            with suppress(ConnectionError):
                self._file(repo, words[3], "/".join(words[4:]))

    do_HEAD = do_GET

    def _list(self, repo):
        hub = self.server
        files = [
            {"rfilename": path, "size": hub.sizes.get(path, len(data)) if hub.lists_sizes else None}
            for path, data in hub.repos[repo].items()
        ]
        self._send({"id": repo, "sha": COMMIT, "siblings": files})

    def _send(self, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self._head(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def _file(self, repo, revision, path):
        hub, data = self.server, self.server.repos[repo][path]
        checksum = hub.checksums.get(path, hashlib.sha256(data).hexdigest())
        facts = {
            "X-Repo-Commit": COMMIT,
            "X-Linked-Etag": "a" * 48 if revision in hub.opaque else checksum,
            "X-Linked-Size": hub.sizes.get(path, len(data)),
        }
        if hub.storage:
            self._head(302, facts | {"Location": hub.storage.url + self.path})
            return
        ranged = self.headers["Range"] and not hub.ignores_range
        first, last = self.headers["Range"][6:].split("-") if ranged else (0, "")
        start, end = int(first), min(len(data), int(last or len(data)) + 1)
        self._head(206 if ranged else 200, facts | {"Content-Length": end - start})
        if self.command == "HEAD":
            return
        stop_at = hub.stop_at if self.fault is None else self.fault
        pause = end if stop_at is None else max(start, min(end, stop_at))
        self.wfile.write(data[start:pause])
        if pause < end and not hub.drops:
            hub.stopped.set()
            hub.release.wait()
            self.wfile.write(data[pause:end])

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
