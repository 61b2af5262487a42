"""Embeddings over OpenAI's and Ollama's routes, with a real model."""

import numpy as np
import openai
import pytest

from fireside.runtime.server.protocols.embedding import FLOATS_PER_CHUNK
from tests.support.models import install, real_model

TEXTS = ["A cat sleeps.", "A kitten is napping.", "Interest rates rose."]
WIDTH = 384


@pytest.fixture(scope="module")
def name(shared_home):
    return install(real_model("minilm"), "test/embedder")


def test_every_route_and_format_gives_the_same_unit_vectors(
    name, server, openai_client, ollama_client
):
    reply = openai_client.embeddings.create(model=name, input=TEXTS, encoding_format="float")
    cat, kitten, rates = (item.embedding for item in reply.data)
    assert np.dot(cat, kitten) > 0.5 > np.dot(cat, rates)
    assert np.dot(cat, cat) == pytest.approx(1)
    # The client asks for base64 by itself, which its strict validation would refuse.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        unpacked = client.embeddings.create(model=name, input=TEXTS).data[0].embedding
    assert unpacked == cat == ollama_client.embed(name, TEXTS).embeddings[0]
    assert ollama_client.embeddings(name, TEXTS[0]).embedding == pytest.approx(cat, abs=0.01)
    [short] = ollama_client.embed(name, TEXTS[0], dimensions=8).embeddings
    assert short == pytest.approx(cat[:8] / np.linalg.norm(cat[:8]), abs=0.05)
    assert (
        "the model has 384" in server.post("/api/embed", model=name, input="a", dimensions=385).text
    )
    assert ollama_client.show(name).capabilities == ["embedding"]


def test_ollamas_routes_truncate_unless_told_not_to_and_openais_refuses(name, server):
    long = "word " * 900
    reply = server.post("/api/embed", model=name, input=long, options={"num_ctx": 512}).json()
    cut = ["1 of 1 inputs were truncated"]
    assert (reply["prompt_eval_count"], reply["warnings"]) == (512, cut)
    assert f"truncated 1 of 1 inputs to fit {name}" in server.log
    reply = server.post("/api/embeddings", model=name, prompt=long).json()
    assert (len(reply["embedding"]), reply["warnings"]) == (WIDTH, cut)
    assert server.post("/api/embed", model=name, input=long, truncate=False).status_code == 400
    error = server.post("/v1/embeddings", model=name, input=long).json()["error"]
    assert error["code"] == "context_length_exceeded"
    reply = server.post("/v1/embeddings", model=name, input=long, truncate=True, task="x").json()
    assert reply["warnings"] == ["these fields were ignored: `task`", *cut]


def test_an_empty_request_of_ollamas_only_loads_the_model(name, ollama_client):
    assert ollama_client.embed(name).embeddings == []
    assert ollama_client.embeddings(name).embedding == []


# OpenAI's ids for "hello world", which are all in range, and for "tokenizer".
@pytest.mark.parametrize("ids", [[15339, 1917], [86693]])
def test_openais_token_ids_are_refused_with_a_hint(name, server, ids):
    error = server.post("/v1/embeddings", model=name, input=[ids]).json()["error"]
    assert "check_embedding_ctx_length=False" in error["message"]


def test_the_models_own_ids_embed_as_their_text_does(name, server):
    ids = server.post("/tokenize", model=name, content=TEXTS[0], add_special=True).json()["tokens"]
    replies = (server.post("/v1/embeddings", model=name, input=each) for each in (ids, TEXTS[0]))
    from_ids, from_text = (reply.json()["data"] for reply in replies)
    assert from_ids == from_text


def test_a_large_reply_is_chunked_and_is_still_one_json_document(name, server):
    texts = TEXTS * (FLOATS_PER_CHUNK // WIDTH)
    few = server.post("/api/embed", model=name, input=TEXTS).json()["embeddings"]
    response = server.post("/v1/embeddings", model=name, input=texts)
    assert response.headers["Transfer-Encoding"] == "chunked"
    data = response.json()["data"]
    assert [item["index"] for item in data] == list(range(len(texts)))
    by_ollama = server.post("/api/embed", model=name, input=texts).json()["embeddings"]
    assert by_ollama == [item["embedding"] for item in data]
    assert np.allclose(by_ollama, few * (len(texts) // 3), atol=0.01)
