"""Which build of the bindings is used."""

import pytest

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError


def fake_bindings(folder, stem=bindings.DIST_NAME):
    (folder / f"{stem}.dist-info").mkdir(parents=True)
    return folder


@pytest.fixture(autouse=True)
def no_override(home, monkeypatch):
    monkeypatch.delenv("FIRESIDE_ENGINE")


def test_the_variable_beats_the_folder_that_was_set_up(tmp_path, monkeypatch):
    bindings.select(shared := fake_bindings(bindings.install_root() / "shared"))
    assert bindings.require() == shared
    monkeypatch.setenv("FIRESIDE_ENGINE", str(fake_bindings(tmp_path / "own")))
    assert bindings.require() == tmp_path / "own"


def test_a_folder_with_another_version_is_not_used():
    bindings.select(fake_bindings(bindings.install_root() / "old", "llama_cpp_python-0.3.1"))
    with pytest.raises(EngineError, match="not set up"):
        bindings.require()


def test_machines_that_share_a_home_each_have_their_own_selection(monkeypatch):
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx2", "avx512f"])
    bindings.select(wide := fake_bindings(bindings.install_root() / "wide"))
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx2"])
    assert bindings.find() is None
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx512f", "smep", "avx2"])
    assert bindings.find() == wide


def test_the_variable_must_name_a_folder_with_the_bindings(home, monkeypatch):
    monkeypatch.setenv("FIRESIDE_ENGINE", str(home))
    with pytest.raises(EngineError, match="FIRESIDE_ENGINE names"):
        bindings.require()
