"""A worker serves only callers that have its key, and neither end has another way in."""

import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from fireside.runtime.core import keys
from fireside.runtime.core.errors import EngineError
from fireside.runtime.workers import rpc_client
from tests.conftest import FIRESIDE, fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for
from tests.support.terminal import Terminal
from tests.support.workers import RecordingProxy, Worker

pytestmark = pytest.mark.posix("Windows has no workers")

KEY = "a-key-that-the-user-chose"
# What ggml's client opens with: the command, and the size and bytes of its capabilities.
HELLO = struct.pack("<BQ", 14, 24) + bytes(24)


@pytest.fixture
def model(home, tmp_path):
    return install(scripted_model(tmp_path / "m.gguf", ["One"]), "t/m")


def answer_to_hello(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        with suppress(ConnectionError):
            connection.sendall(HELLO)
            return connection.makefile("rb").read(8)
        return b""


def listening_ports(process):
    return {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}


def test_a_caller_of_another_home_needs_the_key(model, home, tmp_path):
    elsewhere = os.environ | {"FIRESIDE_HOME": str(tmp_path / "other")}
    with Worker(env=elsewhere) as worker, RecordingProxy(worker) as meter:
        key = fireside("worker", "--print-key", env=elsewhere).stdout.strip()
        chat = ["chat", model, "hi", "--workers", meter.address, "--gpu-layers", 99]
        refused = fireside(*chat)
        assert refused.returncode == 1 and "does not have the same key" in refused.stderr
        assert "--print-key" in refused.stderr and keys.WORKER_VARIABLE in refused.stderr
        # The background server is running by now, without this variable.
        by_variable = fireside(*chat, env=os.environ | {keys.WORKER_VARIABLE: key})
        assert by_variable.stdout.strip() == "One", by_variable.stderr
        shown = [
            worker.stderr_text,
            refused.stderr,
            by_variable.stderr,
            fireside("ps", "--json").stdout,
        ]
        assert not [file for file in home.rglob("*") if holds(file, key)]
        fireside("stop")
        (home / "config.toml").write_text(f'worker_key = "{key}"\n[presets.p]\nmodel = "{model}"')
        assert fireside(*chat).stdout.strip() == "One"
        shown += [fireside(*words).stdout for words in (["logs"], ["show", "p", "--json"])]
        assert key not in "".join(shown)
        assert key.encode() not in b"".join(meter.sent + meter.answered)


def holds(file, key):
    return file.is_file() and key.encode() in file.read_bytes()


def test_ggmls_own_ports_answer_no_other_process(model):
    with Worker() as worker:
        [private] = listening_ports(psutil.Process(worker.process.pid)) - {worker.port}
        assert answer_to_hello(private) == b""
        with serving(model, "--workers", worker.address, "--gpu-layers", 99) as server:
            children = psutil.Process(server.process.pid).children()
            [relay] = {port for child in children for port in listening_ports(child)}
            assert answer_to_hello(relay) == b""
            assert server.say() == "One"


def test_a_relay_carries_its_own_process_and_no_other(home):
    with Worker() as worker:
        port = int(
            rpc_client.start_relay(worker.address, keys.get_or_create("worker")).partition(":")[2]
        )
        other = f"from {__name__} import answer_to_hello; print(answer_to_hello({port}))"
        assert subprocess.check_output([sys.executable, "-c", other], text=True) == "b''\n"
        assert len(answer_to_hello(port)) == 8
        with_wrong_key = rpc_client.start_relay(worker.address, KEY)
        assert answer_to_hello(int(with_wrong_key.partition(":")[2])) == b""


def test_idle_connections_do_not_keep_a_caller_out(home):
    with Worker(env=os.environ | {keys.WORKER_VARIABLE: KEY}) as worker, ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", worker.port)))
        assert rpc_client.fetch_offer(worker.address, KEY).devices
        wait_for(lambda: len(psutil.Process(worker.process.pid).net_connections()) < 70, 5)
        with pytest.raises(EngineError, match="same key"):
            rpc_client.fetch_offer(worker.address, keys.get_or_create("worker"))


def test_a_terminal_is_shown_the_key_that_is_kept(home):
    with Terminal([FIRESIDE, "worker", "--port", 0], columns=120) as terminal:
        terminal.expect("listening on")
        assert fireside("worker", "--print-key").stdout.strip() in terminal.text


@pytest.mark.parametrize(("key", "cause"), [("", "is empty"), ("short", "fewer than 16")])
def test_a_key_that_could_be_guessed_is_refused(home, key, cause):
    done = fireside("worker", "--port", 0, env=os.environ | {keys.WORKER_VARIABLE: key})
    assert (done.returncode, cause in done.stderr) == (2, True)
