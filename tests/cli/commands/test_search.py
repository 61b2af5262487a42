"""`fireside search`."""

import json
import os

import pytest

from fireside.runtime.core import gpu_driver
from fireside.runtime.store import catalogue
from tests.conftest import ENGINE, fireside


def search(*words):
    done = fireside("search", *words, "--json")
    assert done.returncode == 0, done.stderr
    return {row["name"]: row for row in json.loads(done.stdout)}, done.stderr


def test_with_no_words_it_lists_every_short_name_without_the_network(hub, home):
    rows, _ = search()
    assert list(rows) == list(catalogue.entries())
    assert [rows["gpt-oss:20b"][key] for key in ("thinks", "tools", "vision")] == [
        True,
        True,
        False,
    ]
    assert rows["smollm2"]["fit"] in ("cpu", "gpu")
    assert "A base model" in rows["qwen2.5-coder:7b-base"]["caveat"]
    assert "A base model" in fireside("search").stdout
    assert hub.requests == [] and [path.name for path in (home / "cache").iterdir()] == ["speed"]


def test_speeds_need_no_engine(home, monkeypatch):
    monkeypatch.delenv("FIRESIDE_ENGINE")
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path for path in paths if path != ENGINE))
    speeds = {name: row["tokens_per_s"] for name, row in search()[0].items()}
    if gpu_driver.gpu_backend() == "cpu":
        assert speeds["granite3.1-moe:1b"] > 2 * speeds["granite3.3:2b"] > 0
    else:
        assert speeds["smollm2"] is None
    assert speeds["minilm"] is None


def test_a_hub_row_has_a_speed_only_if_its_active_parameters_are_known(hub):
    def row(name, architecture, total=4 * 10**8, task="text-generation"):
        gguf = {"total": total, "architecture": architecture}
        return {"id": f"a/{name}", "pipeline_tag": task, "gguf": gguf}

    hub.found = [
        row("m-400M", "llama"),
        row("m-1B-A400M-GGUF", "granitemoe", 10**9),
        row("m-4x100M", "llama"),
        row("m", "qwen3moe"),
        row("m-A0B", "qwen3moe"),
        row("e", "qwen3", task="feature-extraction"),
    ]
    dense, experts, *unknown = (row["tokens_per_s"] for row in search("zzz")[0].values())
    assert unknown == [None] * 4
    if gpu_driver.gpu_backend() == "cpu":
        assert 0.6 * dense < experts <= dense


def test_words_filter_the_short_names_and_reach_the_hub_as_one_query(hub):
    hub.found = [
        {"id": "a/big", "downloads": 1234, "gguf": {"total": 9 * 10**13}},
        {"id": "a/small", "pipeline_tag": "text-generation", "gguf": {"total": 10**8}},
        {"id": "a/sees", "gguf": {"total": 10**8, "architecture": "clip"}},
    ]
    rows, _ = search("EDITOR", "1.5b")
    assert list(rows) == ["qwen2.5-coder:1.5b-base", "a/big", "a/small", "a/sees"]
    assert (rows["a/big"]["fit"], rows["a/sees"]["size"]) == ("no", None)
    assert rows["a/small"]["fit"] in ("cpu", "gpu")
    assert "1,234" in fireside("search", "x&limit=9 #é").stdout
    query = hub.queries[-1]
    assert (query["search"], query["filter"], query["limit"]) == (
        ["x&limit=9 #é"],
        ["gguf"],
        ["20"],
    )


def test_unsafe_or_malformed_hub_rows_are_dropped(hub):
    names = ["a/b\x1b[2J", "a/b\nc/d", "a/b; rm x", "../x", "smollm2", "a/b\u202e", " a/b", 7]
    hub.found = [{"id": name} for name in names]
    hub.found += [None, {"id": "a/fine", "pipeline_tag": "\x1b]0;title\x07\nrow", "gguf": None}]
    _, row = fireside("search", "zzz").stdout.splitlines()
    assert row.split() == ["a/fine", "?", "?", "-", "0"]


@pytest.mark.parametrize("fault", ["offline", "gone", "limited", "web page", "endless"])
def test_without_the_hub_search_warns_and_lists_the_short_names(hub, monkeypatch, fault):
    if fault == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if fault == "gone":
        hub.shutdown()
        hub.server_close()
    hub.refusal = (429, {"Retry-After": 60}) if fault == "limited" else None
    hub.found = b"<html>" if fault == "web page" else b"[" + b" " * 11_000_000 + b"]"
    rows, output = search("embeddings")
    assert "minilm" in rows and "smollm2" not in rows
    assert "the hub cannot be searched" in output
    assert len(hub.requests) == (fault not in ("offline", "gone"))
