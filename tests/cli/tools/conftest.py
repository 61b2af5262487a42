import json
import shutil
import sys
from contextlib import ExitStack, closing

import pytest

from fireside.cli.tools.toolset import Toolset
from fireside.runtime.core.presets import ToolOptions
from tests.support import mcp_wire
from tests.support.processes import join


class StdioServers:
    """Writes wire servers, each under the label `python NAME`, and reads their logs of calls."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name, *tools, **options):
        """The command of a server with these tools, which may be given by name alone."""
        script, settings = self.folder / name, self.folder / f"{name}.json"
        if not script.exists():
            shutil.copy(mcp_wire.__file__, script)
        tools = [mcp_wire.tool(each) if isinstance(each, str) else each for each in tools]
        settings.write_text(json.dumps({"tools": tools, "log": f"{script}.log"} | options))
        return join([sys.executable, str(script), str(settings)])

    def calls(self, name):
        log = self.folder / f"{name}.log"
        return log.read_text().split() if log.exists() else []


@pytest.fixture
def wire(tmp_path):
    return StdioServers(tmp_path)


@pytest.fixture
def open_toolset(home):
    """Opens toolsetes as a chat does, with the values of `--mcp` and the other flags."""
    with ExitStack() as stack:

        def open_one(*mcp, preset=None, **flags):
            options = ToolOptions(list(mcp), **flags)
            toolset = stack.enter_context(closing(Toolset(options, ToolOptions(**preset or {}))))
            toolset.approve(options.approve)
            return toolset

        yield open_one
