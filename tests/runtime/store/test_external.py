"""Finding the models in other tools' stores."""

import json
import shutil

import pytest

from fireside.runtime.core.errors import NotFound
from fireside.runtime.store import library
from tests.conftest import fireside
from tests.support.heads import counting_model


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_other_tools_models_are_listed_and_never_deleted(home, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    files = {
        "huggingface/hub/models--a--b/snapshots/1/b-Q4_0.gguf": "",
        "huggingface/hub/models--a--b/snapshots/1/b-Q8_0-00001-of-00002.gguf": "",
        ".lmstudio/models/a/b/b-Q4_0.gguf": "",
        "ollama/blobs/sha256-ab": "",
        "ollama/manifests/registry.ollama.ai/library/phi/latest": json.dumps({"layers": [layer]}),
        "ollama/manifests/registry.ollama.ai/library/broken/latest": "{",
    }
    write(tmp_path, files)
    sources = {model.name: model.source for model in library.models()}
    assert sources == {"a/b:Q4_0": "huggingface", "phi": "ollama", "lmstudio:a/b:Q4_0": "lmstudio"}
    assert "ollama rm" in fireside("rm", "phi:latest").stderr
    assert library.find("phi").path.exists()


def test_ollamas_v2_manifests_are_read_and_clashing_names_get_a_prefix(home, tmp_path):
    def manifest(*digests):
        kind = "application/vnd.ollama.image.model"
        return json.dumps({"layers": [{"mediaType": kind, "digest": each} for each in digests]})

    runners = [("mlx", "absent"), ("ggml", "for-ggml"), ("llamacpp", "for-llamacpp")]
    children = [{"mediaType": "", "runner": runner, "digest": blob} for runner, blob in runners]
    write(
        tmp_path / ".ollama/models",
        {
            "blobs/old": "",
            "blobs/new": "",
            "blobs/for-ggml": manifest("old"),
            "blobs/for-llamacpp": manifest("new"),
            "manifests/registry.ollama.ai/library/phi/latest": manifest("old"),
            "manifests-v2/ollama.com/library/phi/latest": json.dumps({"manifests": children}),
            "manifests-v2/ollama.com/library/gemma4/latest": manifest("old"),
            "manifests-v2/ollama.com/library/llama3.2/3b": manifest("old"),
            "manifests-v2/ollama.com/me/split/latest": manifest("old", "new"),
        },
    )
    files = {model.name: model.path.name for model in library.models()}
    assert files == {"phi": "new", "ollama:gemma4": "old", "llama3.2:3b": "old"}
    with pytest.raises(NotFound, match="fireside pull gemma4"):
        library.find("gemma4")


@pytest.mark.parametrize(
    "layout", ["huggingface/hub/models--{}--{}/snapshots/1", ".lmstudio/models/{}/{}"]
)
def test_heads_go_with_their_models_and_are_never_listed(home, tmp_path, layout):
    model, head = counting_model(tmp_path, "assistant")
    folder, lone = (tmp_path / layout.format("a", repo) for repo in ("m", "m-assistant"))
    write(folder, {"dflash-m-Q8_0.gguf": "", "MTP/m-Q8_0-MTP.gguf": ""})
    lone.mkdir(parents=True)
    shutil.copy(model, folder / "m-Q4_0.gguf")
    shutil.copy(head, folder / "MTP/m-Q8_0-MTP.gguf")
    shutil.copy(head, lone / "m-assistant-Q8_0.gguf")
    assert [model.name for model in library.models()] == ["a/m:Q4_0"]
    assert fireside("chat", "a/m", "hi", "--choices", "a,b").returncode == 0
    assert json.loads(fireside("ps", "--json").stdout)[0]["draft_head"]
