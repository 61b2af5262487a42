"""What a client on the network is told of an error."""

import pytest

from fireside.runtime.core.errors import EngineError
from fireside.runtime.server.http.errors import without_paths
from tests.conftest import fireside
from tests.runtime.server.conftest import HI
from tests.support.scripted import scripted_model
from tests.support.servers import serving


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("/home/ann/m.gguf cannot see images", "m.gguf cannot see images"),
        ("/a/p.gguf is no projector for test/eyes", "p.gguf is no projector for test/eyes"),
        ("/Volumes/My Disk/LLM (old)/m.gguf is cut", "m.gguf is cut"),
        ("/a/one is not /b/two", "one is not two"),
        ("failed to open '/srv/é/m.gguf': gone", "failed to open 'm.gguf': gone"),
        ("run `rm ~/.cache/fireside/x`; see docs/api.md", "run `rm x`; see docs/api.md"),
        *[
            (same, same)
            for same in ["use /v1/embeddings", "no '#/$defs/a/b'", "https://a.example/b/c", "1 / 2"]
        ],
    ],
)
def test_a_path_is_cut_down_to_its_files_name(private, public):
    error = EngineError(private, private)
    told = without_paths(error)
    assert (type(told), told.message, told.hint) == (EngineError, public, public)
    assert error.message == private


def test_a_models_folder_is_told_to_a_command_but_on_no_route(home, tmp_path):
    path = scripted_model(tmp_path / "mine.gguf", ["One"])
    body = {"model": "mine", "messages": HI, "input": "Hi", "prompt": "Hi"}
    with serving(path) as server:
        replies = [server.http.get(route) for route in ("/v1/models", "/api/tags", "/api/ps")]
        replies += [server.post(route, **body) for route in ("/api/show", "/v1/embeddings")]
        replies += [server.http.get(route) for route in ("/props", "/server_info", "/model_info")]
        replies += [server.chat(), server.http.get("/metrics")]
        fireside("stop")
        path.write_bytes(path.read_bytes()[:-100])
        failed = [server.post(route, **body) for route in ("/v1/messages", "/api/chat")]
        assert str(path) in fireside("chat", path, "Hi").stderr
    assert all(reply.is_error and "mine.gguf" in reply.text for reply in failed)
    assert [reply.text for reply in replies + failed if str(tmp_path) in reply.text] == []
