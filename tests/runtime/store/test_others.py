"""References, the choice of a quant, and finding models in our store and in other tools'."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from fireside.cli.models import complete_model, ensure
from fireside.runtime import machine, setup
from fireside.runtime.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.llama.placement import Device
from fireside.runtime.store import library
from fireside.runtime.store.choice import choose, suggestions
from fireside.runtime.store.reference import Reference, parse
from fireside.runtime.store.variants import variants
from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.sources import real_template


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("SmolLM2:latest", Reference("HuggingFaceTB/SmolLM2-360M-Instruct")),
        ("gpt-oss:20b-q8_0", Reference("ggml-org/gpt-oss-20b-GGUF", "Q8_0")),
        ("hf.co/a/b:q4_k_m", Reference("a/b", "Q4_K_M")),
        ("https://huggingface.co/a/b/tree/main/Q6_K", Reference("a/b", "Q6_K")),
        (
            "https://hf.co/a/b/resolve/v1/x%20y.gguf?download=1",
            Reference("a/b", "", "x y.gguf", "v1"),
        ),
        ("a/b/m-00002-of-00002.gguf", Reference("a/b", file="m-00001-of-00002.gguf")),
        ("gpt-4o", None),
    ],
)
def test_references(text, meaning):
    assert parse(text) == meaning


def test_any_text_is_refused_or_stays_inside_and_reads_back():
    pieces = ["a/b", "a", "/", "/", "..", ":", "Q4_0", "x.gguf", "hf.co/", "%2F", "\0", "/tree/"]
    chance, accepted = random.Random(0), 0
    for _ in range(20_000):
        found = None
        with suppress(InvalidRequest):
            found = parse("".join(chance.choices(pieces, k=chance.randint(1, 6))))
        if found:
            accepted += 1
            assert ".." not in f"{found.repo}/{found.file}/{found.revision}".split("/")
            assert parse(str(found)) == found
    assert accepted > 100


def chosen(gigabytes, quant=""):
    found = variants(f"m-{label}.gguf" for label in gigabytes)
    return choose(found, Reference("a/m", quant), lambda each: gigabytes[each.quant] * 1e9)[0].quant


def test_only_whole_labels_match():
    labels = dict.fromkeys(["Q4_K_M", "UD-Q4_K_XL", "Q6_K", "UD-Q6_K_XL", "IQ4_XS", "BF16"], 1)
    assert chosen(labels, parse("a/m:q6_k").quant) == "Q6_K"
    for near in ["Q4_K", "Q4_XS", "F16"]:
        with pytest.raises(NotFound, match="it has: BF16, IQ4_XS, Q4_K_M"):
            chosen(labels, near)


@pytest.fixture
def simulate(monkeypatch):
    def memory(ram, backend="cpu", gpu=0, kind="discrete"):
        engine = setup.Engine([Device("GPU0", "", kind, 0, int(gpu * 1e9))], True, "")
        monkeypatch.setattr(machine, "total_memory", lambda: ram * 1e9)
        monkeypatch.setattr(machine, "gpu_backend", lambda: backend)
        monkeypatch.setattr(setup, "probe", lambda: engine)

    return memory


def test_the_quant_and_the_offer_follow_memory(simulate):
    simulate(8)
    assert chosen({"Q4_K_M": 0.5, "Q8_0": 1}) == "Q8_0"
    assert chosen({"Q4_K_M": 2.5, "Q8_0": 4.3}) == "Q4_K_M"
    assert chosen({"Q2_K": 3, "Q3_K_M": 4, "Q4_K_M": 5}) == "Q3_K_M"
    with pytest.raises(FiresideError, match="pull a/m:Q2_K"):
        chosen({"Q2_K": 9, "Q4_K_M": 15})
    assert list(suggestions()) == ["qwen3.5:4b", "qwen3.5:0.8b", "smollm2"]


def test_a_lone_quant_is_taken_if_it_can_run_at_all(simulate):
    simulate(16)
    assert chosen({"MXFP4": 12}) == "MXFP4"
    with pytest.raises(FiresideError, match="pull a/m:MXFP4"):
        chosen({"MXFP4": 63})
    assert chosen({"MXFP4": 63}, "MXFP4") == "MXFP4"


def test_the_quant_and_the_offer_follow_a_gpus_memory(simulate):
    simulate(16, "cuda", 24)
    assert chosen({"Q2_K": 9, "Q4_K_M": 19}) == "Q4_K_M"
    assert next(iter(suggestions())) == "qwen3.8:27b"
    simulate(64, "cuda", 4)
    assert chosen({"Q4_K_M": 1.3, "Q8_0": 2.2}) == "Q4_K_M"
    assert next(iter(suggestions())) == "qwen3.5:9b"
    simulate(64, "vulkan", 32, "integrated")
    assert next(iter(suggestions())) == "qwen3.5:9b"


def test_files_that_only_come_with_a_model_are_no_variants():
    others = ["imatrix.gguf", "m-f16.imatrix.gguf", "m.mmproj-Q8_0.gguf", "mtp-m-Q8_0.gguf"]
    assert [each.quant for each in variants([*others, "m-Q4_K_M-imatrix.gguf"])] == ["Q4_K_M"]


def test_a_store_of_version_1_opens(home):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/store-v1/models", home / "models")
    model = library.find("some/model-gguf:q4_k_m")
    assert (model.name, model.size) == ("Some/Model-GGUF", 550)
    assert model.path.name == "m-Q4_K_M-00001-of-00002.gguf"
    assert model.projector.name == "mmproj-F16.gguf"


def test_what_users_type_is_resolved_suggested_and_completed(home, tmp_path, monkeypatch):
    install(scripted_model(tmp_path / "m.gguf", "hi"), "acme/falcon")
    monkeypatch.chdir(tmp_path)
    assert ensure("m.gguf+sql") == f"{tmp_path}/m.gguf+sql"
    assert ensure("hf.co/ACME/falcon") == "acme/falcon"
    assert complete_model("ac") == ["acme/falcon"]
    with pytest.raises(NotFound, match="did you mean acme/falcon"):
        ensure("falcn")


def test_show_and_rm(home, tmp_path):
    template = real_template("Qwen-Qwen3-0.6B")
    install(scripted_model(tmp_path / "m.gguf", ["<think>", "a", "</think>"], template), "a/m")
    facts = json.loads(fireside("show", "a/m", "--json").stdout)
    assert (facts["thinks"], facts["tools"], facts["context"]) == (True, "native", 4096)
    assert fireside("show", "a/m", "--print-template").stdout == template
    assert fireside("rm", "a/m").returncode == 0
    assert library.models() == []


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


def test_ollamas_newer_store_and_its_namesakes_of_short_names(home, tmp_path):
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
