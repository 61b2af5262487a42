"""From the name that a user types to a model."""

import os

import pytest

from fireside.cli.models.names import complete_model, ensure_model
from fireside.runtime.core.errors import NotFound
from tests.support.models import install
from tests.support.scripted import scripted_model


def test_what_users_type_is_resolved_suggested_and_completed(home, tmp_path, monkeypatch):
    install(scripted_model(tmp_path / "m.gguf", "hi"), "acme/falcon")
    monkeypatch.chdir(tmp_path)
    assert ensure_model("m.gguf+sql") == f"{tmp_path}{os.sep}m.gguf+sql"
    assert ensure_model("hf.co/ACME/falcon") == "acme/falcon"
    assert complete_model("ac") == ["acme/falcon"]
    with pytest.raises(NotFound, match="did you mean acme/falcon"):
        ensure_model("falcn")
