"""The quant, and the first model, that suit a machine's memory."""

import pytest

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.install import probe
from fireside.runtime.placement.sizes import Device
from fireside.runtime.store.hub.selection import select_variant, suggest_models
from fireside.runtime.store.reference import Reference, parse
from fireside.runtime.store.variants import RepoContents


def chosen_quant(gigabytes, quant=""):
    variants = RepoContents([f"m-{label}.gguf" for label in gigabytes], len).variants
    ref = Reference("a/m", quant)
    variant, _ = select_variant(
        variants, ref, lambda each: gigabytes[each.quant] * 1e9, probe.gpu_memory
    )
    return variant.quant


def test_only_whole_labels_match():
    labels = dict.fromkeys(["Q4_K_M", "UD-Q4_K_XL", "Q6_K", "UD-Q6_K_XL", "IQ4_XS", "BF16"], 1)
    assert chosen_quant(labels, parse("a/m:q6_k").quant) == "Q6_K"
    for near in ["Q4_K", "Q4_XS", "F16"]:
        with pytest.raises(NotFound, match="it has: BF16, IQ4_XS, Q4_K_M"):
            chosen_quant(labels, near)


@pytest.fixture
def simulate(monkeypatch):
    def memory(ram, backend="cpu", gpu=0, kind="discrete"):
        engine = probe.BindingsReport([Device("GPU0", "", kind, 0, int(gpu * 1e9))], True, "")
        monkeypatch.setattr(hardware, "total_memory", lambda: ram * 1e9)
        monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: backend)
        monkeypatch.setattr(probe, "probe", lambda: engine)

    return memory


def test_the_quant_and_the_suggestions_depend_on_ram(simulate):
    simulate(8)
    assert chosen_quant({"Q4_K_M": 0.5, "Q8_0": 1}) == "Q8_0"
    assert chosen_quant({"Q4_K_M": 2.5, "Q8_0": 4.3}) == "Q4_K_M"
    assert chosen_quant({"Q2_K": 3, "Q3_K_M": 4, "Q4_K_M": 5}) == "Q3_K_M"
    with pytest.raises(FiresideError, match="pull a/m:Q2_K"):
        chosen_quant({"Q2_K": 9, "Q4_K_M": 15})
    assert list(suggest_models(probe.gpu_memory)) == ["qwen3.5:4b", "qwen3.5:0.8b", "smollm2"]


def test_a_lone_quant_is_taken_if_it_can_run_at_all(simulate):
    simulate(16)
    assert chosen_quant({"MXFP4": 12}) == "MXFP4"
    with pytest.raises(FiresideError, match="pull a/m:MXFP4"):
        chosen_quant({"MXFP4": 63})
    assert chosen_quant({"MXFP4": 63}, "MXFP4") == "MXFP4"


def test_the_quant_and_the_suggestions_depend_on_vram(simulate):
    simulate(16, "cuda", 24)
    assert chosen_quant({"Q2_K": 9, "Q4_K_M": 19}) == "Q4_K_M"
    assert next(iter(suggest_models(probe.gpu_memory))) == "qwen3.8:27b"
    simulate(64, "cuda", 4)
    assert chosen_quant({"Q4_K_M": 1.3, "Q8_0": 2.2}) == "Q4_K_M"
    assert next(iter(suggest_models(probe.gpu_memory))) == "qwen3.5:9b"
    simulate(64, "vulkan", 32, "integrated")
    assert next(iter(suggest_models(probe.gpu_memory))) == "qwen3.5:9b"
