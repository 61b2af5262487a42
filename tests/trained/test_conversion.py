"""The trained models' files against their makers' tokenizers and their rows in the catalogue."""

import random

import llama_cpp
import pytest
from msgspec import structs
from tokenizers import Tokenizer

from fireside.runtime.placement.forecast import footprint_of
from fireside.runtime.store import catalogue
from fireside.runtime.store.header import read_header
from tests.support.models import real_file, real_model

pytestmark = pytest.mark.trained

NAMES = ["smollm3", "granite3.3:2b", "granite3.1-moe:1b"]
PIECES = [" ", "    ", "\n", "\n\n", "\r\n", "\t", "Hello", "don't", "I'LL", "1", "12345", "3.14"]
PIECES += [
    "naïve",
    "日本語",
    "🙂",
    "Привет",
    "def f(x):",
    "...",
    "½",
    "\u00a0",
    "—",
    "_",
    "e\u0301",
]
PIECES += ["<think>", "</think>", "<|im_end|>", "<|end_of_role|>", "<|tool_call|>", "<fim_prefix>"]


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_tokenizes_exactly_as_its_repository_does(name):
    model = real_model(f"{name}:Q4_K_M")
    if model.name != "model.gguf":
        pytest.skip("the hub served the published file, so nothing was converted")
    path = real_file(catalogue.entries()[name].original, "tokenizer.json")
    theirs = Tokenizer.from_file(str(path)).compile()
    ours = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 10)))
        assert ours.tokenize(text.encode(), special=True) == list(theirs.encode(text).ids), text


@pytest.mark.parametrize("name", ["smollm3", "granite3.3:2b"])
def test_the_catalogue_has_the_footprint_of_the_q4_k_m_file(name):
    measured = footprint_of(read_header(real_model(f"{name}:Q4_K_M")))
    stated = catalogue.entries()[name].footprint
    assert structs.asdict(stated) == pytest.approx(structs.asdict(measured), rel=0.01)
