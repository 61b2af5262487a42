"""`fireside rerank`, on a real cross-encoder."""

import json

import pytest

from tests.conftest import fireside
from tests.support.models import install, real_model
from tests.support.shell import shared_home

QUERY = "How many people live in Berlin?"
MUSEUMS, PEOPLE = "Berlin is known for its museums.", "Berlin has 3.5 million inhabitants."


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory, chat={"script": "Hi"}) as folder:
        install(real_model("minilm-reranker"), "minilm-reranker")
        yield folder


def rerank(*arguments, **options):
    done = fireside("rerank", "minilm-reranker", QUERY, *arguments, **options)
    return done, [json.loads(line) for line in done.stdout.splitlines()]


def test_the_best_text_comes_first_and_a_bad_row_last():
    done, rows = rerank(input="\n".join(["word " * 600, "Tea is green.", PEOPLE, MUSEUMS]))
    assert [row["id"] for row in rows] == [3, 4, 2, 1]
    assert 1 > rows[0]["score"] > 0.9 > rows[1]["score"] > rows[2]["score"] > 0
    assert "--truncate" in rows[3]["error"]
    assert done.returncode == 1 and "1 row could not be scored" in done.stderr
    done, [row] = rerank("--truncate", input="word " * 600)
    assert done.returncode == 0 and row["score"] < 0.1


def test_top_takes_the_best_of_every_request_and_keeps_the_cells(tmp_path):
    lines = ["page;body", *(f"{n};{PEOPLE if n == 70 else MUSEUMS}" for n in range(100))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    done, rows = rerank(tmp_path / "t.csv", "-p", "{body}", "--top", 2)
    assert done.returncode == 0 and len(rows) == 2
    assert (rows[0]["page"], rows[0]["text"]) == ("70", PEOPLE)


def test_a_fault_of_the_model_or_the_query_fails_once():
    for model, query, words in [
        ("t/chat", QUERY, "not a reranker"),
        ("minilm-reranker", " ", "empty"),
    ]:
        done = fireside("rerank", model, query, input="a\nb")
        assert (done.returncode, done.stdout) == (2, "")
        assert words in done.stderr
