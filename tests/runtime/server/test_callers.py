"""Who is served from whose cached prompts, through a real server."""

import hashlib
import json

from fireside.runtime.engine.cache import disk
from tests.conftest import fireside
from tests.runtime.server.conftest import store
from tests.support.servers import serving

SECRET = "Q" * 700


def cached(server, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = {"messages": [{"role": "user", "content": SECRET}]}
    usage = server.http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def cached_for_owner():
    done = fireside("chat", "t/plain", "--json", "--no-save", input=SECRET)
    return json.loads(done.stdout)["usage"]["cached_tokens"]


def test_the_owner_and_each_key_have_a_cache_of_their_own(home, tmp_path):
    store(tmp_path, "t/plain", ["Seven"], context=8192)
    with serving("t/plain") as server:
        assert cached_for_owner() == 0
        assert [cached(server, key) for key in ["hunter2", "", "owner"]] == [0, 0, 0]
        assert min(cached_for_owner(), cached(server, "hunter2"), cached(server, "")) > 700
    with serving("t/plain") as server:
        assert cached(server, "another") == 0
        assert cached(server, "hunter2") > 700
    digest = hashlib.sha256(b"hunter2")
    for path in disk.files():
        for form in (b"hunter2", digest.digest(), digest.hexdigest().encode()):
            assert form not in path.read_bytes()
