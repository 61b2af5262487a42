"""A real `fireside worker` on loopback, and a relay that records what passes."""

import contextlib
import re
import socket
import subprocess
import threading

import pytest

from fireside.runtime.core import system
from tests.conftest import FIRESIDE


class Worker:
    def __init__(self, *args, port=0, env=None):
        if system.IS_WINDOWS:
            pytest.skip("Windows has no workers")
        command = [FIRESIDE, "worker", "--threads", "1", "--port", str(port), *map(str, args)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
        self.stderr_text = ""
        for line in self.process.stderr:
            self.stderr_text += line
            if found := re.match(r"listening on \S+:(\d+)", line):
                self.port = int(found[1])
                self.address = f"127.0.0.1:{self.port}"
                return
        raise AssertionError(self.stderr_text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()


class RecordingProxy(socket.socket):
    """A proxy in front of a worker, which records the bytes that pass each way."""

    def __init__(self, worker):
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen()
        self.address = f"127.0.0.1:{self.getsockname()[1]}"
        self.sent, self.answered = [], []
        threading.Thread(target=self._serve, args=[worker.port], daemon=True).start()

    def _serve(self, port):
        with contextlib.suppress(OSError):
            while client := self.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in [(client, server, self.sent), (server, client, self.answered)]:
                    threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, target, chunks):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**20):
            chunks.append(data)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
