"""The ways to name a model on the hub."""

import random
from contextlib import suppress

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.store.reference import Reference, parse

IN_REPO = Reference("a/m", file="m-Q4_K_M.gguf")
LLAMA = "bartowski/Llama-3.2-3B-Instruct-GGUF"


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
        ("https://huggingface.co/a/m?show_file_info=m-Q4_K_M.gguf", IN_REPO),
        ("https://huggingface.co/a/m/?local-app=ollama&show_tensors=m-Q4_K_M.gguf", IN_REPO),
        ("hf.co/a/m:m-Q4_K_M.gguf", IN_REPO),
        ("hf://models/a/m/m-Q4_K_M.gguf", IN_REPO),
        (
            "https://hf.co/a/m/tree/v1/Q6_K?show_file_info=Q6_K%2Fm-00002-of-00002.gguf",
            Reference("a/m", "", "Q6_K/m-00001-of-00002.gguf", "v1"),
        ),
        ("hf://a/m@refs%2Fpr%2F1/m.gguf", Reference("a/m", "", "m.gguf", "refs/pr/1")),
        ("https://huggingface.co/a/m?show_file_info=model.safetensors", Reference("a/m")),
        ("a/m@q6_k", Reference("a/m", "Q6_K")),
        ("https://ollama.com/library/llama3.2:3b", Reference(LLAMA)),
        ("registry.ollama.ai/library/llama3.2:latest", Reference(LLAMA)),
        ("llama3.2:3b-instruct-q4_K_M", Reference(LLAMA, "Q4_K_M")),
        ("llama3.2:3b-instruct-fp16", Reference(LLAMA, "F16")),
        ("qwen2.5-coder:7b-base-instruct", None),
        ("llama3.2:3b-text-q4_K_M", None),
        ("gpt-4o", None),
    ],
)
def test_each_form_of_name_is_parsed(text, meaning):
    assert parse(text) == meaning


@pytest.mark.parametrize("text", ["ollama.com/someone/model", "https://ollama.com/library/phi"])
def test_a_name_in_ollama_s_registry_is_never_looked_for_on_the_hub(text):
    with pytest.raises(InvalidRequest, match="Ollama's registry"):
        parse(text)


def test_random_text_is_refused_or_parses_to_a_safe_reference_that_round_trips():
    pieces = ["a/b", "a", "/", "/", "..", ":", "Q4_0", "x.gguf", "hf.co/", "%2F", "\0", "/tree/"]
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        found = None
        with suppress(InvalidRequest):
            found = parse("".join(rng.choices(pieces, k=rng.randint(1, 6))))
        if found:
            accepted += 1
            assert ".." not in f"{found.repo}/{found.file}/{found.revision}".split("/")
            assert parse(str(found)) == found
    assert accepted > 100
