"""What the user is told about a placement."""

from fireside.runtime.core import hardware
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.placement.explain import unused_gpu
from tests.runtime.placement.test_fit import told


def test_a_context_longer_than_the_model_was_trained_for_brings_a_warning():
    assert told(trained=4096, ctx=4096) == []
    [notice] = told(trained=4096, ctx=4097)
    assert notice.warning and "trained on 4,096 tokens" in notice.text


def test_an_unused_gpu_is_named_unless_the_user_chose_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_backend", lambda: "cuda")
    [notice] = unused_gpu(LoadOptions())
    assert "fireside setup --backend cuda" in notice.text
    assert unused_gpu(LoadOptions(device="cpu")) == unused_gpu(LoadOptions(gpu_layers=0)) == []
