import pytest

from fireside.runtime.kernels import build
from fireside.runtime.llama.kernels import Plugin
from tests.runtime.kernels.builds import runnable_build


@pytest.fixture(scope="module", params=build.INSTRUCTION_SETS)
def plugin(request):
    if not (path := runnable_build(request.param)):
        pytest.skip(f"this machine cannot run {request.param}")
    return Plugin(path)


@pytest.fixture(scope="module")
def buffer_type(plugin):
    """Plug in one build, ahead of ggml's own kernels, and yield its buffer type."""
    yield plugin.plug_in()
    plugin.unplug()
