"""A pull of a/m inside the test's own process."""

import pytest
from huggingface_hub import constants, hf_api

from fireside.cli.terminal.reporters import PullReporter
from fireside.runtime.install.quantize import quantize
from fireside.runtime.store.hub.pull import pull as pull_model
from fireside.runtime.store.reference import Reference


@pytest.fixture
def pull_here(hub, monkeypatch):
    """Pull in this process, where huggingface_hub read its settings at import."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    return lambda quant="": pull_model(Reference("a/m", quant), PullReporter(), lambda: 0, quantize)
