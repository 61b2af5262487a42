"""Quants that llama.cpp has removed, or that only its forks have."""

import struct

import pytest

from fireside.runtime.store import library
from tests.conftest import fireside
from tests.support.scripted import scripted_model

Q4_0_8_8, FORKS_TYPE = 33, 144


@pytest.fixture
def model(tmp_path):
    return scripted_model(tmp_path / "m.gguf", "Hello").read_bytes()


def with_type(model, ggml_type):
    """Give the embeddings another type, and add bytes so that this file is the larger."""
    name = b"token_embd.weight"
    at = model.index(name) + len(name) + struct.calcsize("<IQQ")
    return model[:at] + struct.pack("<I", ggml_type) + model[at + 4 :] + bytes(64)


def whole_downloads(hub):
    return [name for name, byte_range in hub.downloads() if not byte_range]


@pytest.mark.parametrize("quant", ["Q4_0_8_8", "IQ4_KS", "Q8_0_R8"])
def test_it_is_never_chosen_and_naming_it_downloads_nothing(hub, model, quant):
    bad = with_type(model, Q4_0_8_8 if quant == "Q4_0_8_8" else FORKS_TYPE)
    hub.repos["a/m"] = {f"m-{quant}.gguf": bad, "m-Q3_K_XL.gguf": model}
    named = fireside("pull", f"a/m/m-{quant}.gguf")
    assert named.returncode and "has removed" in named.stderr and "pull a/m alone" in named.stderr
    assert fireside("pull", "a/m").returncode == 0
    assert whole_downloads(hub) == ["m-Q3_K_XL.gguf"]


def test_a_repository_with_no_other_is_refused(hub):
    hub.repos["a/m"] = {"m-Q4_0_4_4.gguf": b"x", "m-Q4_0_8_8.gguf": b"xx"}
    assert "has only quants that llama.cpp has removed" in fireside("pull", "a/m").stderr
    assert not hub.downloads()


def test_a_stored_one_says_why_it_does_not_load_and_a_pull_replaces_it(hub, model):
    hub.repos["a/m"] = {"m-Q4_K_XL.gguf": model, "m-Q3_K_M.gguf": model}
    assert fireside("pull", "a/m/m-Q4_K_XL.gguf").returncode == 0
    bad = hub.repos["a/m"]["m-Q4_K_XL.gguf"] = with_type(model, Q4_0_8_8)
    library.models()[0].path.write_bytes(bad)
    assert "in a quant that this engine cannot load" in fireside("chat", "a/m", "hi").stderr
    assert "the engine cannot load m-Q4_K_XL.gguf" in fireside("pull", "a/m").stderr
    assert fireside("chat", "a/m:Q3_K_M", "hi").stdout == "Hello\n"
