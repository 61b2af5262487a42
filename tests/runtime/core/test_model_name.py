"""Splitting a model's name, and deciding whether it is a path."""

import pytest

from fireside.runtime.core.model_name import ModelName


@pytest.mark.parametrize(
    ("text", "model", "adapter"),
    [
        ("a/m:Q4_0+sql", "a/m:Q4_0", "sql"),
        ("/models/m.gguf+sql", "/models/m.gguf", "sql"),
        ("/models/a+b.gguf", "/models/a+b.gguf", ""),
        ("/c++/blob", "/c++/blob", ""),
        ("+sql", "+sql", ""),
        ("m+", "m+", ""),
    ],
)
def test_only_a_trailing_word_is_an_adapter(text, model, adapter):
    name = ModelName.parse(text)
    assert (name.model, name.adapter, str(name)) == (model, adapter, text)


@pytest.mark.parametrize("text", ["m.gguf", "models/m.GGUF", "./blob", "../blob"])
def test_a_relative_path_counts_only_where_a_user_wrote_it(tmp_path, text):
    name = ModelName.parse(text, tmp_path)
    assert name.is_path and name.model == str(tmp_path / text)
    assert not ModelName.parse(text).is_path


def test_a_file_on_the_hub_is_a_path_only_if_it_exists_here(tmp_path):
    for text in ("a/m", "a/m/m.gguf", "a/m:m.gguf"):
        assert not ModelName.parse(text, tmp_path).is_path
    (tmp_path / "a/m").mkdir(parents=True)
    (tmp_path / "a/m/m.gguf").touch()
    assert ModelName.parse("a/m/m.gguf", tmp_path).is_path
    assert not ModelName.parse("a/m", tmp_path).is_path
