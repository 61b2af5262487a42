"""A new user's first commands, with no engine and no compiler, and the real engine on an index."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.install import toolchains
from tests.conftest import FIRESIDE, fireside
from tests.support.hub import Hub
from tests.support.indexes import (
    WHEEL,
    Indexes,
    for_another_processor,
    make_wheel,
    real_files,
    real_wheel,
    without_bindings,
)
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for

pytestmark = pytest.mark.skipif(gpu_driver.gpu_backend() != "cpu", reason="it would seek the GPU")


@pytest.fixture
def indexes(home, tmp_path, monkeypatch):
    without_bindings(monkeypatch)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    # Set-up does without Windows' C++ runtime, and no test asks a package index.
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with Indexes() as indexes:
        indexes.wheels["cpu"] = {WHEEL: real_wheel()}
        monkeypatch.setenv("FIRESIDE_ENGINE_INDEX", indexes.url)
        yield indexes


@pytest.fixture
def model(home, tmp_path):
    return install(scripted_model(tmp_path / "m.gguf", "Hello"), "t/m")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        file = scripted_model(tmp_path / "m.gguf", "Hello")
        hub.repos["a/m"] = {"m-Q8_0.gguf": file.read_bytes()}
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def start(*arguments):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([FIRESIDE, *arguments], text=True, **pipes)


def test_two_first_chats_set_the_engine_up_once(indexes, model):
    before = fireside("doctor")
    assert before.returncode == 0 and "not set up yet" in before.stdout and not indexes.paths
    indexes.release.clear()
    first = start("chat", model, "hi")
    wait_for(indexes.downloads)
    second = start("chat", model, "hi")
    assert "another command is setting up" in second.stderr.readline()
    indexes.release.set()
    assert [chat.communicate()[0] for chat in (first, second)] == ["Hello\n"] * 2
    assert indexes.paths.count("/whl/cpu/llama-cpp-python/") == 1
    assert str(bindings.install_root() / "prebuilt-cpu") in fireside("doctor").stdout


@pytest.mark.posix("it needs a pseudo-terminal")
def test_the_first_model_downloads_meanwhile_and_both_show_progress(indexes, hub):
    from tests.support.terminal import Terminal

    indexes.begin.clear()
    indexes.release.clear()
    hub.stop_at, hub.drops = len(hub.repos["a/m"]["m-Q8_0.gguf"]) // 2, False
    with Terminal([FIRESIDE, "chat", "a/m", "hi"]) as terminal:
        # The engine's first message comes while the model's bar stands still, and must leave it.
        terminal.expect("50%")
        indexes.begin.set()
        terminal.until(lambda: "Fetching the engine" in terminal.text)
        terminal.until(lambda: terminal.text.count("%") == 2 and hub.stopped.is_set())
        hub.release.set()
        indexes.release.set()
        assert terminal.wait() == 0
        assert "Hello" in terminal.text and "%" not in terminal.text


@pytest.mark.posix("nothing is compiled on Windows")
def test_a_pull_that_fails_ends_the_compile_beside_it(indexes, hub, tmp_path, monkeypatch):
    indexes.wheels.clear()
    (tmp_path / "c++").touch(0o755)
    pid = tmp_path / "pid"
    endless = f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(999)"
    (tmp_path / "pip.py").write_text(endless)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hub.stop_at, hub.drops, hub.checksums["m-Q8_0.gguf"] = 1, False, "0" * 64
    chat = start("chat", "a/m", "hi")
    wait_for(lambda: pid.exists() and pid.read_text())
    hub.release.set()
    assert "checksum" in chat.communicate()[1] and chat.returncode == 1
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_server_sets_the_engine_up_and_says_so_if_it_is_lost(indexes, model):
    with serving() as server:
        assert server.say(model=model) == "Hello"
        fireside("stop", model)
        shutil.rmtree(bindings.require())
        assert "the engine is not set up yet" in server.chat(model=model).text


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it patches x86 code")
def test_a_wheel_for_another_processor_is_named_and_never_used(indexes, model):
    indexes.wheels["cpu"] = {WHEEL: make_wheel(for_another_processor(real_files()))}
    chat = fireside("chat", model, "hi")
    assert chat.returncode == 1 and bindings.find() is None
    assert "illegal instruction" in chat.stderr
    assert ("it needs a C++ compiler" in chat.stderr) == toolchains.can_compile()


def test_setup_replaces_an_engine_that_was_damaged(indexes, model):
    assert fireside("setup").returncode == 0
    (bindings.require() / "llama_cpp/llama_cpp.py").unlink()
    assert "fireside setup" in fireside("chat", model, "hi").stderr
    assert "getting it afresh" in fireside("setup").stderr
    assert fireside("chat", model, "hi").stdout == "Hello\n"


@pytest.mark.windows
def test_windows_refuses_to_compile_in_one_line(indexes):
    refusal = fireside("setup", "--compile")
    assert refusal.returncode and "does not compile the engine on Windows" in refusal.stderr


@pytest.mark.windows
def test_a_dll_in_the_working_folder_is_not_loaded(indexes, tmp_path):
    shutil.copy(Path(sys.base_prefix, "python3.dll"), tmp_path / "ggml-base.dll")
    assert fireside("setup", cwd=tmp_path).returncode == 0
