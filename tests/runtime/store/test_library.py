"""Finding the models in our own store."""

import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.store import library, manifest
from tests.support.models import install
from tests.support.scripted import scripted_model


def test_a_store_of_version_1_opens(home):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/store-v1/models", home / "models")
    model = library.find("some/model-gguf:q4_k_m")
    assert (model.name, model.size) == ("Some/Model-GGUF", 550)
    assert model.path.name == "m-Q4_K_M-00001-of-00002.gguf"
    assert model.projector.name == "mmproj-F16.gguf"


def test_a_manifest_of_a_newer_format_is_named_and_hides_no_other_model(home, tmp_path):
    file = scripted_model(tmp_path / "m.gguf", "hi")
    folder = library.find(install(file, "a/new")).path.parent
    install(file, "a/old")
    manifest.write(folder, replace(manifest.read(folder), version=manifest.VERSION + 1))
    assert [model.name for model in library.models()] == ["a/old"]
    with pytest.raises(FiresideError, match="newer fireside"):
        manifest.read(folder)


def test_one_revision_of_a_model_does_not_match_another(home, tmp_path):
    install(scripted_model(tmp_path / "m.gguf", "hi"), "a/m")
    assert library.find("a/m/tree/main").name == "a/m"
    with pytest.raises(NotFound):
        library.find("a/m/tree/v2")


def test_the_error_for_an_unknown_name_keeps_the_name_out_of_the_log(home):
    with pytest.raises(NotFound, match="fireside pull a/secret") as failure:
        library.find("a/secret")
    assert "secret" not in failure.value.message


def test_the_error_for_a_missing_file_has_its_folder_only_in_private(home, tmp_path):
    with pytest.raises(NotFound) as failure:
        library.find(str(tmp_path / "m.gguf"))
    assert str(tmp_path) in failure.value.private
    assert str(tmp_path) not in failure.value.cause + failure.value.hint
