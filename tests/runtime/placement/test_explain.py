"""What the user is told about a placement."""

from fireside.runtime.core import gpu_driver
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.placement.explain import explain_missing_gpu
from tests.runtime.placement.test_fit import notices_for


def test_a_context_longer_than_the_model_was_trained_for_brings_a_warning():
    assert notices_for(trained=4096, ctx=4096) == []
    [notice] = notices_for(trained=4096, ctx=4097)
    assert notice.warning and "trained on 4,096 tokens" in notice.text


def test_an_unused_gpu_is_named_unless_the_user_chose_the_cpu(monkeypatch):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cuda")
    [notice] = explain_missing_gpu(LoadOptions())
    assert "fireside setup --backend cuda" in notice.text
    assert (
        explain_missing_gpu(LoadOptions(device="cpu"))
        == explain_missing_gpu(LoadOptions(gpu_layers=0))
        == []
    )
