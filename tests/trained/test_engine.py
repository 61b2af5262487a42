"""The real Zig, which pip fetches, and a real abort of ggml's."""

import pytest

from fireside.runtime.kernels import build
from tests.conftest import fireside
from tests.support.models import real_model
from tests.support.no_compiler import Machine
from tests.trained.conftest import EXPERTS

pytestmark = pytest.mark.trained


@pytest.mark.skipif(not build.supported_instruction_sets(), reason="it needs x86-64 Linux")
def test_the_real_zig_builds_kernels_that_pass_their_self_test(home, tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    machine.chat()
    machine.wait_for_zig()
    machine.chat()
    assert machine.runs_our_kernels() and not machine.leftovers()
    assert "fireside's CPU kernels run" in machine.run("doctor")


def test_a_load_that_aborts_names_the_option_to_leave_out(home):
    chat = fireside("chat", real_model(f"{EXPERTS}:Q4_K_M"), "--kv-type", "q8_0", "Hi")
    assert "ggml-impl.h:" in chat.stderr and "hint: leave out --kv-type," in chat.stderr
