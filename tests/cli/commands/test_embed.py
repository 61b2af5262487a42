"""`fireside embed`, through the real server and engine."""

import json

import pytest

from tests.conftest import fireside
from tests.support.models import install, real_model
from tests.support.rows import bad_rows
from tests.support.shell import shared_home


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory, chat={"script": "Hi"}) as folder:
        install(real_model("minilm"), "minilm")
        yield folder


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_embed_gives_unit_vectors_and_finds_the_row_that_is_too_long():
    texts = ["A cat sleeps", "word " * 2000, '{"id": "k", "text": "A kitten naps"}', "Tax law"]
    done = fireside("embed", "minilm", input="\n".join(texts))
    cat, long, kitten, tax = rows(done.stdout)

    def cosine(a, b):
        return sum(x * y for x, y in zip(a["embedding"], b["embedding"], strict=True))

    assert cosine(cat, cat) == pytest.approx(1, abs=1e-3)
    assert cosine(cat, kitten) > cosine(cat, tax) + 0.3
    assert (kitten["id"], done.returncode) == ("k", 1)
    assert "2,002" in long["error"] and "--truncate" in long["error"]
    cut = fireside("embed", "minilm", "--truncate", input=texts[1])
    assert len(rows(cut.stdout)[0]["embedding"]) == 384


def test_each_kind_of_bad_row_fails_alone():
    bad = list(bad_rows("text"))
    good = '{"text": "A cat"}'
    done = fireside("embed", "minilm", input="\n".join(f"{good}\n{line}" for line, _ in bad))
    results = rows(done.stdout)
    assert [len(row["embedding"]) for row in results[::2]] == [384] * len(bad)
    for row, (_, words) in zip(results[1::2], bad, strict=True):
        assert words in row["error"]
    assert done.returncode == 1 and f"{len(bad)} of {2 * len(bad)} rows failed" in done.stderr


def test_rows_that_pass_a_limit_only_together_all_get_their_vectors():
    texts = ["," * 32_000] * 64 + ["a " + " ".join(["," * 50_000] * 2)] * 4 + [",,, " * 600_000]
    done = fireside("embed", "minilm", "--truncate", "--ctx", 16, input="\n".join(texts))
    assert [len(row["embedding"]) for row in rows(done.stdout)] == [384] * len(texts)
    fireside("stop", "minilm")


def test_a_model_that_cannot_embed_fails_once():
    done = fireside("embed", "t/chat", input="a\nb")
    assert (done.returncode, done.stdout) == (2, "")
    assert "not an embedding model" in done.stderr


def test_a_table_gives_its_text_column_or_the_cells_that_are_named(tmp_path):
    (tmp_path / "t.csv").write_text('Sku;Text\n7;"A cat\nsleeps"\n')
    [plain] = rows(fireside("embed", "minilm", tmp_path / "t.csv").stdout)
    assert (plain["id"], plain["text"], plain["Sku"]) == (1, "A cat\nsleeps", "7")
    [named] = rows(fireside("embed", "minilm", tmp_path / "t.csv", "-p", "{sku}: {text}").stdout)
    assert (named["text"], named["input_text"]) == ("7: A cat\nsleeps", "A cat\nsleeps")
    assert named["embedding"] != plain["embedding"]
    done = fireside("embed", "minilm", "--format", "csv", input="name,body\nx,y")
    assert done.returncode == 2 and "it has {name}, {body}" in done.stderr
