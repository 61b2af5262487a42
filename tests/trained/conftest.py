"""One home and one server for each trained model, which takes too long to load for every test."""

import pytest

from tests.conftest import fireside, isolate
from tests.support.models import install, real_model
from tests.support.servers import serving

THINKERS = ["smollm3", "granite3.3:2b"]
EXPERTS = "granite3.1-moe:1b"
# Greedy, so that a failure can be repeated.
CONFIG = "temperature = 0\nctx = 4096\n"


@pytest.fixture(scope="package", params=[*THINKERS, EXPERTS])
def model(request):
    return request.param


@pytest.fixture(scope="package")
def server(model, tmp_path_factory):
    """The home's server, so that commands and HTTP clients share the loaded model."""
    path = real_model(f"{model}:Q4_K_M")
    with pytest.MonkeyPatch.context() as patch:
        home = isolate(tmp_path_factory.mktemp("trained"), patch)
        (home / "config.toml").write_text(CONFIG)
        install(path, model)
        with serving(model) as running:
            yield running
        fireside("stop")


@pytest.fixture
def thinker(model, server):
    if model not in THINKERS:
        pytest.skip("not a thinking model")
    return model
