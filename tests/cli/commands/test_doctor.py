"""`fireside doctor`, and the other commands when the engine is broken."""

import pytest
import typer

from fireside.cli.commands import doctor
from fireside.runtime.core import bindings, gpu_driver, hardware, system
from fireside.runtime.install import probe
from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model

if system.IS_WINDOWS:
    ILLEGAL_INSTRUCTION = "import os; os._exit(0xC000001D - 2**32)"
else:
    ILLEGAL_INSTRUCTION = "import signal; signal.raise_signal(signal.SIGILL)"
# Stand-ins for the bindings, and what doctor should say of each.
BROKEN = {
    "raise FileNotFoundError(\"Shared library with base name 'llama' not found\")": "its library",
    ILLEGAL_INSTRUCTION: "built for another processor",
}


@pytest.fixture
def model(home, tmp_path):
    return install(scripted_model(tmp_path / "m.gguf", "Hello"), "t/m")


def test_doctor_reports_engine_memory_store_and_server(model, home):
    assert "not running" in fireside("doctor").stdout
    fireside("chat", model, "hi")
    report = fireside("doctor")
    assert report.returncode == 0, report.stdout
    for fact in ["llama-cpp-python 0.3", "RPC", "GB free of", "1 found", str(home), "t/m on "]:
        assert fact in report.stdout


@pytest.mark.parametrize(("code", "cause"), BROKEN.items(), ids=["library", "SIGILL"])
def test_a_broken_engine_is_named_with_its_fix(model, tmp_path, monkeypatch, code, cause):
    (tmp_path / "llama_cpp.py").write_text(code)
    (tmp_path / f"{bindings.DIST_NAME}.dist-info").mkdir()
    monkeypatch.setenv("FIRESIDE_ENGINE", str(tmp_path))
    assert fireside("--help").returncode == 0
    assert model in fireside("list").stdout
    report = fireside("doctor")
    assert report.returncode == 1 and cause in report.stdout and "fireside setup" in report.stdout
    assert "1 found" in report.stdout
    worker = [] if system.IS_WINDOWS else [("worker", "--port", 0)]
    for command in [("chat", model, "hi"), *worker]:
        result = fireside(*command)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert "fireside setup" in result.stderr


def test_an_unused_gpu_gets_the_command_that_mends_it(home, monkeypatch, capsys):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cuda")
    monkeypatch.setattr(probe, "probe", lambda: probe.BindingsReport([], True, ""))
    with pytest.raises(typer.Exit):
        doctor.doctor()
    assert "run: fireside setup --backend cuda" in capsys.readouterr().out


@pytest.mark.parametrize("features", ["AVX2 = 1", "AVX2 = 1 | AVX512 = 1"])
@pytest.mark.posix("Windows does not compile")
def test_an_engine_short_of_the_processor_gets_the_command_too(home, monkeypatch, capsys, features):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cpu")
    monkeypatch.setattr(hardware, "processor_features", lambda: ["avx2", "avx512f"])
    monkeypatch.setattr(probe, "probe", lambda: probe.BindingsReport([], False, features))
    doctor.doctor()
    assert ("fireside setup --compile" in capsys.readouterr().out) == ("AVX512" not in features)


def test_a_wrong_config_file_is_a_problem(home):
    (home / "config.toml").write_text("thraeds = 1\n")
    report = fireside("doctor")
    assert report.returncode == 1 and "thraeds" in report.stdout
