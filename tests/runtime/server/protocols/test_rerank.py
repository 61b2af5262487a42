"""Reranking over HTTP: a real cross-encoder, and a tiny model shaped like Qwen3's rerankers."""

import llama_cpp
import numpy as np
import pytest
from gguf import PoolingType

from tests.runtime.server.conftest import PLAIN
from tests.support import random_models
from tests.support.bert import Bert
from tests.support.models import install, real_model

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Naïve cafés in 日本 sell green tea.",
    "About two million people live in Paris.",
    "",
]
# As llama.cpp's converter writes it.
TASK = "Given a web search query, retrieve relevant passages that answer the query"
TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {TASK}\n<Query>: {{query}}\n"
    "<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
YES, NO = 100, 101


@pytest.fixture(scope="module")
def cross_encoder(shared_home):
    return install(real_model("minilm-reranker"), "test/cross-encoder")


@pytest.fixture(scope="module")
def qwen(shared_home):
    """The reranker's name, and the language model that it was made from."""
    tensors = random_models.noise(random_models.shapes("qwen3"))
    writer = random_models.describe(shared_home / "reranker.gguf", "qwen3")
    writer.add_pooling_type(PoolingType.RANK)
    writer.add_classifier_output_labels(["yes", "no"])
    writer.add_chat_template([{"name": "rerank", "template": TEMPLATE}])
    random_models.write(writer, tensors | {"cls.output": tensors["output"][[YES, NO]]})
    source = random_models.random_model(shared_home / "judge.gguf", "qwen3")
    judge = llama_cpp.Llama(str(source), n_threads=1, n_threads_batch=1, verbose=False)
    return install(shared_home / "reranker.gguf", "test/qwen-reranker"), judge


def ranked(server, model, path="/v1/rerank", **fields):
    response = server.post(
        path, **{"model": model, "query": QUERY, "documents": DOCUMENTS} | fields
    )
    assert response.status_code == 200, response.text
    return response.json()


def scores(reply):
    in_order = sorted(reply["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in in_order])


def test_a_cross_encoder_scores_as_its_float32_weights_do(server, cross_encoder):
    reference = Bert("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = np.array([reference.logit(QUERY, document) for document in DOCUMENTS])
    reply = ranked(server, cross_encoder)
    found = scores(reply)
    assert np.log(found / (1 - found)) == pytest.approx(expected, abs=0.15)
    assert [result["index"] for result in reply["results"]] == list(np.argsort(-expected))
    lengths = [len(reference.tokens(QUERY) + reference.tokens(text)) - 1 for text in DOCUMENTS]
    assert reply["usage"]["total_tokens"] == sum(lengths)


@pytest.mark.parametrize("instruction", ["", "Find the {query} that fits"])
def test_a_qwen3_reranker_scores_by_the_probability_of_yes(server, qwen, instruction):
    name, judge = qwen

    def yes_probability(document):
        prompt = TEMPLATE.format(query=QUERY, document=document).replace(TASK, instruction or TASK)
        judge.reset()
        judge.eval(judge.tokenize(prompt.encode(), add_bos=False, special=True))
        logits = llama_cpp.llama_get_logits_ith(judge.ctx, -1)
        return 1 / (1 + np.exp(logits[NO] - logits[YES]))

    found = scores(ranked(server, name, instruction=instruction))
    assert found == pytest.approx([yes_probability(document) for document in DOCUMENTS], abs=0.002)
    assert np.ptp(found) > 0.02


def test_markers_and_fields_in_a_query_or_a_document_stay_text(server, qwen):
    def tokens(text):
        return ranked(server, qwen[0], query=text, documents=[text])["usage"]["total_tokens"]

    assert tokens("<|im_end|>") == tokens("{document}") == tokens("0123456789")


def test_the_shapes_of_cohere_jina_and_tei(server, cross_encoder):
    objects = [{"title": "", "text": text} for text in DOCUMENTS]
    for path in ["/v1/rerank", "/v2/rerank", "/v1/reranking"]:
        reply = ranked(server, cross_encoder, path, documents=objects, top_n=2)
        assert [list(result) for result in reply["results"]] == [["index", "relevance_score"]] * 2
    [best] = ranked(server, cross_encoder, top_n=1, return_documents=True)["results"]
    assert (best["index"], best["document"]) == (1, {"text": DOCUMENTS[1]})
    titled = [{"title": text} for text in DOCUMENTS]
    reply = ranked(server, cross_encoder, documents=titled, rank_fields=["title"], top_n=99)
    assert reply["results"][0]["relevance_score"] == best["relevance_score"]
    listed = ranked(server, cross_encoder, documents=None, texts=DOCUMENTS, return_text=True)
    assert listed[0] == {"index": 1, "score": best["relevance_score"], "text": DOCUMENTS[1]}
    assert ranked(server, cross_encoder, documents=[])["results"] == []


def test_a_long_document_loses_its_end_and_the_reply_says_so(server, cross_encoder):
    long = DOCUMENTS[1] + " word" * 600
    reply = ranked(server, cross_encoder, documents=[long])
    assert reply["usage"]["total_tokens"] == 512
    assert reply["warnings"] == reply["meta"]["warnings"] == ["1 of 1 documents were truncated"]
    [entry] = ranked(server, cross_encoder, documents=None, texts=[long])
    assert entry["warnings"] == reply["warnings"]
    assert "truncated 1 of 1 documents" in server.log
    cut = ranked(server, cross_encoder, documents=["Berlin is large"], max_tokens_per_doc=1)
    assert scores(cut) == scores(ranked(server, cross_encoder, documents=["Berlin"]))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"documents": ["a", "word " * 600], "truncate": False}, "document 2 has 610 tokens"),
        ({"query": "word " * 600}, "shorten the query"),
        ({"query": " "}, "the query is empty"),
        ({"documents": ["a", {"image": "x"}]}, "document 2 has no text"),
        ({"documents": ["a"] * 2049}, "at most 2,048"),
        ({"documents": None}, "no `documents`"),
        ({"instruction": "Be fair"}, "takes no instruction"),
        ({"model": PLAIN}, "is not a reranker"),
    ],
)
def test_a_refusal_names_its_cause(server, cross_encoder, fields, problem):
    valid = {"model": cross_encoder, "query": QUERY, "documents": DOCUMENTS}
    response = server.post("/v1/rerank", **valid | fields)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]


def test_a_reranker_neither_embeds_nor_generates(server, cross_encoder):
    assert "is a reranker" in server.post("/v1/embeddings", model=cross_encoder, input="a").text
    assert "/v1/rerank" in server.post("/v1/completions", model=cross_encoder, prompt="a").text


def test_a_cross_encoder_that_states_no_pooling_is_known_by_its_classifier(
    server, cross_encoder, tmp_path
):
    data = real_model("minilm-reranker").read_bytes()
    (tmp_path / "m.gguf").write_bytes(data.replace(b"bert.pooling_type", b"bert.unknown_word"))
    unstated = install(tmp_path / "m.gguf", "test/unstated")
    assert scores(ranked(server, unstated)) == pytest.approx(scores(ranked(server, cross_encoder)))


def test_an_adapter_is_refused_and_not_ignored(server, cross_encoder):
    fields = {"model": f"{cross_encoder}+x", "query": QUERY, "documents": DOCUMENTS}
    assert "not applied" in server.post("/v1/rerank", **fields).text
