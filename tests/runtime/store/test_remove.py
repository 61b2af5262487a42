"""Deleting models."""

import pytest
from filelock import FileLock

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import library, manifest
from fireside.runtime.store.remove import remove
from tests.support.models import install
from tests.support.scripted import scripted_model


@pytest.fixture
def file(home, tmp_path):
    return scripted_model(tmp_path / "m.gguf", "hi")


def test_a_name_that_fits_several_models_deletes_none(file):
    install(file, "a/m:Q4_0")
    install(file, "a/m:Q8_0")
    with pytest.raises(FiresideError, match="could be several models"):
        remove("a/m")
    assert remove("a/m:Q4_0") > file.stat().st_size
    assert [model.name for model in library.models()] == ["a/m:Q8_0"]


def test_a_model_that_is_being_pulled_stays(file):
    path = library.find(install(file, "a/m")).path
    with FileLock(manifest.lock_file(path.parent)), pytest.raises(FiresideError, match="pulled"):
        remove("a/m")
    assert library.find("a/m").path.exists()
