"""Draft heads from the hub to the engine."""

import json

import pytest

from fireside.runtime.store import library, manifest
from tests.conftest import fireside
from tests.support.heads import counting_model

MODEL, HEAD = "m-Q4_K_M.gguf", "MTP/m-Q8_0-MTP.gguf"


def model_and_head(folder, kind):
    return [path.read_bytes() for path in counting_model(folder, kind)]


def run(*args):
    done = fireside(*args)
    assert done.returncode == 0, done.stderr
    return done


def chat(name="a/m"):
    return run("chat", name, "hi", "--max-tokens", 20, "--temperature", 0)


def uses_head():
    (status,) = json.loads(run("ps", "--json").stdout)
    assert run("ps").stdout.split()[-1] == ("yes" if status["draft_head"] else "no")
    return status["draft_head"]


def whole_downloads(hub):
    return [name for name, byte_range in hub.downloads() if not byte_range]


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("mtp beside", HEAD),
        ("mtp beside", f"MTP/{MODEL}"),
        ("assistant", "mtp-m-Q8_0.gguf"),
        ("eagle3", "eagle3-m-Q8_0.gguf"),
    ],
)
def test_a_pull_downloads_the_head_and_the_engine_uses_it(hub, tmp_path, kind, path):
    model, head = model_and_head(tmp_path, kind)
    hub.repos["a/m"] = {MODEL: model, path: head, "dflash-m-Q8_0.gguf": b"other"}
    assert "with its draft head" in run("pull", "a/m").stderr
    assert "dflash-m-Q8_0.gguf" not in dict(hub.downloads())
    (stored,) = library.models()
    assert (stored.path.read_bytes(), stored.head.read_bytes()) == (model, head)
    assert str(stored.head) in run("show", "a/m").stdout
    assert "warning: the draft head" not in chat().stderr
    assert uses_head()


def test_pulling_again_adds_only_the_head_and_a_loaded_model_starts_using_it(hub, tmp_path):
    model, head = model_and_head(tmp_path, "mtp beside")
    hub.repos["a/m"] = {MODEL: model}
    alone = chat().stdout
    assert not uses_head()
    hub.repos["a/m"][HEAD], hub.requests = head, []
    run("pull", "a/m")
    assert whole_downloads(hub) == ["m-Q8_0-MTP.gguf"]
    assert chat().stdout == alone
    assert uses_head()
    assert manifest.read(library.find("a/m").path.parent).version == 1


@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed"])
def test_a_damaged_head_gives_a_warning_and_a_pull_repairs_it(hub, tmp_path, damage):
    model, head = model_and_head(tmp_path, "assistant")
    hub.repos["a/m"] = {MODEL: model, HEAD: head}
    expected, path = chat().stdout, library.find("a/m").head
    run("stop")
    path.unlink()
    if damage != "missing":
        path.write_bytes(head[:-100] if damage == "cut" else bytes(len(head)))
    done = chat()
    assert "warning: the draft head is not used" in done.stderr
    assert done.stdout == expected and not uses_head()
    run("pull", "a/m")
    assert path.read_bytes() == head


@pytest.mark.parametrize(
    ("model", "head", "words"),
    [("mtp", "mtp beside", "holds one"), ("eagle3", "assistant", "cannot use it")],
)
def test_a_head_that_would_not_be_used_is_not_fetched(hub, tmp_path, model, head, words):
    hub.repos["a/m"] = {
        MODEL: model_and_head(tmp_path, model)[0],
        HEAD: model_and_head(tmp_path, head)[1],
    }
    assert words in run("pull", "a/m").stderr
    assert whole_downloads(hub) == [MODEL]
    assert json.loads(run("show", "a/m", "--json").stdout)["draft_head"] == (model == "mtp")


def test_pulling_only_a_head_is_refused(hub):
    hub.repos = {"a/m": {MODEL: b"model", HEAD: b"head"}, "a/d": {"m-DFlash-Q8_0.gguf": b"head"}}
    for name in (f"a/m/{HEAD}", "a/d"):
        assert "is a draft head, not a model" in fireside("pull", name).stderr
    assert hub.downloads() == []
