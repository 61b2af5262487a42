import pytest

from fireside.runtime.kernels import build
from fireside.runtime.llama.kernels import Plugin
from tests.runtime.kernels.builds import runnable_build


@pytest.fixture(scope="module", params=build.INSTRUCTION_SETS)
def buffer_type(request):
    """Plug in one build, ahead of ggml's own kernels, and yield its buffer type."""
    if not (path := runnable_build(request.param)):
        pytest.skip(f"this machine cannot run {request.param}")
    plugin = Plugin(path)
    yield plugin.plug_in()
    plugin.unplug()
