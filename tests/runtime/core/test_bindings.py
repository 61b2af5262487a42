"""Which engine an environment uses."""

import sys

import pytest

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError


def engine(folder, stem=bindings.STEM):
    (folder / f"{stem}.dist-info").mkdir(parents=True)
    (folder / "llama_cpp").mkdir()
    (folder / "llama_cpp/__init__.py").touch()
    return folder


@pytest.fixture
def enter(home, tmp_path, monkeypatch):
    """Switch to an environment of a name, and return its folder of packages."""
    monkeypatch.delenv("FIRESIDE_ENGINE")
    monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    standard = [
        path for path in sys.path if path.startswith(sys.base_prefix) and "site" not in path
    ]

    def enter(name):
        monkeypatch.setattr(sys, "prefix", str(tmp_path / name))
        monkeypatch.setattr(sys, "path", [str(tmp_path / name), *standard])
        return tmp_path / name

    return enter


def test_an_environment_keeps_its_own_engine_until_it_is_set_up_itself(enter):
    enter("new")
    bindings.choose(shared := engine(bindings.store() / "shared"))
    enter("another")
    assert bindings.find() == shared
    own = engine(enter("old"))
    assert bindings.find() == own
    bindings.choose(shared)
    assert bindings.find() == shared


def test_another_version_in_the_environment_is_not_the_engine(enter):
    engine(enter("old"), "llama_cpp_python-0.3.1")
    with pytest.raises(EngineError, match="not set up"):
        bindings.require()


def test_machines_that_share_a_home_each_have_their_engine(enter, monkeypatch):
    enter("new")
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx2", "avx512f"])
    bindings.choose(wide := engine(bindings.store() / "wide"))
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx2"])
    assert bindings.find() is None
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx512f", "smep", "avx2"])
    assert bindings.find() == wide


def test_a_named_folder_must_hold_the_engine(home, monkeypatch):
    monkeypatch.setenv("FIRESIDE_ENGINE", str(home))
    with pytest.raises(EngineError, match="FIRESIDE_ENGINE names"):
        bindings.require()
