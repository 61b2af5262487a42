import asyncio
import socket

import pytest

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.models.resolver import NameResolver, ServeOptions
from fireside.runtime.server.app import network_app
from fireside.runtime.server.http.guards import Access
from fireside.runtime.server.http.service import Service
from tests.runtime.server.conftest import HI, PLAIN, THINKER
from tests.support.servers import serving

PAGE = "https://app.example"


@pytest.fixture(scope="module")
def locked(shared_home):
    allowed = ["--allow-origin", f"{PAGE}/", "--allow-host", "*.lan.example"]
    with serving(PLAIN, "--catch-all", "--api-key", "sésame", *allowed) as running:
        yield running


KEY = {"Authorization": "Bearer sésame".encode()}


def test_foreign_hosts_and_origins_are_refused_with_the_remedy(server):
    response = server.http.get("/v1/models", headers={"Host": "other.example"})
    assert (response.status_code, "--allow-host" in response.text) == (403, True)
    for origin in ["https://other.example", "null", "http://localhost.other.example"]:
        headers = {"Origin": origin, "Content-Type": "text/plain"}
        response = server.http.post("/v1/chat/completions", json={"messages": HI}, headers=headers)
        assert (response.status_code, "--allow-origin" in response.text) == (403, True)
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize("name", ["localhost:3000", "127.0.0.1", "[::1]:8080"])
def test_loopback_names_are_welcome(server, name):
    assert server.http.get("/health", headers={"Host": name, "Origin": f"http://{name}"}).is_success


def test_beyond_loopback_addresses_and_the_machines_name_are_welcome():
    access = Access("0.0.0.0", 8080)
    assert access.allows_host("192.0.2.7:8080")
    assert access.allows_host(socket.gethostname())
    assert not access.allows_host("other.example")


def test_a_preflight_needs_no_key_but_the_request_does(locked):
    asked = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    preflight = locked.http.options("/v1/chat/completions", headers=asked)
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    body = {"messages": HI, "stream": True}
    for key, status in [({}, 401), (KEY, 200)]:
        headers = {"Origin": PAGE, "Host": "box.lan.example"} | key
        response = locked.http.post("/v1/chat/completions", json=body, headers=headers)
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == PAGE


def test_the_key_comes_in_either_header_and_is_never_logged(locked):
    assert locked.http.get("/v1/models", headers={"x-api-key": "sésame".encode()}).is_success
    assert locked.http.get("/metrics", headers={"x-api-key": "sesame"}).status_code == 401
    assert locked.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert locked.http.get("/health").is_success
    assert "sésame" not in locked.log


def test_the_served_model_can_answer_for_unknown_names(locked):
    body = {"model": "gpt-4o", "messages": HI}
    reply = locked.http.post("/v1/chat/completions", json=body, headers=KEY).json()
    assert reply["choices"][0]["message"]["content"] == "One two three"


def test_paths_and_the_commands_routes_are_not_for_the_network(server, shared_home):
    for name in [str(shared_home / "test-plain.gguf"), "../x"]:
        assert server.chat(model=name).status_code == 404
    assert server.post("/fireside/stop").status_code == 404


def test_adapters_are_listed_after_their_model(shared_home):
    adapters = {"sql": "/a", "poet": "/b"}
    directory = NameResolver(ServeOptions(f"{PLAIN}+sql", LoadOptions(lora=adapters)))
    listing = asyncio.run(directory.listing())
    assert list(listing)[:3] == [f"{PLAIN}+sql", PLAIN, f"{PLAIN}+poet"]
    assert listing[f"{PLAIN}+poet"].spec.options.lora == adapters
    assert listing[THINKER].spec.options.lora is None


def test_an_unknown_adapter_is_not_found(server):
    response = server.chat(model=f"{PLAIN}+absent")
    assert (response.status_code, "adapter" in response.text) == (404, True)


BASES = [" /", " /v1/", " /v1/v1/"]


def test_the_routes_stay_as_released(home):
    def routes(app):
        found = [route for route in app.router.routes() if route.method != "HEAD"]
        return {f"{route.method} {route.resource.canonical}" for route in found}

    def listed(gets, posts, deletes=""):
        paths = {"GET": gets, "POST": posts, "DELETE": deletes}
        own = {f"{method} {path}" for method in paths for path in paths[method].split()}
        return {route.replace(" /v1/", base) for route in own for base in BASES}

    service = Service(ServeOptions())
    assert routes(network_app(service, Access("127.0.0.1", 0))) == listed(
        """/ /health /metrics /v1/models /v1/models/{name} /api/tags /api/ps /api/version
        /props /server_info /model_info /v1/loads /v1/responses/{id}""",
        """/v1/chat/completions /v1/completions /v1/responses /v1/embeddings
        /v1/messages /v1/messages/count_tokens /api/chat /api/generate /api/embed /api/show
        /api/embeddings /v1/rerank /v1/reranking /v2/rerank /infill
        /v1/responses/input_tokens /tokenize /detokenize /apply-template""",
        "/v1/responses/{id}",
    )
