"""A real `fireside serve` on a free loopback port."""

import json
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from fireside.runtime.ipc import discovery
from tests.conftest import FIRESIDE
from tests.support.processes import SIGNALLABLE, interrupt


def wait_for(condition, seconds=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.perf_counter() + seconds
    while not (value := condition()):
        assert time.perf_counter() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def background_server():
    """The process of this home's background server."""
    connection = discovery.connect()
    connection.socket.close()
    process = psutil.Process(connection.server.pid)
    assert "fireside.runtime.server" in process.cmdline()
    return process


def engines(server_pid):
    """A server's engine processes. On Windows its console is a child too."""
    children = psutil.Process(server_pid).children()
    return [child for child in children if "engine.main" in " ".join(child.cmdline())]


def payloads(response):
    """The decoded `data:` fields of a response of server-sent events; `[DONE]` stays a string."""
    fields = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [field if field == "[DONE]" else json.loads(field) for field in fields]


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        wait_for(lambda: "listening on" in self.log or process.poll() is not None, 120)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"listening on http://\S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def pid(self):
        """The server's own id. On Windows, `process` is only its launcher."""
        return next(
            pid for pid, url in discovery.api_urls().items() if url.endswith(f":{self.port}")
        )

    def kill(self):
        psutil.Process(self.pid).kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_file.read_text()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def chat(self, prompt="Hi", **body):
        """The response to a chat completion of one user message."""
        messages = [{"role": "user", "content": prompt}]
        return self.post("/v1/chat/completions", **{"messages": messages} | body)

    def say(self, prompt="Hi", **body):
        """The content of that reply."""
        response = self.chat(prompt, **body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]["content"]

    def metric(self, name):
        """The sum of a metric over its labels."""
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.M)
        return sum(map(float, values))


@contextmanager
def serving(*args, **options):
    """Run `fireside serve ARGS` in the current home. `options` go to Popen."""
    # On Windows the server may outlast its launcher by a moment, with the log open.
    temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with temporary as folder, Path(folder, "log").open("wb") as log:
        command = [FIRESIDE, "serve", "--port", "0", *map(str, args)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **SIGNALLABLE, **options
        )
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            interrupt(process)
            try:
                process.wait(30)
            finally:
                process.kill()
                process.wait()
