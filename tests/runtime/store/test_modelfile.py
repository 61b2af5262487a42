"""An Ollama model runs with its Modelfile's system prompt, parameters and messages."""

import json

import pytest

from fireside.runtime.core import config
from fireside.runtime.core.requests import Target
from fireside.runtime.models.resolver import resolve
from fireside.runtime.store.library import Library
from tests.conftest import fireside
from tests.support.scripted import scripted_model

CUES = {"@pirate": ["Ar", "rr", "!"], "@example": ["Seen"]}


@pytest.fixture
def create(home, tmp_path):
    """Store a model as `ollama create` does."""
    store = tmp_path / ".ollama/models"
    (store / "blobs").mkdir(parents=True)
    scripted_model(store / "blobs/model", "Hi", cues=CUES)

    def create(name, **layers):
        kind = "application/vnd.ollama.image"
        listed = [{"mediaType": f"{kind}.model", "digest": "model"}]
        for layer, content in layers.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (store / f"blobs/{name}-{layer}").write_text(text)
            listed.append({"mediaType": f"{kind}.{layer}", "digest": f"{name}:{layer}"})
        (folder := store / f"manifests/registry.ollama.ai/library/{name}").mkdir(parents=True)
        (folder / "latest").write_text(json.dumps({"layers": listed}))

    return create


def test_models_of_one_file_each_answer_as_their_modelfile_says(create):
    create("plain")
    create("pirate", system="@pirate", params={"stop": ["!"], "mirostat": 0, "num_gpu": 99})
    create("brief", system="@pirate", params={"num_predict": 1, "mirostat": 2})
    turns = [{"role": "user", "content": "@example"}, {"role": "assistant", "content": "So"}]
    create("taught", messages=turns)
    assert fireside("chat", "https://ollama.com/library/plain", "x").stdout == "Hi\n"
    pirate = fireside("chat", "pirate", "x", "--no-stdin")
    assert pirate.stdout == "Arrr\n" and "Modelfile" not in pirate.stderr
    assert fireside("chat", "pirate", "x", "-s", "Be plain").stdout == "Hi\n"
    brief = fireside("chat", "brief", "x")
    assert (brief.returncode, brief.stdout) == (0, "Ar\n") and "mirostat" in brief.stderr
    assert fireside("chat", "taught", "x").stdout == "Seen\n"


def test_a_modelfile_overrides_the_defaults_but_not_a_preset(create, home):
    params = {"temperature": 0.1, "top_k": 5, "num_ctx": 512, "top_p": 7, "functions": ["x.py"]}
    create("pirate", system="Arr", params=params)
    defaults = "temperature = 1\ntop_k = 50\nmin_p = 0.2\nsystem = 'Hi'\n"
    (home / "config.toml").write_text(f"{defaults}[presets.p]\nmodel = 'pirate'\ntop_k = 50\n")
    for name, top_k in ("pirate", 5), ("p", 50):
        found = resolve(Target(name), config.read(), Library())
        sampling = found.preset.sampling
        assert (sampling.temperature, sampling.top_k, sampling.min_p) == (0.1, top_k, 0.2)
        assert (found.preset.system, found.ctx) == ("Arr", 512)
        assert found.stored.modelfile.unused == ["top_p", "functions"]
