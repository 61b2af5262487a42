import pytest

from fireside.runtime.kernels import build
from fireside.runtime.llama.kernels import Plugin
from tests.runtime.kernels.builds import for_this_machine


@pytest.fixture(scope="module", params=build.INSTRUCTION_SETS)
def packing(request):
    """The type of buffer of one build, which meanwhile has the first choice of every operation."""
    if not (path := for_this_machine(request.param)):
        pytest.skip(f"this machine cannot run {request.param}")
    plugin = Plugin(path)
    yield plugin.plug_in()
    plugin.unplug()
