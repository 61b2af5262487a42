"""Models that earlier releases stored, under a short name that now points at another repository."""

import json

import pytest

from fireside.runtime.core.errors import NotFound
from fireside.runtime.store import library, manifest
from tests.conftest import fireside
from tests.support.scripted import scripted_model

OLD_REPO, NEW_REPO = "lmstudio-community/Qwen3.5-9B-GGUF", "unsloth/Qwen3.5-9B-MTP-GGUF"
FILE = "m-Q6_K.gguf"


def store(name, repo, data=b"old", **fields):
    """Write a model with the manifest fields of release 0.1, plus `fields`."""
    folder = manifest.folder_for(repo, "Q6_K")
    folder.mkdir(parents=True)
    (folder / FILE).write_bytes(data)
    files = [{"path": FILE, "size": len(data), "checksum": "0" * 64}]
    record = {"name": name, "repo": repo, "quant": "Q6_K", "files": files, "projector": None}
    record |= {"revision": "main", "commit": "", "version": 1}
    (folder / "manifest.json").write_text(json.dumps(record | fields))
    return folder / FILE


@pytest.mark.parametrize("stored_name", ["qwen3.5:9b", "qwen3.5:9b:Q6_K"])
def test_every_spelling_that_could_have_pulled_the_model_finds_it(home, stored_name):
    path = store(stored_name, OLD_REPO)
    for name in [stored_name, "qwen3.5:9b", "qwen3.5", "qwen3.5:9b-q6_k", OLD_REPO]:
        assert library.find(name).path == path
    for name in ["qwen3.5:9b:Q8_0", NEW_REPO]:
        with pytest.raises(NotFound):
            library.find(name)


def test_a_manifest_with_the_replaces_field_of_release_0_2_opens(home):
    path = store("qwen3.5:9b", NEW_REPO, head=None, replaces=OLD_REPO)
    assert library.find("qwen3.5").path == path


def test_the_model_runs_without_the_hub(hub, tmp_path):
    store("qwen3.5:9b", OLD_REPO, scripted_model(tmp_path / "m.gguf", "Old").read_bytes())
    assert fireside("chat", "qwen3.5", "hi").stdout.strip() == "Old"
    assert hub.requests == []


@pytest.mark.parametrize("argument", ["qwen3.5", "--all"])
def test_a_pull_updates_the_model_from_its_own_repository(hub, argument):
    store("qwen3.5:9b", OLD_REPO)
    hub.repos = {OLD_REPO: {FILE: b"updated", "m-Q8_0.gguf": b"8"}, NEW_REPO: {FILE: b"new"}}
    assert fireside("pull", argument).returncode == 0
    (model,) = library.models()
    assert (model.name, model.path.read_bytes()) == ("qwen3.5:9b", b"updated")


def test_after_rm_the_short_name_pulls_from_the_new_repository(hub):
    store("qwen3.5:9b", OLD_REPO)
    hub.repos = {NEW_REPO: {FILE: b"new"}}
    assert [fireside(command, "qwen3.5").returncode for command in ("rm", "pull")] == [0, 0]
    assert [model.path.read_bytes() for model in library.models()] == [b"new"]


def test_pulling_the_new_repository_by_its_own_name_deletes_nothing(hub):
    path = store("qwen3.5:9b", OLD_REPO)
    hub.repos = {NEW_REPO: {FILE: b"new"}}
    assert fireside("pull", NEW_REPO).returncode == 0
    assert library.find("qwen3.5").path.read_bytes() == b"new"
    assert library.find(OLD_REPO).path == path and path.exists()
