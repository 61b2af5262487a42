"""Which quant a converted model gets, and llama.cpp's part in making it."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from fireside.cli.terminal.reporters import PullReporter
from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import library, manifest
from fireside.runtime.store.convert import estimate, plan, writer
from fireside.runtime.store.header import read_header
from fireside.runtime.store.hub import selection
from fireside.runtime.store.hub.repository import Repository
from tests.conftest import fireside
from tests.runtime.store.convert.repositories import MOE, safetensors, tiny_repository, tiny_weights


@pytest.fixture
def hub(hub):
    hub.repos["a/m"] = tiny_repository()
    return hub


def files_left():
    return {path.name for path in manifest.root().rglob("*.gguf")}


def test_a_named_k_quant_is_made_and_then_kept(hub):
    hub.repos["a/m"] = tiny_repository(MOE)
    assert "quantising to Q4_K_M" in fireside("pull", "a/m:q4_k_m").stderr
    model = library.find("a/m:Q4_K_M")
    assert (read_header(model.path).quant, model.size) == ("Q4_K_M", model.path.stat().st_size)
    assert {path.name for path in model.path.parent.iterdir()} == {"model.gguf", "manifest.json"}
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model.path).tensors}
    made = tensors["blk.0.attn_output.weight"]
    assert made.tensor_type == gguf.GGMLQuantizationType.Q4_K
    original = tiny_weights(MOE)["model.layers.0.self_attn.o_proj.weight"]
    assert np.std(gguf.quants.dequantize(made.data, made.tensor_type) - original) < 0.01
    for name in ("a/m", "a/m:Q4_K_M", "--all"):
        assert "a/m:Q4_K_M is up to date" in fireside("pull", name).stderr


@pytest.mark.parametrize("quant", estimate.QUANT_MIXES)
def test_each_quants_size_is_close_to_its_estimate(hub, pull_here, quant):
    hub.repos["a/m"] = tiny_repository({"num_hidden_layers": 8})
    repository = Repository("a/m", "main", PullReporter().notify)
    _, [output] = plan.plan_conversion("a/m", repository.paths, repository.read)
    estimate_bytes = writer.file_sizes(output)[quant]
    model = pull_here(quant)
    assert read_header(model.path).quant == quant
    assert model.size == pytest.approx(estimate_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("small_bytes", "memory_bytes", "quant"),
    [(1e6, 10e6, "Q8_0"), (4e5, 10e6, "Q4_K_M"), (1e6, 3.5e5, "Q3_K_S")],
)
def test_the_quant_is_chosen_as_for_a_download(
    pull_here, monkeypatch, small_bytes, memory_bytes, quant
):
    monkeypatch.setattr(selection, "MAX_Q8_BYTES", small_bytes)
    monkeypatch.setattr(hardware, "total_memory", lambda: int(memory_bytes))
    assert read_header(pull_here().path).quant == quant


def test_a_stored_q8_0_stays_though_another_quant_would_be_chosen_now(pull_here, monkeypatch):
    first = pull_here()
    monkeypatch.setattr(selection, "MAX_Q8_BYTES", 0)
    assert [pull_here()] == library.pulled_models() == [first]


def test_q8_0_needs_no_bindings(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("FIRESIDE_ENGINE", str(tmp_path))
    assert fireside("pull", "a/m").returncode == 0
    assert "FIRESIDE_ENGINE names" in fireside("pull", "a/m:Q4_K_M").stderr


def test_a_quant_that_cannot_be_made_is_refused_before_the_weights_are_fetched(hub):
    output = fireside("pull", "a/m:IQ1_S").stderr
    assert "cannot be converted to IQ1_S" in output and "Q4_K_M" in output
    assert ("model.safetensors", None) not in hub.downloads()


def test_a_preview_lists_the_quants_that_can_be_made(hub):
    shown = json.loads(fireside("show", "a/m:Q4_K_M", "--json").stdout)
    chosen = {row["name"]: row["chosen"] for row in shown["quants"]}
    assert (shown["quant"], chosen["a/m:Q4_K_M"], chosen["a/m:Q8_0"]) == ("Q4_K_M", True, False)


def test_the_disk_must_hold_the_unquantized_copy_too(hub, pull_here, monkeypatch):
    weights_bytes = len(hub.repos["a/m"]["model.safetensors"])
    usage = SimpleNamespace(free=2 * weights_bytes)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(FiresideError, match="of disk space"):
        pull_here("Q4_K_M")
    assert pull_here("Q8_0").quant == "Q8_0"


def test_a_failure_to_quantize_is_an_error_and_leaves_only_the_download(hub):
    weights = tiny_weights()
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = np.nan
    hub.repos["a/m"]["model.safetensors"] = safetensors(weights)
    done = fireside("pull", "a/m:Q4_K_M")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "could not quantise the model to Q4_K_M" in done.stderr and "invalid data" in done.stderr
    assert files_left() == set()


def test_ctrl_c_while_quantizing_leaves_only_the_download(hub, pull_here, monkeypatch):
    def interrupt(*_):
        if files_left() >= {"model.gguf"}:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PullReporter, "progress", interrupt)
        pull_here("Q4_K_M")
    assert files_left() == set()
    hub.requests = []
    assert pull_here("Q4_K_M").quant == "Q4_K_M"
    assert ("model.safetensors", None) not in hub.downloads()
