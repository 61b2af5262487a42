"""Converted models against their repositories' own tokenizers and weights."""

import random

import llama_cpp
import numpy as np
import pytest
from tokenizers import Tokenizer

from fireside.runtime.store import library
from fireside.runtime.store.header import read_header
from tests.conftest import fireside
from tests.runtime.store.convert.repositories import tiny_repository
from tests.support.bert import Bert
from tests.support.models import real_file, real_model
from tests.support.processes import limit_file_size

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "Hello",
    "don't",
    "I'LL",
    "12345",
    "3.14",
    "naïve",
    "日本語",
]
PIECES += ["🙂", "Привет", "def f(x):", "...", "½", "\u00a0", "<|im_end|>", "—", "_", "e\u0301"]


def test_smollm2_tokenizes_exactly_as_its_repository_does():
    theirs = Tokenizer.from_file(str(real_file(SMOLLM, "tokenizer.json"))).compile()
    ours = llama_cpp.Llama(str(real_model("smollm2:135m")), vocab_only=True, verbose=False)
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 10)))
        assert ours.tokenize(text.encode(), special=True) == list(theirs.encode(text).ids), text


def test_minilm_gives_the_reference_vectors():
    theirs = Bert(MINILM)
    ours = llama_cpp.Llama(
        str(real_model("minilm")), embedding=True, n_threads_batch=1, verbose=False
    )
    for text in ["A man is eating food.", "Naïve CAFÉS don't tokenize 日本語, in 2024!"]:
        tokens = theirs.tokens(text)
        assert ours.tokenize(text.encode()) == tokens
        assert np.dot(ours.embed(text, normalize=True), theirs.embedding(text)) > 0.99


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"config": {"model_type": "mamba"}}, "architecture is mamba"),
        ({"config": {"rope_scaling": {"type": "yarn"}}}, "yarn"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}}, "splits words"),
        ({"extra": ["q_norm"]}, "q_norm"),
        ({"config": {"model_type": "smollm3", "no_rope_layers": [0]}}, "no_rope_layers"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_the_weights_are_fetched(hub, change, words):
    hub.repos["a/m"] = tiny_repository(**change)
    assert words in fireside("pull", "a/m").stderr
    assert ("model.safetensors", None) not in hub.downloads()


def test_a_conversion_that_is_cut_short_is_redone_without_a_download(hub):
    hub.repos["a/m"] = tiny_repository()

    # Enough for the download, and not for the same weights at twice the width.
    small_disk = limit_file_size(len(hub.repos["a/m"]["model.safetensors"]))
    assert "converting" in fireside("pull", "a/m:F32", preexec_fn=small_disk).stderr
    assert library.models() == []
    hub.requests = []
    assert fireside("pull", "a/m:F32").returncode == 0
    assert ("model.safetensors", None) not in hub.downloads()
    model = library.find("a/m")
    assert (read_header(model.path).quant, model.size) == ("F32", model.path.stat().st_size)
