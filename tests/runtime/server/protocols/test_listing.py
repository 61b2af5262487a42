"""Every route reports the context that a request would get, and lists are quick."""

import asyncio
import threading

import pytest

from fireside.runtime.models import header_cache
from fireside.runtime.models.resolver import ServeOptions
from fireside.runtime.server.http.service import Service
from fireside.runtime.server.protocols.listing import describe_models
from fireside.runtime.store import library
from tests.runtime.server.conftest import PLAIN, store
from tests.support.servers import serving


def contexts(server, name):
    [entry] = [each for each in server.http.get("/v1/models").json()["data"] if each["id"] == name]
    assert entry == server.http.get(f"/v1/models/{name}").json()
    props = server.http.get("/props", params={"model": name}).json()
    show = server.post("/api/show", model=name).json()
    return {
        entry["max_model_len"],
        entry["context_length"],
        entry["meta"]["n_ctx"],
        props["default_generation_settings"]["n_ctx"],
        int(show["parameters"].removeprefix("num_ctx ")),
        show["model_info"]["llama.context_length"],
    }


def test_every_route_reports_the_context_that_is_served(home, tmp_path):
    store(tmp_path, PLAIN, ["One"], context=8192)
    store(tmp_path, "t/other", ["One"], context=1024)
    (home / "config.toml").write_text('threads = 1\n[presets.p]\nmodel = "t/other"\nctx = 512\n')
    with serving(PLAIN, "--ctx", 2048) as server:
        reported = {name: contexts(server, name) for name in [PLAIN, "p", "t/other"]}
        assert reported == {PLAIN: {2048}, "p": {512}, "t/other": {1024}}
        assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 2048
        assert server.http.get("/server_info").json()["context_length"] == 2048
        assert server.http.get(f"/v1/models/{PLAIN}").json()["meta"]["n_ctx_train"] == 8192
        assert [each["name"] for each in server.http.get("/api/ps").json()["models"]] == [PLAIN]
        for name, [size] in reported.items():
            assert f"room for {size:,}" in server.chat("x" * 3000, model=name).text


@pytest.fixture
def reads(home, tmp_path, monkeypatch):
    """The headers that lists have read, in a home with three models."""
    for number in range(3):
        store(tmp_path, f"t/m{number}", ["One"])
    paths, real = [], header_cache.read_header
    monkeypatch.setattr(header_cache, "read_header", lambda path: paths.append(path) or real(path))
    return paths


def listed(service):
    return {name: each.ctx for name, each in asyncio.run(describe_models(service)).items()}


def test_a_header_is_read_once_for_all_servers_and_again_if_it_changes(home, reads):
    whole = {"t/m0": 4096, "t/m1": 4096, "t/m2": 4096}
    assert [listed(Service(ServeOptions())) for _ in range(2)] == [whole] * 2
    assert len(reads) == 3
    damaged = library.find("t/m1").path
    with damaged.open("r+b") as file:
        file.write(b"junk")
    assert listed(Service(ServeOptions())) == whole | {"t/m1": 0}
    assert reads[3:] == [damaged]
    (home / "cache/model-facts.json").write_bytes(b'{"version": 1, "fi')
    assert listed(Service(ServeOptions())) == whole | {"t/m1": 0}


def test_a_list_does_not_wait_for_a_slow_disk(reads, monkeypatch):
    disk, real = threading.Event(), header_cache.read_header
    monkeypatch.setattr(header_cache, "read_header", lambda path: disk.wait(60) and real(path))
    service = Service(ServeOptions())
    with monkeypatch.context() as patch:
        patch.setattr(header_cache, "READ_TIMEOUT_S", 0.01)
        assert listed(service) == {"t/m0": 0, "t/m1": 0, "t/m2": 0}
    disk.set()
    assert set(listed(service).values()) == {4096}
    assert len(reads) == 3
