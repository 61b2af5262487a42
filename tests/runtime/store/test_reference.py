"""The ways to name a model on the hub."""

import random
from contextlib import suppress

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.store.reference import Reference, parse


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
