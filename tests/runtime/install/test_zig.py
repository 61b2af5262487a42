"""Our kernels on a machine with no compiler, through the real commands and the real pip."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from fireside.runtime.kernels import build
from tests.support.indexes import WHEEL, Indexes, real_wheel
from tests.support.no_compiler import Machine
from tests.support.servers import wait_for

pytestmark = pytest.mark.skipif(
    not build.supported_instruction_sets(), reason="the kernels are for x86-64 Linux"
)


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(machine.wheels))
    yield machine
    machine.hold.unlink(missing_ok=True)
    machine.wait_for_zig()


def test_first_answers_do_not_wait_and_the_loaded_model_then_switches(machine):
    machine.publish_zig()
    machine.hold.touch()
    assert "no C++ compiler" in machine.run("doctor") and not machine.processes("install.zig")
    chats = [machine.start("chat", machine.model, "hi") for _ in range(2)]
    outputs = [chat.communicate()[0] for chat in chats]
    assert all("Hello" in each for each in outputs) and "fetching Zig" in "".join(outputs)
    (linker,) = wait_for(machine.links)
    assert psutil.Process(linker).nice() > os.nice(0)
    if (group := Path(f"/proc/{linker}/autogroup")).exists():
        assert group.read_text().endswith("nice 19\n")
    assert "being built in the background" in machine.run("doctor")
    assert "reloading" not in machine.chat() and not machine.runs_our_kernels()
    machine.hold.unlink()
    machine.wait_for_zig()
    assert "the CPU kernels changed" in machine.chat() and machine.runs_our_kernels()
    assert machine.chat() == "Hello\n"
    assert len(machine.links()) == 1 and not machine.leftovers()


@pytest.mark.parametrize("fault", ["No matching distribution", "it broke"])
def test_a_failure_is_a_warning_and_is_tried_again_only_by_setup(machine, fault):
    if fault == "it broke":
        machine.publish_zig()
        (machine.folder / "fail").touch()
    machine.chat()
    machine.wait_for_zig()
    machine.run("stop")
    (log,) = build.zig_folder().glob("*.log")
    assert fault in log.read_text() and machine.leftovers() == [log.name]
    machine.publish_zig()
    (machine.folder / "fail").unlink(missing_ok=True)
    output = machine.chat()
    assert f"see {log}, then run: fireside setup" in output and "fetching" not in output
    with pytest.MonkeyPatch.context() as patch, Indexes() as indexes:
        indexes.wheels["cpu"] = {WHEEL: real_wheel()}
        patch.setenv("FIRESIDE_ENGINE_INDEX", indexes.url)
        assert "fireside's CPU kernels run" in machine.run("setup", "--backend", "cpu")
    assert not machine.leftovers()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_build_that_is_killed_leaves_nothing_for_long(machine, monkeypatch, name):
    machine.publish_zig()
    machine.hold.touch()
    machine.chat()
    wait_for(machine.links)
    (builder,) = machine.processes("install.zig")
    builder.send_signal(signal.Signals[name])
    machine.wait_for_zig()
    if name == "SIGKILL":
        assert (machine.scratch / "cached").exists()
        machine.run("stop")
        monkeypatch.setenv("FIRESIDE_KERNELS", "off")
        assert "Zig" not in machine.chat()
        machine.wait_for_zig()
    assert not machine.leftovers()


def test_zig_stands_in_for_a_compiler_only_once_that_has_failed(machine):
    machine.publish_zig()
    (machine.folder / "PATH/c++").symlink_to("/bin/false")
    assert "Zig" not in machine.chat()
    machine.run("stop")
    assert "fetching Zig" in machine.chat()
    machine.wait_for_zig()
    assert "fireside's CPU kernels run" in machine.run("doctor")
