"""`fireside add`, and `rm` of what it added."""

import json

import pytest

from fireside.runtime.store import library
from tests.conftest import fireside
from tests.support.heads import counting_model
from tests.support.models import install
from tests.support.scripted import scripted_model


@pytest.fixture
def file(home, tmp_path):
    return scripted_model(tmp_path / "my model.gguf", "Seven")


def test_a_name_runs_the_file_in_place_and_rm_leaves_the_file(file, home, hub):
    assert fireside("add", "Mine:7b", file.name, cwd=file.parent).returncode == 0
    assert list(home.rglob("*.gguf")) == []
    assert fireside("chat", "mine:7b", "hi").stdout.strip() == "Seven"
    (row,) = json.loads(fireside("list", "--json").stdout)
    assert (row["name"], row["source"], row["path"]) == ("Mine:7b", "added", str(file))
    assert "nothing to pull" in fireside("pull", "mine:7b").stderr
    assert fireside("pull", "--all").returncode == 0 and hub.requests == []
    done = fireside("rm", "absent", "MINE:7b")
    assert done.returncode == 1 and "its file stays" in done.stderr
    assert file.exists() and library.models() == []


def test_a_name_can_be_repointed_only_once_its_file_is_gone(file, tmp_path):
    fireside("add", "mine", file)
    other = scripted_model(tmp_path / "other.gguf", "Eight")
    assert "already names" in fireside("add", "mine", other).stderr
    file.unlink()
    assert "fireside add mine FILE" in fireside("chat", "mine", "hi").stderr
    assert "mine" in fireside("list").stdout
    assert fireside("add", "mine", other).returncode == 0
    assert library.find("mine").path == other


def test_invalid_names_and_files_that_are_not_models_are_refused(file, home, tmp_path):
    with (home / "config.toml").open("a") as config:
        config.write('[presets.tuned]\nmodel = "smollm2"\n')
    (tmp_path / "text.gguf").write_text("words")
    cases = [(name, file, "cannot be a model's name") for name in ("../x", "a+b", "m.gguf", "")]
    cases += [("gemma4", file, "short names"), ("tuned", file, "preset")]
    cases += [("x", tmp_path / "text.gguf", "not a GGUF"), ("x", tmp_path, "no model file")]
    cases += [("x", counting_model(tmp_path, "eagle3")[1], "draft head")]
    for name, path, words in cases:
        done = fireside("add", name, path)
        assert done.returncode and words in done.stderr, name
    assert library.models() == []


def test_version_1_opens_and_a_newer_or_damaged_name_hides_no_other(file, home):
    install(file, "a/m")
    (home / "names").mkdir()
    for name, version in {"old": 1, "new": 2}.items():
        record = {"name": name, "path": str(file), "version": version}
        (home / f"names/{name}.json").write_text(json.dumps(record))
    (home / "names/torn.json").write_text("{")
    assert [model.name for model in library.models()] == ["old", "a/m"]
    assert "newer fireside" in fireside("add", "new", file).stderr
