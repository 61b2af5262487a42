"""Every test runs in a home of its own."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fireside.runtime.core import bindings, system
from fireside.runtime.ipc import discovery
from fireside.runtime.kernels import build

pytest_plugins = ["tests.support.session"]

FIRESIDE = str(Path(sys.executable).with_name("fireside.exe" if system.IS_WINDOWS else "fireside"))
# Every home shares this engine, and the CPU kernels that are compiled into this folder.
ENGINE = os.environ[bindings.ENV_VAR] = str(bindings.require())
Path(sys.prefix, "lib/fireside").mkdir(exist_ok=True)
bindings.activate()
# Now, or a test that hides the compiler would have pip fetch Zig.
with suppress(build.KernelsUnavailable):
    build.ensure_built()
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if system.IS_WINDOWS:
    # Wine refuses these options, and the Anthropic SDK sets each that Python has.
    del socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL
# A port that refuses every connection, so that no test can ask the real indexes.
_closed = socket.socket()
_closed.bind(("127.0.0.1", 0))
NO_INDEX = f"http://127.0.0.1:{_closed.getsockname()[1]}"


def isolate(folder, monkeypatch):
    """Point fireside, and the other tools whose stores it reads, into `folder`."""
    for name in [name for name in os.environ if name.startswith("FIRESIDE_")]:
        monkeypatch.delenv(name)
    home = folder / "fireside"
    home.mkdir(parents=True)
    # Test models are tiny and tests run side by side, where more threads only spin.
    (home / "config.toml").write_text("threads = 1\n")
    monkeypatch.setenv("FIRESIDE_HOME", str(home))
    monkeypatch.setenv("FIRESIDE_ENGINE", ENGINE)
    monkeypatch.setenv("FIRESIDE_ENGINE_INDEX", NO_INDEX)
    monkeypatch.setenv("FIRESIDE_KEEP_ALIVE", "60")
    # On Windows the tests run in UTF-8 mode, and the command must not need it.
    monkeypatch.delenv("PYTHONUTF8", raising=False)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("USERPROFILE", str(folder))
    monkeypatch.setenv("HF_HOME", str(folder / "huggingface"))
    # Unset, it would leave Ollama's system-wide store to be read.
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / ".ollama/models"))
    for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    return home


def fireside(*args, input="", **options):
    """Run the real command and return its finished process, with text output."""
    command = [FIRESIDE, *map(str, args)]
    return subprocess.run(command, input=input, capture_output=True, text=True, **options)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A fresh `FIRESIDE_HOME`, whose background server ends with the test."""
    folder = isolate(tmp_path, monkeypatch)
    records, prefix = system.runtime_dir(), discovery.record_prefix()
    yield folder
    if any(records.glob(f"{prefix}-*.json")):
        fireside("stop")
    for leftover in records.glob(f"{prefix}*"):
        # On Windows a server that is still exiting holds its lock, and deletes it itself.
        with suppress(PermissionError):
            leftover.unlink(missing_ok=True)


@pytest.fixture
def hub(home, monkeypatch):
    """A loopback hub that the command under test pulls from."""
    from tests.support.hub import Hub

    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def pytest_runtest_setup(item):
    if system.IS_WINDOWS and (marker := item.get_closest_marker("posix")):
        pytest.skip(*marker.args)
    if not system.IS_WINDOWS and item.get_closest_marker("windows"):
        pytest.skip("needs Windows")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the fault tests at full length")
